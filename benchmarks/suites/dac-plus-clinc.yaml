# Saved logits and embeddings of a fine-tuned MiniLM, on traffic that is 22% out of scope.
datasets: [{name: clinc150}]
models: [{name: minilm, outputs: $DATA/outputs/clinc-minilm.npz}]
oos_rate: 0.22
methods: [uncalibrated, ts, ts_ece_traffic, platt_traffic, density_ts, dac, dac_plus, knn, mahalanobis]

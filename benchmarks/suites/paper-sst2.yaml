# The paper's noise experiment on a checkpoint that needs no training.
datasets: [{name: sst2, limit: {train: 8000, test: 1200}}]
models: [distilbert/distilbert-base-uncased-finetuned-sst-2-english]
noise: {keyboard: [1, 2, 3, 4, 5], random: [1, 2, 3]}
noise_max_words: 10
methods: [uncalibrated, ts, dac, {name: dac, max_ece_increase: null, label: dac_unconstrained}, dac_plus]
ablations: [{methods: dac, distances: [knn, mahalanobis, gmm]}]

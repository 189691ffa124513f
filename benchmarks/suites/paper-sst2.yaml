# The paper's Figures 2 to 4 on SST-2: RoBERTa-base under noise, and both ablations on the same checkpoint.
datasets:
  - name: sst2
    limit: {train: 15000, test: 1000}
    shifts: {yelp: $TABLES/yelp.csv, dynasent: $TABLES/dynasent.csv, imdb: $TABLES/imdb.csv}
models:
  - {id: FacebookAI/roberta-base, learning_rate: 1e-5, batch_size: 16, weight_decay: 0.1,
     epochs: 3, schedule: constant, warmup: 0}
noise: {keyboard: [1, 2, 3, 4, 5], random: [1, 2, 3]}
noise_max_words: 10
methods: [uncalibrated, ts, platt, isotonic, density_ts, dac, {name: dac, max_ece_increase: null, label: dac_unconstrained},
          ts_dac, dac_plus]
ablations:
  - {methods: &both [dac, {name: dac, max_ece_increase: null, label: dac_unconstrained}],
     ood_sources: [qqp, snli, imdb, clinc, banking77], ood_sizes: [100, 500, 1000]}
  - {methods: *both, distances: [knn, mahalanobis, gmm]}

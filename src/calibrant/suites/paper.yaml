# Every experiment of "Distance-aware Calibration for Pre-trained Language Models", at full size. For GPUs.
datasets:
  - {name: sst2, noise: &levels {keyboard: [1, 2, 3, 4, 5], random: [1, 2, 3]}}
  - {name: 20news, noise: *levels}
  - qqp
  - snli
  - imdb
  - clinc
models:
  - {id: google-bert/bert-base-uncased, learning_rate: 2e-5, batch_size: 32, weight_decay: 0,
     epochs: 3, schedule: constant, warmup: 0}
  - {id: FacebookAI/roberta-base, learning_rate: 1e-5, batch_size: 16, weight_decay: 0.1,
     epochs: 3, schedule: constant, warmup: 0}
training: [standard, sngp]
methods: [uncalibrated, ts, dac, {name: dac, max_ece_increase: null, label: dac_unconstrained}, dac_plus]
noise_max_words: 10
ablations:
  - {datasets: [sst2, 20news], training: standard, methods: dac,
     ood_sources: [sst2, 20news, qqp, snli, imdb, clinc, banking77], ood_sizes: [100, 500, 1000, 5000]}
  - {datasets: [sst2, 20news], training: standard, methods: dac, distances: [knn, mahalanobis, gmm]}

# Every experiment of `paper`, with a 4M-parameter encoder and fewer rows, for two CPU cores.
datasets:
  - {name: sst2, limit: {train: 12000, test: 2000}, noise: &levels {keyboard: [1, 2, 3, 4, 5], random: [1, 2, 3]}}
  - {name: 20news, limit: {train: 6000, test: 2000}, noise: *levels}
  - {name: qqp, limit: {train: 10000, test: 2000}}
  - {name: snli, limit: {train: 15000, test: 2000}}
  - {name: imdb, limit: {train: 4000, test: 2000}}
  - clinc
models:
  - {id: google/bert_uncased_L-2_H-128_A-2, datasets: [sst2, qqp, snli, imdb],
     learning_rate: 3e-4, epochs: 2, max_length: 128}
  # With many classes, so small an encoder needs longer to become confident.
  - {id: google/bert_uncased_L-2_H-128_A-2, datasets: [20news, clinc],
     learning_rate: 1e-3, epochs: 3, max_length: 128}
training: [standard, sngp]
methods: [uncalibrated, ts, dac, {name: dac, max_ece_increase: null, label: dac_unconstrained}, dac_plus]
noise_max_words: 10
ablations:
  - {datasets: [sst2, 20news], training: standard, methods: dac,
     ood_sources: [sst2, 20news, qqp, snli, imdb, clinc, banking77], ood_sizes: [100, 500, 1000, 5000]}
  - {datasets: [sst2, 20news], training: standard, methods: dac, distances: [knn, mahalanobis, gmm]}

# Data that played no part in the design of dac_plus. The last two checkpoints are those of `paper-small`.
datasets:
  - {name: banking77, limit: {test: 2000}}
  - {name: 20news, limit: {train: 6000, test: 2000}}
  - {name: snli, limit: {train: 15000, test: 2000}, noise: {}}
models:
  - {id: sentence-transformers/all-MiniLM-L6-v2, datasets: banking77}
  - {id: google/bert_uncased_L-2_H-128_A-2, datasets: 20news, learning_rate: 1e-3, epochs: 3, max_length: 128}
  - {id: google/bert_uncased_L-2_H-128_A-2, datasets: snli, learning_rate: 3e-4, epochs: 2, max_length: 128}
# These models are uncased, so the noise `casing` would change nothing that they see.
noise: {random: [2, 3], keyboard: 3, ocr: 3, drop: 3, punctuation: 2}
oos_rate: 0.22
methods: [uncalibrated, ts, platt, isotonic, density_ts, {name: dac, grid_end: 0.1}, dac, {name: dac, grid_end: 10},
          ts_dac, dac_plus, energy, entropy, knn, mahalanobis, mahalanobis_normalised, mahalanobis_relative]

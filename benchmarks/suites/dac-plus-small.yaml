# More data that played no part in the design of dac_plus, on two checkpoints of `paper-small`.
datasets:
  - {name: 20news, limit: {train: 6000, test: 2000}}
  - {name: snli, limit: {train: 15000, test: 2000}, noise: {}}
models:
  - {id: google/bert_uncased_L-2_H-128_A-2, datasets: 20news, learning_rate: 1e-3, epochs: 3, max_length: 128}
  - {id: google/bert_uncased_L-2_H-128_A-2, datasets: snli, learning_rate: 3e-4, epochs: 2, max_length: 128}
noise: {random: [2, 3], keyboard: 3, ocr: 3, drop: 3, punctuation: 2}
methods: [uncalibrated, ts, platt, isotonic, density_ts, dac, {name: dac, max_ece_increase: null, label: dac_unconstrained},
          ts_dac, dac_plus]

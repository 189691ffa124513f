# Data that played no part in the design of dac_plus.
datasets: [{name: banking77, limit: {test: 2000}}]
models: [sentence-transformers/all-MiniLM-L6-v2]
# The model is uncased, so the noise `casing` would change nothing that it sees.
noise: {random: [2, 3], keyboard: 3, ocr: 3, drop: 3, punctuation: 2}
oos_rate: 0.22
methods: [uncalibrated, ts, platt, isotonic, density_ts, dac, {name: dac, max_ece_increase: null, label: dac_unconstrained},
          ts_dac, dac_plus, platt_traffic, energy, knn, mahalanobis, mahalanobis_relative]

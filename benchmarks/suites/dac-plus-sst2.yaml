# The data that dac_plus was designed on. It shares most of its embeddings with paper-sst2.yaml.
datasets:
  - {name: sst2, limit: {train: 8000, test: 1200}, noise: {keyboard: [1, 3, 5], random: [2, 3], ocr: 3, drop: 3}}
models: [distilbert/distilbert-base-uncased-finetuned-sst-2-english]
noise_max_words: 10
methods: [uncalibrated, ts, platt, isotonic, density_ts, dac, {name: dac, max_ece_increase: null, label: dac_unconstrained},
          ts_dac, dac_plus]

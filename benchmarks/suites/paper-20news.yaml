# The paper's noise experiment on 20 Newsgroups, for BERT-base.
datasets: [{name: 20news, limit: {train: 2000, validation: 500, test: 500}}]
models:
  - {id: google-bert/bert-base-uncased, learning_rate: 2e-5, batch_size: 32, weight_decay: 0,
     epochs: 3, schedule: constant, warmup: 0, max_length: 128}
noise: {keyboard: [1, 2, 3, 4, 5], random: [1, 2, 3]}
noise_max_words: 10
methods: [uncalibrated, ts, dac, {name: dac, max_ece_increase: null, label: dac_unconstrained}, dac_plus]

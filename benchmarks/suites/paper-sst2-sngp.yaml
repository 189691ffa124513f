# SNGP under noise, with the rows and the recipe of paper-sst2-short.yaml.
datasets: [{name: sst2, limit: {train: 3000, test: 500}}]
models:
  - {id: FacebookAI/roberta-base, learning_rate: 1e-5, batch_size: 16, weight_decay: 0.1,
     epochs: 3, schedule: constant, warmup: 0}
training: [sngp]
noise: {keyboard: [1, 2, 3, 4, 5], random: [1, 2, 3]}
noise_max_words: 10
methods: [uncalibrated]

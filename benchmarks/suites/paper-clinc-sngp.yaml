# The SNGP row of the paper's Table 3 for BERT-base, on all of CLINC150.
datasets: [clinc]
models:
  - {id: google-bert/bert-base-uncased, learning_rate: 2e-5, batch_size: 32, weight_decay: 0,
     epochs: 3, schedule: constant, warmup: 0}
training: [sngp]
methods: [uncalibrated, dac_plus]

# The paper's Table 2 for BERT-base on QQP. TwitterPPDB is scored if the mirror has it.
datasets: [{name: qqp, limit: {train: 6000, test: 2000}}]
models:
  - {id: google-bert/bert-base-uncased, learning_rate: 2e-5, batch_size: 32, weight_decay: 0,
     epochs: 3, schedule: constant, warmup: 0}
methods: [uncalibrated, ts, dac, {name: dac, max_ece_increase: null, label: dac_unconstrained}, dac_plus]

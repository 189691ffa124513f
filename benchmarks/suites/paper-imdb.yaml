# The paper's Table 3 for BERT-base: trained on IMDB, with SST-2's rows as out of domain.
datasets: [{name: imdb, limit: {train: 1500, validation: 500, test: 1000}}]
models:
  - {id: google-bert/bert-base-uncased, learning_rate: 2e-5, batch_size: 32, weight_decay: 0,
     epochs: 3, schedule: constant, warmup: 0, max_length: 128}
methods: [uncalibrated, ts, dac, {name: dac, max_ece_increase: null, label: dac_unconstrained}, dac_plus]

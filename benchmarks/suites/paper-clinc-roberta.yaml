# The paper's Table 3 for RoBERTa-base, on all of CLINC150.
datasets: [clinc]
models:
  - {id: FacebookAI/roberta-base, learning_rate: 1e-5, batch_size: 16, weight_decay: 0.1,
     epochs: 3, schedule: constant, warmup: 0}
methods: [uncalibrated, ts, dac, {name: dac, max_ece_increase: null, label: dac_unconstrained}, dac_plus]

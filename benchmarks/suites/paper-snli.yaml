# The paper's Table 2 for BERT-base: trained on SNLI, and scored on MNLI and on edited SNLI pairs too.
datasets:
  - {name: snli, limit: {train: 6000, test: 2000}, text: [text, text_pair], shifts: {edited: $DATA/shifts/snli-edited.csv}}
models:
  - {id: google-bert/bert-base-uncased, learning_rate: 2e-5, batch_size: 32, weight_decay: 0,
     epochs: 3, schedule: constant, warmup: 0}
seeds: [0]
methods: [uncalibrated, ts, platt, isotonic, density_ts, dac, {name: dac, max_ece_increase: null, label: dac_unconstrained},
          ts_dac, dac_plus]

# BERT-base on all of CLINC150 with the default recipe, which converges where the paper's does not.
datasets: [clinc]
models: [google-bert/bert-base-uncased]
methods: [uncalibrated, ts, dac, {name: dac, max_ece_increase: null, label: dac_unconstrained}, dac_plus]

# BERT-base on all of CLINC150 with the default recipe, which converges where the paper's does not.
datasets: [clinc]
models: [{id: google-bert/bert-base-uncased, precision: bfloat16}]
methods: [uncalibrated, ts, dac, {name: dac, max_ece_increase: null, label: dac_unconstrained}, dac_plus]

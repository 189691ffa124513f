# The article's temperature scaling, on traffic in which 22% of the messages are irrelevant. Its checkpoint is that of
# paper-clinc-converged.yaml.
datasets: [clinc]
models: [google-bert/bert-base-uncased]
methods: [uncalibrated, ts_ece, ts_ece_traffic, dac_plus]
ood_sources: [own]
oos_rate: 0.22

# The same as paper-article.yaml, on a checkpoint that is trained with the article's label smoothing.
datasets: [clinc]
models: [google-bert/bert-base-uncased]
training: [label_smoothing]
methods: [uncalibrated, ts_ece, ts_ece_traffic, dac_plus]
ood_sources: [own]
oos_rate: 0.22

# The same as paper-article-overconfident.yaml, on a checkpoint that is trained with the article's label smoothing.
datasets:
  - name: curekart
    train: $DATA/traffic/hint3/curekart/train.csv
    traffic: $DATA/traffic/hint3/curekart/traffic.csv
    out_of_scope: NO_NODES_DETECTED
models: [{id: google-bert/bert-base-uncased, epochs: 12, batch_size: 16}]
training: [label_smoothing]
methods: [uncalibrated, ts_ece, ts_ece_traffic, dac_plus]
oos_rate: 0.22

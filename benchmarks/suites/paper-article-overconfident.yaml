# The article's setting: a live bot's BERT, trained for long on few phrases, and real messages of which 22% are irrelevant.
datasets:
  - name: curekart
    train: $DATA/traffic/hint3/curekart/train.csv
    traffic: $DATA/traffic/hint3/curekart/traffic.csv
    out_of_scope: NO_NODES_DETECTED
models: [{id: google-bert/bert-base-uncased, epochs: 12, batch_size: 16}]
methods: [uncalibrated, ts_ece, ts_ece_traffic, dac_plus]
oos_rate: 0.22

# The article's temperature scaling on a BERT that is trained for long on few rows, to make it over-confident in scope.
datasets: [{name: banking77, limit: {train: 1500, test: 2000}}]
models: [{id: google-bert/bert-base-uncased, epochs: 15}]
methods: [uncalibrated, ts_ece, ts_ece_traffic, dac_plus]
oos_rate: 0.22

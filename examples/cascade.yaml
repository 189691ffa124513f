name: cascade
datasets: [{name: travel-bot, train: train.csv, out_of_scope: other}]
models:
  - {name: vendor, predictions: answers.csv}
  - {name: team, combine: [vendor], ask: {vendor: 0.25}}
methods: [dac_plus]
max_error: 0.1

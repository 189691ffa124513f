# The rows of paper-20news.yaml at the default rates and in twice the steps, since the paper's recipe ends under-confident there.
datasets: [{name: 20news, limit: {train: 2000, validation: 500, test: 500}}]
models: [{id: google-bert/bert-base-uncased, epochs: 3, batch_size: 16, schedule: constant, max_length: 128}]
noise: {keyboard: [1, 2, 3, 4, 5], random: [1, 2, 3]}
noise_max_words: 10
methods: [uncalibrated, ts, dac, {name: dac, max_ece_increase: null, label: dac_unconstrained}, dac_plus]

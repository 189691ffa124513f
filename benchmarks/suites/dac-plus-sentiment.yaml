# A sentiment model under typos and in three other domains.
datasets:
  - name: sst2
    limit: {train: 4000, test: 1000}
    shifts: {yelp: $TABLES/yelp.csv, dynasent: $TABLES/dynasent.csv, imdb: $TABLES/imdb.csv}
models: [sentence-transformers/all-MiniLM-L6-v2]
noise: {keyboard: [1, 2, 3, 4, 5], random: [1, 2, 3]}
methods: [uncalibrated, ts, density_ts, dac, dac_plus]

# The article's comparison on CLINC150: temperature scaling, label smoothing and both, on traffic
# in which 22% of the messages are irrelevant.
datasets: [clinc]
models: [sentence-transformers/all-MiniLM-L6-v2]
training: [standard, label_smoothing]
methods: [uncalibrated, ts, ts_ece, ts_ece_traffic, dac]
ood_sources: [own]
oos_rate: 0.22

# All of CLINC150 with a small encoder, under both kinds of noise and with two OOD sources.
datasets: [clinc]
models: [sentence-transformers/all-MiniLM-L6-v2]
noise: {keyboard: [1, 3, 5], random: [1, 2, 3]}
ood_sources: [sst2, own]
oos_rate: 0.22

# A frozen encoder under a linear head, with typos and no stated share out of scope.
datasets: [{name: banking77, limit: {test: 1500}}]
models: [{id: sentence-transformers/all-MiniLM-L6-v2, finetune: head}]
noise: {keyboard: [1, 3, 5], drop: 3}
methods: [uncalibrated, ts, density_ts, dac, dac_plus]

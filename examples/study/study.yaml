# calibrant run examples/study/study.yaml --figures paper
datasets:
  - travel
  - {name: bot, train: ../train.csv, test: ../answers.csv, out_of_scope: other}
models:
  - {name: minilm, id: sentence-transformers/all-MiniLM-L6-v2, finetune: head}
methods:
  - uncalibrated
  - ts
  - {name: "mine.py:Shrink", gamma: [0.1, 0.3, 1, 3]}
metrics: ["mine.py:top2_ece"]
seeds: [0, 1]
oos_rate: 0.22
resamples: 200

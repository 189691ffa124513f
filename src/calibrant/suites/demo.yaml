# Travel-assistant messages that ship with calibrant: a few minutes on a CPU, and no dataset download.
datasets: [travel]
models: [{id: sentence-transformers/all-MiniLM-L6-v2, epochs: 10}]
noise: {keyboard: [1, 3, 5], random: [1, 3]}
oos_rate: 0.22

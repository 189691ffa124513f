"""A store as a team has it: several suites, runs and seeds, a shift, an ablation, a failure and a monitored export."""

from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
from helpers import HOSTILE, ROOT, easy_rows, record_run, sql, tiny_suite, vendor_suite, write_csv

import calibrant
from calibrant.flows.monitor_pass import MonitorOptions, run_pass
from calibrant.flows.run.gate import apply_gate
from calibrant.monitoring.logs import LogFormat
from calibrant.monitoring.windows import MonitoredExport
from calibrant.storage.results import monitor_results, tables
from calibrant.storage.store import Store
from calibrant.suites.loading import parse_suite


def fill(root, model):
    folder, store = root.parent, Store(root)
    record_run(vendor_suite(ROOT / "examples/answers.csv", model), root)
    calibrant.export("bot", folder / "bot", max_error=0.3, store=root)
    options = MonitorOptions(ROOT / "examples/logs", LogFormat(time="time"), "week")
    with patch.object(monitor_results, "mirror_windows"):
        run_pass(MonitoredExport(folder / "bot"), options, store)

    splits = {"train": easy_rows(200, outside=0), "validation": easy_rows(500, 1), "test": easy_rows(300, 2)}
    dataset = {name: write_csv(folder / f"{name}.csv", rows) for name, rows in splits.items()}
    spoken = [(f"{text} um", label) for text, label in splits["test"] if label != "other"]
    # The shift's name looks like a noise's.
    dataset |= {"name": "bot", "out_of_scope": "other", "shifts": {"voice-2": write_csv(folder / "voice.csv", spoken)}}
    content = tiny_suite(model, datasets=[dataset], resamples=50)
    methods = ["uncalibrated", {"name": "ts", "label": HOSTILE}, "dac", "dac_plus"]
    content |= {"name": HOSTILE, "methods": methods, "noise": {"keyboard": [1, 3]}, "oos_rate": 0.05}
    ablation = {"methods": ["dac"], "distances": ["knn", "mahalanobis"]}
    for each in (content, content | {"seeds": [0, 1], "ablations": [ablation]}):
        run_id = record_run(each, root)
        apply_gate(store, parse_suite(each, folder, "suite"), run_id)
    tables.append(store, "problems", run_id, [{"kind": "failed", "subject": "calibrate bot/x", "message": HOSTILE}])

    for row in sql(root, "SELECT DISTINCT fingerprint FROM row_sets WHERE run_id = ? AND row_set = 'train'", run_id):
        table = pq.read_table(path := tables.shared_path(store, "texts", row["fingerprint"]))
        tables.write_table(path, table.set_column(2, "text", pa.array([f"secret {HOSTILE}"] * len(table))))

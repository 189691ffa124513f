"""A store as a team has it: several suites, runs and seeds, a shift, an ablation, a failure and a monitored export."""

from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
from helpers import HOSTILE, ROOT, own_suite, record_run, sql, vendor_suite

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
    with patch.object(monitor_results, "mirror_windows"):
        run_pass(
            MonitoredExport(folder / "bot"),
            MonitorOptions(ROOT / "examples/logs", LogFormat(time="time"), "week"),
            store,
            print,
        )

    content = own_suite(folder, model)
    header, *rows = (folder / "test.tsv").read_text().splitlines()
    (folder / "voice.tsv").write_text("\n".join([header, *(f"{row} um" for row in rows)]))
    # The shift's name looks like a noise's.
    content["datasets"][0] |= {"out_of_scope": "out_of_scope", "shifts": {"voice-2": str(folder / "voice.tsv")}}
    methods = ["uncalibrated", {"name": "ts", "label": HOSTILE}, "dac", "dac_plus"]
    content |= {"name": HOSTILE, "methods": methods, "noise": {"keyboard": [1, 3]}, "oos_rate": 0.05, "confidence": 0.5}
    content["models"][0] |= {"epochs": 12}
    ablation = {"methods": ["dac"], "distances": ["knn", "mahalanobis"]}
    for each in (content, content | {"seeds": [0, 1], "ablations": [ablation]}):
        run_id = record_run(each, root)
        apply_gate(store, parse_suite(each, folder, "suite"), run_id)
    tables.append(store, "problems", run_id, [{"kind": "failed", "subject": "calibrate bot/x", "message": HOSTILE}])

    for row in sql(root, "SELECT DISTINCT fingerprint FROM row_sets WHERE run_id = ? AND row_set = 'train'", run_id):
        table = pq.read_table(path := tables.shared_path(store, "texts", row["fingerprint"]))
        tables.write_table(path, table.set_column(2, "text", pa.array([f"secret {HOSTILE}"] * len(table))))

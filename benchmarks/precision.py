"""Whether bfloat16, in training and in the scored outputs, moves the figures further than a new seed does."""

import json
from collections.abc import Iterator

import calibrant
from benchmarks.setting import MINILM, TINY, Setting
from benchmarks.timing import Line
from calibrant.models.devices import lacks_native

_FIGURES = {"Accuracy": ("test", "accuracy"), "ECE": ("test", "ece"), "AUROC": ("out_of_scope", "auroc")}
_PRECISIONS = ("bfloat16", "float32")


def precision(setting: Setting) -> Iterator[Line]:
    # Emulation rounds as the instructions do, but is so slow that only a very small model can be trained with it.
    model = TINY if lacks_native("bfloat16") else MINILM
    suite = {
        "datasets": [{"name": "clinc", "limit": {"train": 6000}}],
        "models": [{"id": model, "name": each, "precision": each} for each in _PRECISIONS],
        "methods": ["uncalibrated"],
        "ood_sources": ["own"],
        "seeds": [0, 1, 2],
    }
    file, store = setting.scratch / "precision.yaml", setting.scratch / "store"
    file.write_text(json.dumps(suite), "utf-8")
    calibrant.run(file, store=store, data_dir=setting.mirror)
    results = calibrant.sql("FROM results", store=store).set_index(["eval_set", "metric", "model"]).sort_index()
    for title, key in _FIGURES.items():
        lowered, full = (100 * results.loc[(*key, each), "value"] for each in _PRECISIONS)
        detail = f"Seeds give {lowered.min():.1f} to {lowered.max():.1f}, against {full.min():.1f} to {full.max():.1f}"
        stage = f"{title} in bfloat16, {model.rpartition('/')[2]}"
        yield Line(stage, "float32", f"{lowered.mean() - full.mean():+.2f} points", detail)

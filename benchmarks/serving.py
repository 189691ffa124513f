"""From saved outputs to a decision. CLINC_OUTPUTS names an .npz with logits, embeddings and texts."""

import os
from collections.abc import Iterator
from functools import partial
from statistics import median

import numpy as np

import calibrant
from benchmarks.processes import cost_of
from benchmarks.setting import Setting
from benchmarks.timing import Line, timed

_RATE, _ERROR = ("--oos-rate", 0.22), ("--max-error", 0.03)


def serving(setting: Setting) -> Iterator[Line]:
    if not (saved := os.environ.get("CLINC_OUTPUTS")):
        yield Line("Serving", "", "not measured", "set CLINC_OUTPUTS to an .npz of saved outputs")
        return
    command = partial(cost_of, setting.scratch, "calibrant")
    for name, options in (("compare", _RATE), ("thresholds", _RATE + _ERROR)):
        yield Line(f"`calibrant {name}`", "", f"{command(name, saved, *options).seconds:.1f} s", "")
    command("export", saved, "--out", setting.scratch / "bot", *_RATE, *_ERROR)
    predict, arrays = calibrant.load(setting.scratch / "bot").predict_outputs, np.load(saved)
    test = {name: arrays[f"test_{name}"] for name in ("logits", "embeddings", "texts")}
    rows = len(test["texts"])
    alone = [timed(partial(predict, **{name: test[name][i : i + 1] for name in test})) for i in range(rows)]
    seconds, together = timed(partial(predict, **test))
    np.testing.assert_allclose([one.confidence for _, (one,) in alone], [one.confidence for one in together], atol=1e-6)
    spent = [1000 * each for each, _ in alone]
    detail = f"99% within {np.quantile(spent, 0.99):.2f} ms; {1000 * seconds / rows:.2f} ms in one batch"
    stage = "An export, one message at a time, {:,} × {}".format(*arrays["train_embeddings"].shape)
    yield Line(stage, "", f"{median(spent):.2f} ms", detail)

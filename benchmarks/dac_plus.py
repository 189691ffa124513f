"""`make dac-plus`: runs the study's suites, and rewrites the marked tables of docs/dac-plus.md.

CLINC_OUTPUTS names an .npz of saved outputs. Without it, the run of the `clinc` suite takes its place.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.study_tables import Figures, brier_gaps, by_key, figure_table
from calibrant.calibrators import DacPlus
from calibrant.decisions.comparison import compare, figures_on_test
from calibrant.decisions.fitting import fit_saved
from calibrant.evaluation.figures import Figure, Scoring, all_figures
from calibrant.evaluation.outputs import Outputs, apply_method, fit_method, stack
from calibrant.evaluation.saved import SavedOutputs, read_npz
from calibrant.flows.planning.plan import make_plan
from calibrant.storage.database import connect, query
from calibrant.storage.saved_runs import SavedRun
from calibrant.storage.store import Store
from calibrant.storage.texts import TextSet
from calibrant.suites.loading import load_suite
from calibrant.tasks.calibrate import Calibrate
from calibrant.tasks.devices import describe_device

_PAGE = Path(__file__).parents[1] / "docs/dac-plus.md"
_DEVELOPMENT, _HELD_OUT = (Path(__file__).parent / f"suites/dac-plus-{n}.yaml" for n in ("development", "held-out"))
_TRAFFIC = Scoring(oos_rate=0.22)


def main() -> None:
    store = Store()
    development, held_out = _run(store, str(_DEVELOPMENT))["sst2"], _run(store, str(_HELD_OUT))
    if given := os.environ.get("CLINC_OUTPUTS"):
        saved = read_npz(Path(given))
    else:
        _run(store, "clinc")
        saved = SavedRun.find(store, "clinc", {}).outputs()
    clinc = {name: by_key(figures) for name, figures in compare(saved, _TRAFFIC).figures.items()}
    tables = {name: figure_table(methods) for name, methods in held_out.items()}
    tables |= {"gaps": brier_gaps(held_out), "clinc": figure_table(clinc), "sst2": figure_table(development)}
    tables["clinc-ablation"] = figure_table(dict(_ablate_saved(saved)))
    tables["sst2-ablation"] = figure_table(dict(_ablate_cell(store, _dac_plus_step(_DEVELOPMENT))))
    marked = r"(<!-- ([\w-]+) -->\n).*?(<!-- end -->)"
    page = re.sub(marked, lambda m: f"{m[1]}\n{tables[m[2]]}\n{m[3]}", _PAGE.read_text("utf-8"), flags=re.DOTALL)
    _PAGE.write_text(page, "utf-8")
    print(f"Wrote {_PAGE}")


def _run(store: Store, suite: str) -> dict[str, dict[str, Figures]]:
    """By dataset, then by method."""
    subprocess.run([sys.executable, "-m", "calibrant", "run", suite, "--store", store.root], check=True)
    loaded = load_suite(suite)
    found: dict[str, dict[str, Figures]] = {
        dataset.name: {method.label: {} for method in loaded.methods} for dataset in loaded.datasets
    }
    with connect(store) as connection:
        sql = "FROM results JOIN stored.draws USING (cell, eval_set, metric) WHERE suite = ? ORDER BY eval_set"
        for row in query(connection, sql, loaded.name):
            figure = Figure(
                row["eval_set"], row["metric"], row["n"], row["value"], np.array(row["draws"]), row["floor"]
            )
            found[row["dataset"]][row["method"]] |= by_key([figure])
    return found


def _dac_plus_step(suite: Path) -> Calibrate:
    mirror = os.environ.get("CALIBRANT_DATA_DIR")
    plan = make_plan(load_suite(str(suite)), Path(mirror) if mirror else None, *describe_device())
    return next(cell.step for cell in plan.subjects[0].cells if cell.method == "dac_plus")


def _ablate_saved(saved: SavedOutputs) -> Iterator[tuple[str, Figures]]:
    def scored(rate: float | None = _TRAFFIC.oos_rate, ignored: tuple[str, ...] = (), ood: bool = True) -> Figures:
        saved.ignored = frozenset(ignored)
        fitted = fit_saved(saved, "dac_plus", rate, None if ood else saved.validation.labels >= 0)
        return by_key(figures_on_test(saved, fitted, _TRAFFIC))

    others = "texts", "mean_embeddings", "tokens_per_word"
    yield "dac_plus", scored()
    yield "no stated share of out-of-scope traffic", scored(rate=None)
    yield "no out-of-scope rows", scored(ood=False)
    yield "logits and embeddings alone", scored(ignored=others)
    yield "logits alone", scored(ignored=(*others, "embeddings"))


def _ablate_cell(store: Store, step: Calibrate) -> Iterator[tuple[str, Figures]]:
    everything = list(range(len(DacPlus.signals)))

    def scored(columns: list[int], copies: bool = True, ood: bool = True) -> Figures:
        def read(texts: TextSet) -> Outputs:
            whole = step.view.read(store.artifacts, texts)
            return Outputs(whole.logits, whole.labels, whole.distances[:, columns])

        rows = stack([read(texts) for texts in (step.calibration, *(step.ood.blocks if ood else ()))])
        method = fit_method(DacPlus(), rows, [read(texts) for texts in step.shifted if copies])
        sets = {each.name: apply_method(method, read(each.texts)) for each in step.eval_sets}
        return by_key(all_figures(sets, step.scoring, [each.name for each in step.eval_sets if each.noise]))

    yield "dac_plus", scored(everything)
    for column, signal in enumerate(DacPlus.signals):
        yield f"without {signal}", scored([other for other in everything if other != column])
    yield "no noisy copies", scored(everything, copies=False)
    yield "no out-of-scope rows", scored(everything, ood=False)
    yield "logits and embeddings alone, no copies", scored([0], copies=False)


if __name__ == "__main__":
    main()

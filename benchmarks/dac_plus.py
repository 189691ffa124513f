"""`make dac-plus`: runs the study's suites, and rewrites the marked tables of docs/evidence/dac-plus.md.

Arguments name the parts to redo: banking77, small, sst2 or clinc. For the last, CLINC_OUTPUTS names a run or an .npz
of saved outputs; without it, the run of the `clinc` suite takes its place.
"""

import os
import sys
from collections.abc import Iterator
from dataclasses import replace

import calibrant
from benchmarks.study import EVIDENCE, SUITES, Figures, by_key, run_and_read, write_tables
from benchmarks.study_tables import brier_gaps, figure_table
from calibrant.calibration.calibrate import calibrate
from calibrant.calibration.candidates import ModelOutputs
from calibrant.calibration.comparison import compare
from calibrant.calibrators import DacPlus
from calibrant.outputs.source import Role
from calibrant.storage.runs.resolve import open_outputs

_BEYOND_EMBEDDINGS = "texts", "mean_embeddings", "tokens_per_word"


def main() -> None:
    for part in sys.argv[1:] or ("banking77", "small", "sst2", "clinc"):
        write_tables(EVIDENCE / "dac-plus.md", _clinc() if part == "clinc" else _of_suite(part))


def _of_suite(part: str) -> dict[str, str]:
    suite = "paper-sst2" if part == "sst2" else f"dac-plus-{part}"
    found = {dataset: methods for (dataset, _), methods in run_and_read(SUITES / f"{suite}.yaml").items()}
    tables = {dataset: figure_table(methods) for dataset, methods in found.items()}
    if part == "sst2":
        return tables | {"sst2-ablation": figure_table(dict(_ablations(open_outputs(suite, None, {}))))}
    return tables | {f"{part}-gaps": brier_gaps(found)}


def _clinc() -> dict[str, str]:
    outputs = open_outputs(os.environ.get("CLINC_OUTPUTS") or calibrant.run("clinc").run_id, None, {}, oos_rate=0.22)
    methods = {name: by_key(figures) for name, figures in compare(outputs).figures.items()}
    return {"clinc": figure_table(methods), "clinc-ablation": figure_table(dict(_ablations(outputs)))}


def _ablations(outputs: ModelOutputs) -> Iterator[tuple[str, Figures]]:
    source, spec = outputs.source, outputs.spec_of(outputs.find("dac_plus"))
    uncopied = replace(source, sets=[rows for rows in source.sets if rows.role is not Role.COPY])
    variants = {"dac_plus": (source, spec)}
    variants |= {f"without {s}": (source.without([s.on]), spec) for s in DacPlus.signals if s.on in source.columns}
    if source.having(Role.COPY):
        variants["no noisy copies"] = uncopied, spec
    if spec.oos_rate:
        variants["no stated share of out-of-scope traffic"] = source, replace(spec, oos_rate=None)
    variants["no out-of-scope rows"] = source, replace(spec, ood_size=0)
    variants["logits and embeddings alone, no copies"] = uncopied.without(_BEYOND_EMBEDDINGS), spec
    variants["logits alone"] = uncopied.without([*_BEYOND_EMBEDDINGS, "embeddings"]), spec
    for name, variant in variants.items():
        yield name, by_key(calibrate(*variant).figures(outputs.scoring))


if __name__ == "__main__":
    main()

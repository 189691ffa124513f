"""The tables of docs/evidence/dac-plus.md."""

from collections.abc import Mapping

from benchmarks.kept import Study
from benchmarks.study_tables import methods_table, noise_table, paired_gap, with_interval
from calibrant.dashboards.blocks import percent
from calibrant.dashboards.markup import markdown_table

_SHIFTS = {
    "paper-snli": ("BERT-base, SNLI", {"mnli": "MNLI", "edited": "Edited SNLI"}),
    "paper-sst2": ("RoBERTa-base, SST-2", {"yelp": "Yelp", "dynasent": "DynaSent", "imdb": "IMDB"}),
    "dac-plus-sentiment": ("MiniLM, SST-2", {"yelp": "Yelp", "dynasent": "DynaSent", "imdb": "IMDB"}),
    "traffic-speech": ("MiniLM, TREC", {"speech": "Speech"}),
}
_ON_TRAFFIC = {
    "ECE, in scope": ("test", "ece"),
    "ECE, traffic": ("traffic", "ece"),
    "Brier, traffic": ("traffic", "brier"),
    "AUROC": ("out_of_scope", "auroc"),
}
_UNDER_NOISE = ("uncalibrated", "ts", "density_ts", "dac", "dac_plus")


def tables(studies: Mapping[str, Study]) -> dict[str, str]:
    """By the names that mark their places in the page."""
    return {
        "shifts": _shifts(studies),
        "dac-plus-frozen": noise_table(studies["dac-plus-frozen"], _UNDER_NOISE),
        "dac-plus-sentiment": noise_table(studies["dac-plus-sentiment"], _UNDER_NOISE),
        "dac-plus-clinc": methods_table(studies["dac-plus-clinc"], _ON_TRAFFIC),
    }


def _shifts(studies: Mapping[str, Study]) -> str:
    lines = [["Model", "Domain", "Rows", "Accuracy", "ECE, ts", "ECE, dac_plus", "Brier, less ts", "less density_ts"]]
    for name, (model, shifts) in _SHIFTS.items():
        study = studies[name]
        ours, plain, by_density = map(study.cell, ("dac_plus", "ts", "density_ts"))
        for shift, title in shifts.items():
            accuracy = study.figures[ours][shift, "accuracy"]
            errors = (with_interval(study.figures[cell][shift, "ece"]) for cell in (plain, ours))
            gaps = (paired_gap(study, ours, rival, (shift, "brier")) for rival in (plain, by_density))
            lines.append([model, title, f"{accuracy['n']:,}", percent(accuracy["value"]), *errors, *gaps])
    return markdown_table(lines)

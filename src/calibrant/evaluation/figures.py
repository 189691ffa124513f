"""Every figure of one method, with its bootstrap draws."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibrant.arrays import Floats
from calibrant.calibrators._maths import traffic_weights
from calibrant.evaluation.outputs import Scored
from calibrant.metrics import _calibration
from calibrant.metrics._bootstrap import Statistic, interval, mean_of, resample
from calibrant.metrics._ranking import Ranking

TEST, OUT_OF_SCOPE_SET, TRAFFIC, NOISE_MEAN = "test", "out_of_scope", "traffic", "noise_mean"
HIGHER_IS_BETTER = ("accuracy", "auroc", "prauc", "prauc_ood")


@dataclass(frozen=True)
class Scoring:
    oos_rate: float | None = None
    ece_bins: int = 10
    resamples: int = 1000


@dataclass(frozen=True)
class Figure:
    eval_set: str
    metric: str
    n: int
    value: float
    draws: Floats
    # For a calibration error: what perfect calibration would score on this many rows.
    floor: float | None = None

    def row(self) -> dict[str, Any]:
        low, high = interval(self.draws)
        named = {"eval_set": self.eval_set, "n": self.n, "metric": self.metric}
        return named | {"value": self.value, "low": low, "high": high, "floor": self.floor}


def all_figures(sets: Mapping[str, Scored], scoring: Scoring, noisy: Collection[str] = ()) -> list[Figure]:
    """`sets` has `test`, any shifted sets (`noisy` names the copies of test), and maybe `out_of_scope`."""
    labelled = {name: scored for name, scored in sets.items() if name != OUT_OF_SCOPE_SET}
    figures = [figure for name, scored in labelled.items() for figure in _in_scope(name, scored, scoring)]
    for metric in dict.fromkeys(figure.metric for figure in figures if figure.eval_set in noisy):
        figures.append(average(NOISE_MEAN, [f for f in figures if f.eval_set in noisy and f.metric == metric]))
    if OUT_OF_SCOPE_SET in sets:
        figures += _detection(sets[TEST], sets[OUT_OF_SCOPE_SET], scoring)
        figures += _traffic(sets[TEST], sets[OUT_OF_SCOPE_SET], scoring)
    return figures


def average(eval_set: str, figures: Sequence[Figure]) -> Figure:
    """Copies of the same rows share their resamples, so the mean's draws are the draws' mean."""
    floors = [figure.floor for figure in figures if figure.floor is not None]
    value, draws = np.mean([f.value for f in figures]), np.mean([f.draws for f in figures], axis=0)
    floor = float(np.mean(floors)) if floors else None
    return Figure(eval_set, figures[0].metric, figures[0].n, float(value), draws, floor)


def reliability_bins(sets: Mapping[str, Scored], scoring: Scoring) -> list[dict[str, Any]]:
    views: dict[str, tuple[Floats, Floats, Floats]] = {
        name: (scored.confidence, scored.correct, np.ones(len(scored)))
        for name, scored in sets.items()
        if name != OUT_OF_SCOPE_SET and scored.confidence is not None
    }
    if OUT_OF_SCOPE_SET in sets and (mixed := _mixed(sets[TEST], sets[OUT_OF_SCOPE_SET], scoring)):
        views[TRAFFIC] = mixed
    rows = []
    for name, (confidence, correct, weights) in views.items():
        bins = _calibration.bin_of(confidence, scoring.ece_bins)
        for index in np.unique(bins).tolist():
            inside = bins == index
            rows.append({
                "eval_set": name,
                "bin_low": index / scoring.ece_bins,
                "bin_high": (index + 1) / scoring.ece_bins,
                "n": int(inside.sum()),
                "share": float(weights[inside].sum() / weights.sum()),
                "confidence": float(np.average(confidence[inside], weights=weights[inside])),
                "accuracy": float(np.average(correct[inside], weights=weights[inside])),
            })  # fmt: skip
    return rows


def _in_scope(name: str, scored: Scored, scoring: Scoring) -> list[Figure]:
    correct = scored.correct
    statistics: dict[str, Statistic] = {}
    if (confidence := scored.confidence) is not None:
        statistics |= {
            "accuracy": mean_of(correct),
            "ece": _calibration.equal_width(confidence, correct, scoring.ece_bins),
            "ece_mass": _calibration.equal_mass(confidence, correct, scoring.ece_bins),
            "ece_smooth": _calibration.smooth(confidence, correct),
            "brier_top": mean_of((confidence - correct) ** 2),
        }
    if scored.log_loss is not None and scored.brier is not None:
        statistics |= {"nll": mean_of(scored.log_loss), "brier": mean_of(scored.brier)}
    statistics["aurc"] = Ranking(scored.score, correct == 1).aurc
    return _figures(name, statistics, [len(scored)], np.ones(len(scored)), scoring)


def _detection(inside: Scored, outside: Scored, scoring: Scoring) -> list[Figure]:
    scores, groups = np.r_[inside.score, outside.score], [len(inside), len(outside)]
    is_inside = np.arange(len(scores)) < len(inside)
    usual, flipped = Ranking(scores, is_inside), Ranking(-scores, ~is_inside)
    statistics = {"auroc": usual.auroc, "prauc": usual.prauc, "fpr95": usual.fpr95}
    statistics |= {"prauc_ood": flipped.prauc, "fpr95_ood": flipped.fpr95}
    return _figures(OUT_OF_SCOPE_SET, statistics, groups, np.ones(len(scores)), scoring)


def _traffic(inside: Scored, outside: Scored, scoring: Scoring) -> list[Figure]:
    if not (mixed := _mixed(inside, outside, scoring)):
        return []
    confidence, correct, weights = mixed
    statistics = {
        "ece": _calibration.equal_width(confidence, correct, scoring.ece_bins),
        "brier": mean_of((confidence - correct) ** 2),
        "aurc": Ranking(np.r_[inside.score, outside.score], correct == 1).aurc,
    }
    return _figures(TRAFFIC, statistics, [len(inside), len(outside)], weights, scoring)


def _mixed(inside: Scored, outside: Scored, scoring: Scoring) -> tuple[Floats, Floats, Floats] | None:
    if scoring.oos_rate is None or inside.traffic_confidence is None or outside.traffic_confidence is None:
        return None
    weights = traffic_weights(len(inside), len(outside), scoring.oos_rate)
    confidence = np.r_[inside.traffic_confidence, outside.traffic_confidence]
    return confidence, np.r_[inside.correct, outside.correct], weights


def _figures(
    name: str, statistics: Mapping[str, Statistic], groups: list[int], weights: Floats, scoring: Scoring
) -> list[Figure]:
    results = resample(list(statistics.values()), groups, weights, scoring.resamples)
    floors = {m: s.floor(weights) for m, s in statistics.items() if isinstance(s, _calibration.CalibrationError)}
    return [
        Figure(name, metric, len(weights), value, draws, floors.get(metric))
        for metric, (value, draws) in zip(statistics, results, strict=True)
    ]

"""Every figure of one method, with its bootstrap draws."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np

from calibrant.arrays import Booleans, Floats, Integers
from calibrant.calibrators import Calibrator, Detector, TopLabelCalibrator
from calibrant.calibrators._base import Sample
from calibrant.calibrators._maths import traffic_weights
from calibrant.catalogue import METRICS
from calibrant.errors import InputError
from calibrant.metrics import _calibration
from calibrant.metrics._bootstrap import Statistic, biased_interval, interval, mean_of, resample
from calibrant.metrics._function import FunctionOfRows
from calibrant.metrics._ranking import Ranking
from calibrant.outputs.source import OUT_OF_SCOPE_SET, TEST
from calibrant.plugins.names import PartName, short_name

TRAFFIC, NOISE_MEAN = "traffic", "noise_mean"
HIGHER_IS_BETTER = ("accuracy", "auroc", "prauc", "prauc_ood")
_CALIBRATION_ERRORS = ("ece", "ece_mass", "ece_smooth")
ALWAYS_SCORED = (*HIGHER_IS_BETTER, *_CALIBRATION_ERRORS, "brier", "brier_top", "nll", "aurc", "fpr95", "fpr95_ood")


@dataclass(frozen=True)
class Scoring:
    """How figures are computed. Without `oos_rate` there are none for traffic."""

    oos_rate: float | None = None
    ece_bins: int = 10
    resamples: int = 1000
    # The pinned names of further metrics.
    metrics: tuple[str, ...] = ()


@dataclass(frozen=True)
class Scored:
    """What a fitted method makes of each of a set of rows. What it does not give is None."""

    labels: Integers
    predicted: Integers
    score: Floats
    # The chance of being right for a row known to be in scope, and for one from the traffic.
    # They differ only for a method that was told the share of out-of-scope traffic.
    confidence: Floats | None = None
    traffic_confidence: Floats | None = None
    log_loss: Floats | None = None
    brier: Floats | None = None
    # Rows × classes, and so kept only when a further metric needs them.
    probabilities: Floats | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @classmethod
    def by(cls, method: Detector, sample: Sample, with_probabilities: bool = False) -> "Scored":
        logits, labels, distances = sample.logits, sample.labels, sample.distances
        predicted, score = method.predict(logits), method.score(logits, distances)
        if np.shape(score) != labels.shape or np.isnan(score).any():
            raise InputError(
                f"{type(method).__name__}: it does not give one number a row; look for NaN, and at the shape"
            )
        if not isinstance(method, TopLabelCalibrator):
            return cls(labels, predicted, score)
        confidence = method.confidence(logits, distances)
        if not isinstance(method, Calibrator):
            return cls(labels, predicted, score, method.confidence_in_scope(logits, distances), confidence)
        log_proba, rows = method.predict_log_proba(logits, distances), np.arange(len(labels))
        proba = np.minimum(np.exp(log_proba), 1)
        if not np.allclose(np.exp(log_proba).sum(1), 1, atol=1e-3):
            raise InputError(f"{type(method).__name__}: its probabilities do not sum to 1; end with a log-softmax")
        top = np.where(method.refuses(logits), 0.0, proba[rows, predicted])
        if (labels < 0).any():
            return cls(labels, predicted, score, top, confidence)
        brier = np.maximum((proba**2).sum(1) - 2 * proba[rows, labels] + 1, 0)
        kept = proba if with_probabilities else None
        return cls(labels, predicted, score, top, confidence, -log_proba[rows, labels], brier, kept)

    @classmethod
    def joined(cls, parts: Sequence["Scored"]) -> "Scored":
        present = [name for name in vars(parts[0]) if all(vars(part)[name] is not None for part in parts)]
        return cls(**{name: np.concatenate([vars(part)[name] for part in parts]) for name in present})

    def take(self, rows: Integers) -> "Scored":
        return Scored(**{name: values[rows] for name, values in vars(self).items() if values is not None})

    @property
    def correct(self) -> Floats:
        return np.asarray(self.predicted == self.labels, dtype=np.float64)


@dataclass(frozen=True)
class Figure:
    """One metric on one set of rows, with its values over the bootstrap resamples."""

    eval_set: str
    metric: str
    n: int
    value: float
    draws: Floats
    # For a calibration error: what perfect calibration would score on this many rows.
    floor: float | None = None
    # For one of `Scoring.metrics`: its pinned name.
    function: str | None = None

    @property
    def higher_is_better(self) -> bool:
        if self.function is None:
            return self.metric in HIGHER_IS_BETTER
        return bool(getattr(METRICS.get(self.function), "higher_is_better", False))

    @property
    def interval(self) -> tuple[float, float]:
        low, high = _interval(self, self.value, self.draws)
        return max(low, 0.0) if self.value >= 0 else low, high

    def stored_row(self) -> dict[str, object]:
        """With what a query must know to rank it, and to tell whether another run's figure means the same."""
        code = self.function and PartName.parse(self.function).fingerprint
        return self.row() | {"higher_is_better": self.higher_is_better, "metric_code": code}

    def row(self) -> dict[str, object]:
        low, high = self.interval
        named: dict[str, object] = {"eval_set": self.eval_set, "n": self.n, "metric": self.metric}
        return named | {"value": self.value, "low": low, "high": high, "floor": self.floor}


def all_figures(sets: Mapping[str, Scored], scoring: Scoring, noisy: Collection[str] = ()) -> list[Figure]:
    """`sets` has `test`, any shifted sets (`noisy` names the copies of test), and maybe `out_of_scope`."""
    labelled = {name: scored for name, scored in sets.items() if name != OUT_OF_SCOPE_SET}
    figures = [figure for name, scored in labelled.items() for figure in _in_scope(name, scored, scoring)]
    for metric in dict.fromkeys(figure.metric for figure in figures if figure.eval_set in noisy):
        if len(copies := [f for f in figures if f.eval_set in noisy and f.metric == metric]) == len(noisy):
            figures.append(average(NOISE_MEAN, copies))
    if OUT_OF_SCOPE_SET in sets:
        figures += _detection(sets[TEST], sets[OUT_OF_SCOPE_SET], scoring)
    if traffic := _mixed(sets, scoring):
        figures += _traffic(*traffic, scoring)
    return figures


def calibration_errors(sets: Mapping[str, Scored], scoring: Scoring, only: Mapping[str, Booleans]) -> Iterator[Figure]:
    """The ECE in scope and on traffic, as far as there are any, of `only` some rows of each set."""
    views: dict[str, tuple[Floats | None, Scored, Floats]]
    views = {TEST: (sets[TEST].confidence, sets[TEST], np.ones(len(sets[TEST])))}
    views |= {TRAFFIC: traffic} if (traffic := _mixed(sets, scoring)) else {}
    members = np.concatenate([only[name] for name in (TEST, OUT_OF_SCOPE_SET) if name in sets])
    for name, (confidence, rows, weights) in views.items():
        if confidence is not None and len(kept := np.flatnonzero(members[: len(rows)])):
            ece = _calibration.equal_width(confidence[kept], rows.correct[kept], scoring.ece_bins)
            yield from _figures(name, {"ece": ece}, _sides(rows.labels[kept]), weights[kept], scoring)


def undefined_metrics(figures: Sequence[Figure], metrics: Sequence[str]) -> Iterator[str]:
    """In words, where a method with a distribution lacks one of these further metrics."""
    scored = {(figure.eval_set, figure.metric) for figure in figures}
    sets = [figure.eval_set for figure in figures if figure.metric == "nll" and figure.eval_set != NOISE_MEAN]
    for metric in map(short_name, metrics):
        if lacking := [name for name in sets if (name, metric) not in scored]:
            yield f"{metric}: it has no figure for {', '.join(lacking)}, being NaN or infinite there or on a resample"


def worsening(figure: Figure, reference: Figure) -> tuple[float, float, float]:
    """How much worse `figure` is, with the 95% interval of that paired difference."""
    sign = -1 if figure.higher_is_better else 1
    worse_by = sign * (figure.value - reference.value)
    return worse_by, *_interval(figure, worse_by, sign * (figure.draws - reference.draws))


def verdict(figure: Figure, reference: Figure, margin: float = 1e-9) -> str:
    """Whether `figure` is "worse" or "better" by a whole interval past the margin, or else a "tie"."""
    _, low, high = worsening(figure, reference)
    return "worse" if low > margin else "better" if high < -margin else "tie"


def average(eval_set: str, figures: Sequence[Figure]) -> Figure:
    """Copies of the same rows share their resamples, so the mean's draws are the draws' mean."""
    floors = [figure.floor for figure in figures if figure.floor is not None]
    value, draws = np.mean([f.value for f in figures]), np.mean([f.draws for f in figures], axis=0)
    floor = float(np.mean(floors)) if floors else None
    return replace(figures[0], eval_set=eval_set, value=float(value), draws=draws, floor=floor)


def reliability_bins(sets: Mapping[str, Scored], scoring: Scoring) -> list[dict[str, object]]:
    views: dict[str, tuple[Floats, Floats, Floats]] = {
        name: (scored.confidence, scored.correct, np.ones(len(scored)))
        for name, scored in sets.items()
        if name != OUT_OF_SCOPE_SET and scored.confidence is not None
    }
    if traffic := _mixed(sets, scoring):
        views[TRAFFIC] = traffic[0], traffic[1].correct, traffic[2]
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


def _interval(figure: Figure, value: float, draws: Floats) -> tuple[float, float]:
    # Chance may push a further metric one way, as it does an ECE. Where it does not, the allowance is next to nothing.
    may_drift = figure.metric in _CALIBRATION_ERRORS or figure.function
    return biased_interval(value, draws) if may_drift else interval(draws)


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
    figures = _figures(name, statistics, [len(scored)], np.ones(len(scored)), scoring)
    return [*figures, *_further(name, scored, scoring)]


def _further(name: str, scored: Scored, scoring: Scoring) -> Iterator[Figure]:
    """One that is not finite on the rows and on every resample has no interval, and is left out."""
    if scored.probabilities is None:
        return
    for metric in scoring.metrics:
        statistic = FunctionOfRows(_checked(metric, scoring.ece_bins), scored.probabilities, scored.labels)
        ((value, draws),) = resample([statistic], [len(scored)], np.ones(len(scored)), scoring.resamples)
        if np.isfinite([value, *draws]).all():
            yield Figure(name, short_name(metric), len(scored), value, draws, statistic.floor(value), metric)


def _checked(metric: str, ece_bins: int) -> Callable[[Floats, Integers], float]:
    function = METRICS.get(metric)
    options = {"ece_bins": ece_bins} if "ece_bins" in inspect.signature(function).parameters else {}

    def call(probabilities: Floats, labels: Integers) -> float:
        if not isinstance(value := function(probabilities, labels, **options), Real):
            raise InputError(f"the metric {short_name(metric)} gave a {type(value).__name__}; return one float")
        return float(value)

    return call


def _detection(inside: Scored, outside: Scored, scoring: Scoring) -> list[Figure]:
    scores, groups = np.r_[inside.score, outside.score], [len(inside), len(outside)]
    is_inside = np.arange(len(scores)) < len(inside)
    usual, flipped = Ranking(scores, is_inside), Ranking(-scores, ~is_inside)
    statistics = {"auroc": usual.auroc, "prauc": usual.prauc, "fpr95": usual.fpr95}
    statistics |= {"prauc_ood": flipped.prauc, "fpr95_ood": flipped.fpr95}
    return _figures(OUT_OF_SCOPE_SET, statistics, groups, np.ones(len(scores)), scoring)


def _traffic(confidence: Floats, rows: Scored, weights: Floats, scoring: Scoring) -> list[Figure]:
    statistics = {
        "ece": _calibration.equal_width(confidence, rows.correct, scoring.ece_bins),
        "brier": mean_of((confidence - rows.correct) ** 2),
        "aurc": Ranking(rows.score, rows.correct == 1).aurc,
    }
    return _figures(TRAFFIC, statistics, _sides(rows.labels), weights, scoring)


def _sides(labels: Integers) -> list[int]:
    """The numbers of in-scope and of out-of-scope rows, which are resampled apart."""
    return [int(side.sum()) for side in (labels >= 0, labels < 0) if side.any()]


def _mixed(sets: Mapping[str, Scored], scoring: Scoring) -> tuple[Floats, Scored, Floats] | None:
    """The in-scope and out-of-scope test rows as traffic: their confidences, the rows, and their weights."""
    rate, inside = scoring.oos_rate, sets[TEST]
    if rate is None or (rate and OUT_OF_SCOPE_SET not in sets):
        return None
    rows = Scored.joined([inside, sets[OUT_OF_SCOPE_SET]]) if rate else inside
    weights = traffic_weights(len(inside), len(rows) - len(inside), rate) if rate else np.ones(len(rows))
    return None if rows.traffic_confidence is None else (rows.traffic_confidence, rows, weights)


def _figures(
    name: str, statistics: Mapping[str, Statistic], groups: list[int], weights: Floats, scoring: Scoring
) -> list[Figure]:
    results = resample(list(statistics.values()), groups, weights, scoring.resamples)
    floors = {m: s.floor(weights) for m, s in statistics.items() if isinstance(s, _calibration.CalibrationError)}
    return [
        Figure(name, metric, len(weights), value, draws, floors.get(metric))
        for metric, (value, draws) in zip(statistics, results, strict=True)
    ]

"""Every method on one model's outputs, scored on test rows, with intervals and ties."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from calibrant.calibration.calibrate import Calibration, scoring_for
from calibrant.calibration.candidates import Candidate, ModelOutputs
from calibrant.calibration.figures import Figure, undefined_metrics, verdict
from calibrant.calibration.spec import OWN
from calibrant.catalogue import METRICS
from calibrant.errors import InputError, RunError, describe_failure

BASELINE = "uncalibrated"


@dataclass
class Comparison:
    """By series. `left_out` says why each missing method could not be fitted."""

    candidates: dict[str, Candidate] = field(default_factory=dict)
    calibrations: dict[str, Calibration] = field(default_factory=dict)
    figures: dict[str, list[Figure]] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)

    def rows(self) -> list[dict[str, object]]:
        """A row for each method and figure, with its rank and how it stands against no calibration."""
        rivals: dict[tuple[str, str], dict[str, Figure]] = {}
        for series, figures in self.figures.items():
            for figure in figures:
                rivals.setdefault((figure.eval_set, figure.metric), {})[series] = figure
        baseline = next((key for key, each in self.candidates.items() if each.spec.method == BASELINE), BASELINE)
        rows = []
        for series, figures in self.figures.items():
            cell, source = self._cell(series), self.calibrations[series].source
            for figure in figures:
                others, scored = rivals[figure.eval_set, figure.metric], source.named(figure.eval_set)
                rows.append({
                    **cell,
                    **figure.row(),
                    "noise": scored and scored.noise,
                    "noise_level": scored and scored.level,
                    "rank": _rank(figure, others.values()),
                    "versus_uncalibrated": verdict(figure, others[baseline]) if baseline in others else None,
                })  # fmt: skip
        return rows

    def _cell(self, series: str) -> dict[str, object]:
        candidate, calibration = self.candidates[series], self.calibrations[series]
        spec, partition = calibration.spec, calibration.partition
        own = int((partition.usable & (partition.labels < 0)).sum())
        size = min(spec.ood_size or own, own) if spec.ood_source == OWN else spec.ood_size
        uses_ood = size and calibration.method.ood_rows != "unused"
        ood = {"ood_source": spec.ood_source if uses_ood else None, "ood_size": size if uses_ood else None}
        return {"method": candidate.method, "series": series, "distance": candidate.distance, **ood}


def compare(candidates: ModelOutputs) -> Comparison:
    """A method that cannot be fitted is left out, and the others go on."""
    comparison, scoring = Comparison(), scoring_for(candidates.source, candidates.scoring)
    for metric in scoring.metrics:
        try:
            METRICS.get(metric)
        except InputError as error:
            comparison.left_out.append(str(error))
            scoring = replace(scoring, metrics=tuple(other for other in scoring.metrics if other != metric))
    for candidate in candidates.everything():
        try:
            calibration = candidates.calibrate(candidate)
            figures = calibration.figures(scoring)
        except (InputError, RunError) as error:
            comparison.left_out.append(str(error))
        except Exception as error:
            if not candidate.spec.runs_plugin:
                raise
            comparison.left_out.append(f"{candidate.series}: {describe_failure(error)}")
        else:
            comparison.candidates[candidate.series] = candidate
            comparison.calibrations[candidate.series] = calibration
            comparison.figures[candidate.series] = figures
            comparison.left_out += [
                f"{candidate.series}'s {note}" for note in undefined_metrics(figures, scoring.metrics)
            ]
    return comparison


def _rank(figure: Figure, rivals: Collection[Figure]) -> str:
    ordered = sorted(rivals, key=lambda rival: rival.value, reverse=figure.higher_is_better)
    level = [rival for rival in ordered if verdict(rival, ordered[0]) != "worse"]
    return "behind" if not any(rival is figure for rival in level) else "best" if len(level) == 1 else "tie"

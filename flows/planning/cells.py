"""Planning, third part: the methods to fit on one checkpoint, and the steps that feed them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from calibrant.calibrators import DacPlus
from calibrant.catalogue import METHODS
from calibrant.classes import Classes
from calibrant.errors import InputError, UnavailableError
from calibrant.evaluation.figures import TEST, Scoring
from calibrant.flows.planning.data import PlannedData
from calibrant.signals import Signal
from calibrant.storage.texts import TextSet
from calibrant.suites.parts import DistanceSpec, MethodSpec
from calibrant.suites.schema import Ablation, Suite
from calibrant.tasks.calibrate import Calibrate, EvalSet, OodSample, View
from calibrant.tasks.embed import Checkpoint, Embed
from calibrant.tasks.finetune import Finetune
from calibrant.tasks.index import Gauge, Index
from calibrant.tasks.prepare import Corrupt
from calibrant.tasks.step import Step


@dataclass(frozen=True)
class Cell:
    """One method with one distance and one OOD sample."""

    method: str
    distance: str | None
    ood_source: str | None
    ablation: bool
    step: Calibrate


@dataclass
class Subject:
    """One checkpoint on one dataset, with everything that is measured on it."""

    suite: Suite
    data: PlannedData
    model: str
    training: str
    seed: int
    checkpoint: Checkpoint
    classes: Classes
    finetune: Finetune | None
    # What puts a head on a frozen encoder.
    head: Step | None = None
    _noise_steps: dict[TextSet, Corrupt] = field(default_factory=dict)

    def __post_init__(self) -> None:
        test = next(each for each in self.data.eval_sets if each.name == TEST)
        noise = self.suite.noise if self.data.spec.noise is None else self.data.spec.noise
        self.eval_sets = self.data.eval_sets + [
            EvalSet(f"{name}-{level}", self._noisy(TEST, test.texts, name, level), name, level)
            for name, levels in noise.items()
            for level in levels
        ]
        self.other_sets = [
            EvalSet("train", self.data.train),
            EvalSet("calibration", self.data.calibration),
            *(EvalSet(name, texts) for name, texts in self.data.extras.items()),
            *(
                EvalSet(
                    f"calibration/{name}-{level}",
                    self._noisy("calibration", self.data.calibration, name, level),
                    name,
                    level,
                )
                for name, level in DacPlus.fit_noise
            ),
        ]
        cells: dict[tuple[Any, ...], Cell] = {}
        for cell in self._cells():
            cells.setdefault((cell.method, cell.distance, cell.ood_source, cell.step.ood.size), cell)
        self.cells = list(cells.values())
        self.steps = self._steps()

    @property
    def name(self) -> str:
        return subject_name(self.data.spec.name, self.model, self.training, self.seed)

    @property
    def dimensions(self) -> dict[str, Any]:
        return {"dataset": self.data.spec.name, "model": self.model, "training": self.training, "seed": self.seed}

    def _steps(self) -> list[Step]:
        measured: dict[Gauge, dict[TextSet, None]] = {}
        for cell in self.cells:
            for gauge in cell.step.view.gauges:
                measured.setdefault(gauge, {}).update(dict.fromkeys(cell.step.sets))
        needed = [texts for cell in self.cells for texts in cell.step.sets]
        sets = tuple(dict.fromkeys([self.data.train, *needed, *self._for_later_methods()]))
        indexes = [
            Index(f"{self.name}/{gauge.signal}", self._checked(gauge), tuple(texts))
            for gauge, texts in measured.items()
            if gauge.signal.distance
        ]
        first: list[Step] = [*self._noise_steps.values(), *filter(None, [self.finetune, self.head])]
        return [*first, Embed(self.name, self.checkpoint, sets), *indexes, *(cell.step for cell in self.cells)]

    def _for_later_methods(self) -> Iterator[TextSet]:
        """Embedded even if no method of this suite asks, so that adding a method does no inference."""
        yield from (each.texts for each in self.other_sets)
        for source in self.data.ood_sources(self.data.spec.ood_sources or self.suite.ood_sources):
            try:
                yield from self.data.ood_sample(source, max(self.suite.ood_sizes)).blocks
            except UnavailableError:
                continue

    def _cells(self) -> Iterator[Cell]:
        suite, dataset = self.suite, self.data.spec.name
        own_grid = Ablation()
        for grid in (own_grid, *suite.ablations):
            if dataset not in (grid.datasets or [dataset]) or self.training not in (grid.training or [self.training]):
                continue
            for method in grid.methods or suite.methods:
                takes_distance = METHODS.get(method.name).takes_distance
                distances: list[DistanceSpec | None] = (
                    [*(grid.distances or suite.distances)] if takes_distance else [None]
                )
                for distance, (source, sample) in product(distances, self._samples(method, grid)):
                    yield self._cell(method, distance, source, sample, ablation=grid is not own_grid)

    def _samples(self, method: MethodSpec, grid: Ablation) -> list[tuple[str | None, OodSample]]:
        need = METHODS.get(method.name).ood_rows
        sources = self.data.ood_sources(grid.ood_sources or self.data.spec.ood_sources or self.suite.ood_sources)
        # A method that the user did not ask for is no reason to refuse the suite.
        if need == "required" and not sources and "methods" not in self.suite.model_fields_set and not grid.methods:
            return []
        if need == "required" and not sources:
            raise InputError(
                f"{method.label} needs out-of-domain rows and {self.data.spec.name} has none; name a source, "
                "as in ood_sources: [sst2], or leave the method out"
            )
        if need == "unused" or not sources:
            return [(None, OodSample())]
        sizes = grid.ood_sizes or self.suite.ood_sizes
        return [(source, self.data.ood_sample(source, size)) for source, size in product(sources, sizes)]

    def _cell(
        self, method: MethodSpec, distance: DistanceSpec | None, source: str | None, sample: OodSample, ablation: bool
    ) -> Cell:
        suite, kind = self.suite, METHODS.get(method.name)
        signals: tuple[Signal, ...] = (distance.signal,) if distance else kind.signals
        gauges = tuple(Gauge(self.checkpoint, self.classes, self.data.train, signal) for signal in signals)
        labels = [self.name, method.label, distance and distance.label, source and f"{source}-{sample.size}"]
        step = Calibrate(
            "/".join(str(label) for label in labels if label),
            View(self.checkpoint, self.classes, gauges),
            method.name,
            self._implied_options(method) | method.options,
            self.data.calibration,
            sample,
            tuple(self._noisy("calibration", self.data.calibration, *noise) for noise in kind.fit_noise),
            tuple(self.eval_sets),
            Scoring(suite.oos_rate, suite.ece_bins, suite.resamples),
            None if ablation else self.data.certification,
            keeps_predictions=not ablation,
        )
        return Cell(method.label, distance.label if distance else None, source, ablation, step)

    def _implied_options(self, method: MethodSpec) -> dict[str, Any]:
        if method.name == "uncalibrated" and self.finetune and self.finetune.recipe.sngp:
            return {"detect_by": "entropy"}
        takes_rate = "oos_rate" in METHODS.get(method.name)().get_params()
        return {"oos_rate": self.suite.oos_rate} if takes_rate and self.suite.oos_rate else {}

    def _noisy(self, purpose: str, clean: TextSet, noise: str, level: int) -> TextSet:
        name = f"{self.data.spec.name}/{purpose}/{noise}-{level}/seed-{self.seed}"
        step = Corrupt(name, clean, noise, level, self.seed, self.suite.noise_max_words)
        self._noise_steps[step.noisy] = step
        return step.noisy

    def _checked(self, gauge: Gauge) -> Gauge:
        try:
            gauge.unfitted().estimator.check_rows(gauge.train.size)
        except ValueError as error:
            raise InputError(f"{gauge.signal} on {self.data.spec.name}: {error}") from error
        return gauge


def subject_name(dataset: str, model: str, training: str, seed: int) -> str:
    variant = [] if training in ("standard", "as_is") else [training]
    return "/".join([dataset, model, *variant, f"seed-{seed}"])

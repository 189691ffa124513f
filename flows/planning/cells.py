"""Planning, third part: the methods to fit on one checkpoint, and the steps that feed them."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product

from calibrant.calibration.figures import Scoring
from calibrant.calibration.spec import OWN, Spec
from calibrant.calibrators import DacPlus
from calibrant.classes import Classes
from calibrant.errors import InputError, UnavailableError
from calibrant.flows.planning.data import PlannedData
from calibrant.models.formats import FORMATS
from calibrant.outputs.meters import Meter
from calibrant.outputs.source import TEST, Role
from calibrant.signals import REFERENCE, Signal
from calibrant.storage.run_outputs import CALIBRATION, ON_DEMAND, RunOutputs, StoredRows, sampling_of
from calibrant.storage.texts import TextSet
from calibrant.suites.parts import DistanceSpec, MethodSpec
from calibrant.suites.schema import Ablation, Suite
from calibrant.tasks.calibrate import Calibrate
from calibrant.tasks.embed import Checkpoint, Embed
from calibrant.tasks.finetune import Finetune
from calibrant.tasks.index import Index
from calibrant.tasks.prepare import Corrupt
from calibrant.tasks.step import Step
from calibrant.tasks.tabulate import Table, Tabulate

_METHODS_FOR_TABLES = [MethodSpec.model_validate(name) for name in ("uncalibrated", "platt", "dac_plus")]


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
    checkpoint: Checkpoint | Table
    classes: Classes
    finetune: Finetune | None
    # What puts a head on a frozen encoder.
    head: Step | None = None
    _noise_steps: dict[TextSet, Corrupt] = field(default_factory=dict)

    def __post_init__(self) -> None:
        checkpoint, is_table = self.checkpoint, isinstance(self.checkpoint, Table)
        self.reference = self.data.corpora.reference_encoder(is_table)
        columns = checkpoint.columns if isinstance(checkpoint, Table) else FORMATS[checkpoint.kind].columns
        sets = [self._stored(name, texts) for name, texts in self.data.sets.items()]
        self.outputs = RunOutputs(
            classes=self.classes,
            # Nobody can ask a table about texts that it does not hold.
            sets=tuple(sets if is_table else [*sets, *self._noisy_sets()]),
            columns=frozenset({"texts", *columns, *([REFERENCE] if self.reference else [])}),
            sampling=sampling_of(self.suite.model_dump(), self.data.spec.name, self.data.is_traffic),
            split_seed=self.suite.split_seed,
        )
        cells: dict[tuple[object, ...], Cell] = {}
        for cell in self._cells():
            cells.setdefault((cell.method, cell.distance, cell.ood_source, cell.step.spec.ood_size), cell)
        self.cells = list(cells.values())
        # All are recorded, so that a command can later embed those that another method needs.
        self.sets = list(dict.fromkeys([*self.outputs.sets, *self._default_sources()]))
        self.steps = self._steps()

    @property
    def name(self) -> str:
        return subject_name(self.data.spec.name, self.model, self.training, self.seed)

    @property
    def dimensions(self) -> dict[str, object]:
        return {"dataset": self.data.spec.name, "model": self.model, "training": self.training, "seed": self.seed}

    def _stored(self, name: str, texts: TextSet, noise: str | None = None, level: int | None = None) -> StoredRows:
        reference = self.reference.outputs_of(texts) if self.reference else None
        return StoredRows(name, texts, self.checkpoint.outputs_of(texts), reference, noise, level)

    def _noisy_sets(self) -> Iterator[StoredRows]:
        asked = self.suite.noise if self.data.spec.noise is None else self.data.spec.noise
        copies = [(TEST, noise, level) for noise, levels in asked.items() for level in levels]
        for clean, noise, level in [*copies, *((CALIBRATION, *each) for each in DacPlus.fit_noise)]:
            name = f"{self.data.spec.name}/{clean}/{noise}-{level}/seed-{self.seed}"
            step = Corrupt(name, self.data.sets[clean], noise, level, self.seed, self.suite.noise_max_words)
            self._noise_steps[step.noisy] = step
            yield self._stored(f"{clean}/{noise}-{level}".removeprefix(f"{TEST}/"), step.noisy, noise, level)

    def _sources(self, grid: Ablation) -> list[str]:
        asked = grid.ood_sources or self.data.spec.ood_sources or self.suite.ood_sources
        return self.data.ood_sources([OWN] if isinstance(self.checkpoint, Table) else asked)

    def _default_sources(self) -> Iterator[StoredRows]:
        for source in self._sources(Ablation()):
            try:
                blocks = self.data.ood_sample(source, max(self.suite.ood_sizes))[1]
            except UnavailableError:
                continue
            yield from (self._stored(name, texts) for name, texts in blocks.items())

    def _steps(self) -> list[Step]:
        measured: dict[Signal, dict[StoredRows, None]] = {}
        for step in (cell.step for cell in self.cells):
            for signal in (signal for signal in step.signals if signal.distance):
                measured.setdefault(signal, {}).update(dict.fromkeys(step.measured))
        needed = [rows for rows in self.sets if rows.role not in ON_DEMAND or (rows.role is Role.TRAIN and measured)]
        needed += [rows for cell in self.cells for rows in cell.step.measured]
        texts = tuple(dict.fromkeys(rows.texts for rows in needed))
        steps: list[Step] = [*self._noise_steps.values(), *filter(None, [self.finetune, self.head])]
        checkpoint = self.checkpoint
        steps.append(
            Tabulate(self.name, checkpoint) if isinstance(checkpoint, Table) else Embed(self.name, checkpoint, texts)
        )
        steps += [Embed(f"{self.name}/reference", self.reference, texts)] if self.reference else []
        steps += [self._index(signal, list(sets)) for signal, sets in measured.items()]
        return [*steps, *(cell.step for cell in self.cells)]

    def _index(self, signal: Signal, sets: list[StoredRows]) -> Index:
        assert self.outputs.train is not None
        try:
            Meter.unfitted(signal).estimator.check_rows(self.data.train.size)
        except ValueError as error:
            raise InputError(f"{signal} on {self.data.spec.name}: {error}") from error
        return Index(f"{self.name}/{signal}", replace(self.outputs, sets=(self.outputs.train, *sets)), signal)

    def _cells(self) -> Iterator[Cell]:
        suite, dataset, own_grid = self.suite, self.data.spec.name, Ablation()
        is_asked, is_table = "methods" in suite.model_fields_set, isinstance(self.checkpoint, Table)
        for grid in (own_grid, *suite.ablations):
            if dataset not in (grid.datasets or [dataset]) or self.training not in (grid.training or [self.training]):
                continue
            for method in grid.methods or (_METHODS_FOR_TABLES if is_table and not is_asked else suite.methods):
                unfitted = Spec(method.name).unfitted(self.outputs.columns, self.data.is_traffic)
                sources = self._sources(grid) if unfitted.ood_rows != "unused" else []
                if unfitted.ood_rows == "required" and not sources:
                    # A method that the user did not ask for is no reason to refuse the suite.
                    if not is_asked and not grid.methods:
                        continue
                    raise InputError(
                        f"{method.label} needs out-of-scope rows and {dataset} has none; name a source, "
                        "as in ood_sources: [sst2], or leave the method out"
                    )
                samples: list[tuple[str, int] | None] = [*product(sources, grid.ood_sizes or suite.ood_sizes)] or [None]
                distances: list[DistanceSpec | None] = [*(grid.distances or suite.distances)]
                for distance, sample in product(distances if unfitted.takes_distance else [None], samples):
                    yield self._cell(method, distance, sample, is_ablation=grid is not own_grid)

    def _cell(
        self, method: MethodSpec, distance: DistanceSpec | None, sample: tuple[str, int] | None, is_ablation: bool
    ) -> Cell:
        suite, source = self.suite, sample[0] if sample else None
        size, blocks = self.data.ood_sample(*sample) if sample else (None, {})
        by_entropy = method.name == "uncalibrated" and self.finetune and self.finetune.recipe.sngp
        spec = Spec(
            method=method.name,
            options=({"detect_by": "entropy"} if by_entropy else {}) | method.options,
            distance=distance.signal if distance else Spec.distance,
            ood_source=source or OWN,
            ood_size=size,
            oos_rate=suite.oos_rate,
            max_error=None if is_ablation else suite.max_error,
            confidence=suite.confidence,
            max_reject=suite.max_reject,
        )
        copies = spec.unfitted(self.outputs.columns, self.data.is_traffic).fit_noise
        sets = [rows for rows in self.outputs.sets if rows.role is not Role.COPY or (rows.noise, rows.level) in copies]
        sets += [self._stored(name, texts) for name, texts in blocks.items()]
        labels = [self.name, method.label, distance and distance.label, source and f"{source}-{size}"]
        step = Calibrate(
            subject="/".join(str(label) for label in labels if label),
            run_outputs=replace(self.outputs, sets=tuple(sets)),
            spec=spec,
            scoring=Scoring(suite.oos_rate, suite.ece_bins, suite.resamples),
            is_ablation=is_ablation,
        )
        return Cell(method.label, distance.label if distance else None, source, is_ablation, step)


def subject_name(dataset: str, model: str, training: str, seed: int) -> str:
    variant = [] if training in ("standard", "as_is") else [training]
    return "/".join([dataset, model, *variant, f"seed-{seed}"])

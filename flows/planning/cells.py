"""The methods to fit on one checkpoint, and the steps that feed them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from calibrant.calibration.figures import Scoring
from calibrant.calibration.spec import OWN, Spec
from calibrant.calibrators import DacPlus
from calibrant.classifiers.base import Checkpoint, Classifier, Planning, checkpoint_name
from calibrant.errors import InputError, UnavailableError
from calibrant.flows.planning.grid import SweptSettings
from calibrant.outputs.fitted_signal import FittedSignal
from calibrant.outputs.source import TEST, Role
from calibrant.plugins.names import short_name
from calibrant.signals import REFERENCE, Signal
from calibrant.storage.runs.run_outputs import CALIBRATION, ON_DEMAND, TRAIN, RunOutputs, StoredRows
from calibrant.storage.runs.saved_runs import CheckpointRecord, RecordedCell
from calibrant.storage.texts import TextSet
from calibrant.suites.parts import DistanceSpec, MethodSpec, variants_of
from calibrant.suites.schema import MAIN_GRID, Ablation
from calibrant.tasks.calibrate import Calibrate, Index
from calibrant.tasks.embed import Embed, PlannedModel
from calibrant.tasks.prepare import Corrupt
from calibrant.tasks.step import Step


@dataclass(frozen=True)
class Cell:
    """One method with one distance and one OOD sample, under the labels that results give them."""

    method: str
    distance: str | None
    ood_source: str | None
    step: Calibrate
    # Its value of each swept setting, and its labels without those.
    swept: dict[str, Any]
    families: dict[str, str]


class PlannedCheckpoint:
    """One checkpoint on one dataset, with everything that is measured on it."""

    def __init__(
        self, classifier: Classifier, checkpoint: Checkpoint, planning: Planning, sweeps: SweptSettings
    ) -> None:
        self.classifier, self.checkpoint, self.data = classifier, checkpoint, checkpoint.data
        self._suite = suite = planning.suite
        self._sweeps, training = sweeps, classifier.training_label(checkpoint.training)
        self._training = next((each for each in variants_of(suite.training) if each.label == checkpoint.training), None)
        self.dimensions = {
            "dataset": self.data.spec.name,
            "model": classifier.label,
            "training": training,
            "seed": checkpoint.seed,
            "split_seed": planning.corpora.split_seed,
        }
        self.name = checkpoint_name(self.data, classifier.label, training, checkpoint.seed)
        is_stated = "reference_encoder" in suite.model_fields_set
        encoder = suite.reference_encoder if is_stated else checkpoint.default_reference_encoder
        has_texts = "texts" in checkpoint.columns
        encoder = suite.at_commit(encoder) if encoder and has_texts else None
        self.reference = checkpoint.embedder(planning.once(PlannedModel.encoder, encoder)) if encoder else None
        self._asked = Spec(**{key: getattr(suite, key) for key in Spec.ASKED if hasattr(suite, key)})
        self._scoring = Scoring(suite.oos_rate, suite.ece_bins, suite.resamples, tuple(suite.metrics))

        self._noise_steps: list[Step] = []
        sets = [self._stored(name, texts) for name, texts in self.data.sets.items()]
        added = {REFERENCE} if self.reference else set()
        self.outputs = RunOutputs(
            classes=checkpoint.classes,
            sets=(*sets, *(self._noisy_sets() if checkpoint.answers_new_texts else ())),
            columns=checkpoint.columns | added,
            train_columns=checkpoint.train_columns | added if TRAIN in self.data.sets else frozenset(),
            sampling=checkpoint.sampling,
            split_seed=self.data.seed,
            origin=replace(
                checkpoint.origin,
                reference=self.reference.saved if self.reference else None,
                takes_pairs=self.data.named[TEST].paired,
                text_columns=tuple(self.data.spec.text or ()),
            ),
        )
        cells: dict[tuple[object, ...], Cell] = {}
        for cell in self._cells():
            cells.setdefault((cell.method, cell.distance, cell.ood_source, cell.step.spec.ood_size), cell)
        self.cells = list(cells.values())
        # All are recorded, so that a command can later embed those that another method needs.
        self.sets = list(dict.fromkeys([*self.outputs.sets, *self._default_sources()]))
        self.steps = self._steps()

    @property
    def may_have_rivals(self) -> bool:
        """Whether validation rows may choose among its model's variants, some of which a merge may bring later."""
        return bool(self.classifier.swept or self._training) or self.classifier.ways_of_training(self._suite) > 1

    @property
    def record(self) -> CheckpointRecord:
        """All that a later command needs to know of this plan."""
        own = (cell for cell in self.cells if not cell.step.is_ablation)
        cells = tuple(RecordedCell(cell.method, cell.distance, cell.step.spec, cell.step.ref.key) for cell in own)
        return CheckpointRecord(replace(self.outputs, sets=tuple(self.sets)), self._asked, self._scoring, cells)

    def _stored(self, name: str, texts: TextSet, noise: str | None = None, level: int | None = None) -> StoredRows:
        reference = self.reference.outputs_of(texts) if self.reference else None
        return StoredRows(name, texts, self.checkpoint.outputs_for(name, texts), reference, noise, level)

    def _noisy_sets(self) -> Iterator[StoredRows]:
        asked, seed = self._suite.noise if self.data.spec.noise is None else self.data.spec.noise, self.checkpoint.seed
        copies = [(TEST, noise, level) for noise, levels in asked.items() for level in levels]
        copies += [] if self.checkpoint.is_costly else [(CALIBRATION, *each) for each in DacPlus.fit_noise]
        for clean, noise, level in copies:
            label = short_name(noise)
            name = f"{self.data.name}/{clean}/{label}-{level}/seed-{seed}"
            step = Corrupt(name, self.data.sets[clean], noise, level, seed, self._suite.noise_max_words)
            self._noise_steps.append(step)
            yield self._stored(f"{clean}/{label}-{level}".removeprefix(f"{TEST}/"), step.noisy, label, level)

    def _sources(self, grid: Ablation) -> list[str]:
        asked = grid.ood_sources or self.data.spec.ood_sources or self._suite.ood_sources
        return self.data.ood_sources(asked if self.checkpoint.answers_new_texts else [OWN])

    def _ood_sample(self, source: str, size: int) -> tuple[int, dict[str, TextSet]]:
        grids = [grid for grid in self._grids if source in self._sources(grid)]
        largest = max(max(grid.ood_sizes or self._suite.ood_sizes) for grid in grids)
        return self.data.ood_sample(source, size, largest)

    @cached_property
    def _grids(self) -> list[Ablation]:
        """The main one, and the ablations that are for this dataset and way of training."""
        dataset, training = self.data.spec.name, self._training
        trained_as = {self.checkpoint.training, *([training.family(training.swept)] if training else [])}
        grids = [grid for grid in (MAIN_GRID, *self._suite.ablations) if dataset in (grid.datasets or [dataset])]
        return [grid for grid in grids if not trained_as.isdisjoint(grid.training or trained_as)]

    def _default_sources(self) -> Iterator[StoredRows]:
        for source in self._sources(MAIN_GRID):
            try:
                blocks = self._ood_sample(source, max(self._suite.ood_sizes))[1]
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
        return [
            *self._noise_steps,
            *self.checkpoint.steps_for(self.name, needed),
            *([Embed(f"{self.name}/reference", self.reference, texts)] if self.reference else []),
            *(self._index(signal, list(sets)) for signal, sets in measured.items()),
            *(cell.step for cell in self.cells),
        ]

    def _index(self, signal: Signal, sets: list[StoredRows]) -> Index:
        assert self.outputs.train is not None
        try:
            FittedSignal.unfitted(signal).estimator.check_rows(self.data.train.size)
        except ValueError as error:
            raise InputError(f"{signal} on {self.data.spec.name}: {error}") from error
        return Index(f"{self.name}/{signal}", replace(self.outputs, sets=(self.outputs.train, *sets)), signal)

    def _cells(self) -> Iterator[Cell]:
        suite, dataset = self._suite, self.data.spec.name
        are_stated = "methods" in suite.model_fields_set
        own_defaults = [] if are_stated else list(map(MethodSpec.model_validate, self.checkpoint.default_methods or ()))
        for grid in self._grids:
            for method in variants_of(grid.methods or own_defaults or suite.methods):
                unfitted = Spec(method.name).unfitted(self.outputs.columns, self.outputs.sampling.is_traffic)
                sources = self._sources(grid) if unfitted.ood_rows != "unused" else []
                lacks_rows = unfitted.ood_rows == "required" and not sources
                lacks_embeddings = unfitted.takes_distance and "embeddings" not in self.outputs.train_columns
                # A method that the user did not ask for is no reason to refuse the suite.
                if (lacks_rows or lacks_embeddings) and not (are_stated or grid.methods):
                    continue
                if lacks_rows:
                    raise InputError(
                        f"{method.label} needs out-of-scope rows and {dataset} has none; name a source, "
                        "as in ood_sources: [sst2], or leave the method out"
                    )
                samples: list[tuple[str, int] | None] = [*product(sources, grid.ood_sizes or suite.ood_sizes)] or [None]
                distances: list[DistanceSpec | None] = [*variants_of(grid.distances or suite.distances)]
                for distance, sample in product(distances if unfitted.takes_distance else [None], samples):
                    yield self._cell(method, distance, sample, is_ablation=grid is not MAIN_GRID)

    def _cell(
        self, method: MethodSpec, distance: DistanceSpec | None, sample: tuple[str, int] | None, is_ablation: bool
    ) -> Cell:
        source = sample[0] if sample else None
        size, blocks = self._ood_sample(*sample) if sample else (None, {})
        spec = replace(
            self._asked,
            method=method.name,
            options=self.checkpoint.method_options(method.name) | method.options,
            distance=distance.signal if distance else Spec.distance,
            ood_source=source or OWN,
            ood_size=size,
            max_error=None if is_ablation else self._asked.max_error,
        )
        copies = spec.unfitted(self.outputs.columns, self.outputs.sampling.is_traffic).fit_noise
        sets = [rows for rows in self.outputs.sets if rows.role is not Role.COPY or (rows.noise, rows.level) in copies]
        sets += [self._stored(name, texts) for name, texts in blocks.items()]
        labels = [self.name, method.label, distance and distance.label, source and f"{source}-{size}"]
        subject = "/".join(str(label) for label in labels if label)
        step = Calibrate(subject, replace(self.outputs, sets=tuple(sets)), spec, self._scoring, is_ablation)
        swept, families = self._sweeps.of_model(self.classifier), {"training_family": self.checkpoint.training}
        for kind, part in {"training": self._training, "method": method, "distance": distance}.items():
            if part:
                swept |= self._sweeps.of_part(kind, part)
                families[f"{kind}_family"] = self._sweeps.family(kind, part)
        return Cell(method.label, distance.label if distance else None, source, step, swept, families)

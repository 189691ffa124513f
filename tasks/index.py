"""Stage: fit a signal on the training rows, and measure other sets with it."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.outputs.meters import Meter
from calibrant.outputs.source import Role, RowSet
from calibrant.signals import Signal
from calibrant.storage.artifacts import Ref
from calibrant.storage.run_outputs import INDEX_FILE, RunOutputs, StoredRows
from calibrant.tasks.step import Step, Workplace


@dataclass(frozen=True)
class Index(Step):
    """`run_outputs` has the training rows and the sets to measure."""

    stage = "index"
    role = "GPU"
    run_outputs: RunOutputs
    signal: Signal

    @property
    def measured(self) -> list[StoredRows]:
        return [rows for rows in self.run_outputs.sets if rows.role is not Role.TRAIN]

    @property
    def inputs(self) -> list[Ref]:
        sets = self.run_outputs.sets
        read = [*(rows.holding(self.signal.on) for rows in sets), *(rows.outputs for rows in self.measured)]
        return [*(rows.texts.ref for rows in sets), *read]

    @property
    def outputs(self) -> list[Ref]:
        values = (self.run_outputs.values_of(self.signal, rows) for rows in self.measured)
        return list(dict.fromkeys([self.run_outputs.index_of(self.signal), *values]))

    @property
    def settings(self) -> dict[str, Any]:
        train = self.run_outputs.train
        parameters = Meter.unfitted(self.signal).estimator.get_params()
        return {"rows": train and train.texts.size, "on": self.signal.on, **parameters}

    def run(self, place: Workplace) -> None:
        source = self.run_outputs.open(place.artifacts, place.device)

        def fit(folder: Path) -> None:
            (train,) = source.having(Role.TRAIN)
            meter = Meter.unfitted(self.signal).fit(train.read, train.labels, len(source.classes.names))
            meter.save(folder / INDEX_FILE)

        def measure(rows: RowSet | None, folder: Path) -> None:
            assert rows is not None
            values, nearest = source.meter(self.signal).measure(rows.read)
            np.save(folder / "distances.npy", values)
            if nearest is not None:
                np.save(folder / "nearest.npy", nearest)

        place.artifacts.ensure(self.run_outputs.index_of(self.signal), fit)
        for done, rows in enumerate(self.measured):
            place.report(done / len(self.measured))
            values = self.run_outputs.values_of(self.signal, rows)
            place.artifacts.ensure(values, partial(measure, source.named(rows.name)))

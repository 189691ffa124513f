"""A model's saved outputs: an .npz file as docs/compare.md describes it. Each seed splits its validation rows anew."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from calibrant.classifiers.base import Checkpoint, Classifier, Planning, SavedCheckpoint
from calibrant.data import Corpus, Rows
from calibrant.deploy.runtime.manifest import Origin
from calibrant.hashing import file_digest
from calibrant.outputs.npz import NpzFile
from calibrant.suites.parts import TablePath
from calibrant.suites.planned_data import PlannedData, rows_by_purpose
from calibrant.suites.schema import DatasetSpec


class Outputs(Classifier):
    """A model's saved outputs."""

    brings_rows = True

    outputs: TablePath
    """An `.npz` file of logits and labels. Each of the suite's seeds is a new split of its validation rows."""

    @property
    def location(self) -> str:
        return self.outputs

    def checkpoints(self, dataset: DatasetSpec, planning: Planning) -> Iterator[Checkpoint]:
        file, suite = NpzFile.read(Path(self.outputs)), planning.suite
        corpus, fingerprint = _by_position(file), file_digest(Path(self.outputs))[:24]
        for seed in suite.seeds:
            named, saved, draw = {}, {}, planning.corpora.draw_of(seed)
            is_a_repeat = draw != planning.corpora.split_seed
            for name, rows in rows_by_purpose(corpus, dataset, suite, draw, leaves_some_out=is_a_repeat).items():
                split_name, _ = rows.examples[0]
                split, positions = file.splits[split_name], [int(position) for _, position in rows.examples]
                saved[name] = {column: split[column][positions] for column in split.keys() - {"labels", "texts"}}
                # Without texts, a row goes by its place in the file, as in "test row 7".
                texts = split["texts"][positions] if "texts" in split else map(" row ".join, rows.examples)
                named[name] = Rows([(text,) for text in texts], rows.labels)
            data = PlannedData(dataset, planning.corpora, corpus, named, draw)
            yield SavedCheckpoint(
                data=data,
                classes=file.classes,
                seed=seed,
                columns=file.columns,
                train_columns=file.train_columns,
                origin=Origin(probability_floor=file.probability_floor),
                fingerprint=fingerprint,
                saved={data.sets[name]: columns for name, columns in saved.items()},
            )


def _by_position(file: NpzFile) -> Corpus:
    """The file's rows, each with its split and its position in place of a text, so that they can be found again."""

    def rows(split: str, in_scope: bool) -> Rows:
        labels = file.splits[split].get("labels", np.empty(0, np.int64))
        return Rows([(split, str(row)) for row in range(len(labels))], labels).where((labels >= 0) == in_scope)

    return Corpus(
        file.classes.names,
        train=rows("train", in_scope=True),
        validation=rows("validation", in_scope=True),
        test=rows("test", in_scope=True),
        out_of_scope_own=rows("validation", in_scope=False),
        out_of_scope_test=rows("test", in_scope=False),
        notes=tuple(file.warnings),
    )

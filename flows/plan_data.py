"""Planning, first part: reads a dataset and decides which rows serve which purpose."""

from dataclasses import dataclass, field
from pathlib import Path

from calibrant.data import DATASETS, Corpus, Reader, Rows
from calibrant.data.rows import Example
from calibrant.errors import InputError, UnavailableError
from calibrant.evaluation.figures import OUT_OF_SCOPE_SET, TEST
from calibrant.storage.texts import TextSet
from calibrant.suites.schema import OWN, DatasetSpec, Suite
from calibrant.tasks.calibrate import EvalSet, OodSample

_BLOCK = 1000


class Corpora:
    """Reads each dataset once, whether it is evaluated or is another's OOD source."""

    def __init__(self, suite: Suite, mirror: Path | None) -> None:
        if mirror is not None and not mirror.is_dir():
            raise InputError(f"there is no folder {mirror}; point --data-dir at a mirror, or leave it out")
        self.suite = suite
        self._mirror = mirror
        self._read: dict[tuple[str, bool], Corpus] = {}

    def get(self, name: str, train_is_seen: bool = False) -> Corpus:
        if (name, train_is_seen) not in self._read:
            reader = Reader(self._mirror, self.suite.split_seed, train_is_seen)
            self._read[name, train_is_seen] = DATASETS.get(name)(reader).without_leaks(reader.dropped)
        return self._read[name, train_is_seen]


@dataclass
class PlannedData:
    spec: DatasetSpec
    corpora: Corpora
    corpus: Corpus
    rows: dict[TextSet, Rows] = field(default_factory=dict)
    # Optional shifts that cannot be had, with the remedy.
    unavailable: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        corpus, limit, suite = self.corpus, self.spec.limit, self.corpora.suite
        seed = self._seed = suite.split_seed
        for split in ("train", "validation", "test"):
            if not len(getattr(corpus, split)):
                raise InputError(f"{self.spec.name} has no usable {split} rows; give it more, and distinct, texts")
        self.validation = corpus.validation.at_most(limit.validation, seed)
        self.train = self.keep(corpus.train.at_most(limit.train, seed))
        self.calibration = self.keep(self.validation.at_most(suite.calibration_size, seed))
        evaluated = {TEST: corpus.test, **self._shifts(), OUT_OF_SCOPE_SET: corpus.out_of_scope_test}
        self.eval_sets = [
            EvalSet(name, self.keep(rows.at_most(limit.test, seed))) for name, rows in evaluated.items() if len(rows)
        ]
        self._taken: set[Example] = {*corpus.train.examples, *corpus.validation.examples}
        self._taken.update(example for rows in evaluated.values() for example in rows.examples)
        self._sources: dict[str, Rows] = {}

    def keep(self, rows: Rows) -> TextSet:
        texts = TextSet.of(rows)
        self.rows[texts] = rows
        return texts

    def ood_sources(self, asked: list[str] | None) -> list[str]:
        """A dataset is not out of its own domain, and `own` needs out-of-scope rows."""
        unusable = {self.spec.name} | (set() if len(self.corpus.out_of_scope_own) else {OWN})
        usable = [name for name in dict.fromkeys(asked or ()) if name not in unusable]
        return usable or [name for name in [self.corpus.default_ood_source] if name not in unusable]

    def ood_sample(self, source: str, size: int) -> OodSample:
        rows = self.source_rows(source)
        size = min(size, len(rows))
        if not size:
            raise InputError(f"every row of {source} is also in {self.spec.name}; name another OOD source")
        blocks = (rows.slice(start, start + _BLOCK) for start in range(0, size, _BLOCK))
        return OodSample(tuple(map(self.keep, blocks)), size)

    def source_rows(self, source: str) -> Rows:
        if source not in self._sources:
            rows = self.corpus.out_of_scope_own if source == OWN else self.corpora.get(source).train
            rows = rows.take(rows.stratified_order(self._seed, "source"))
            rows = rows if self.corpus.train.paired else rows.joined()
            self._sources[source] = rows.without(self._taken).out_of_scope()
        return self._sources[source]

    def _shifts(self) -> dict[str, Rows]:
        shifts = {}
        for name, read in self.corpus.shifts.items():
            try:
                shifts[name] = read()
            except UnavailableError as error:
                if name not in self.corpus.optional_shifts:
                    raise
                self.unavailable[name] = str(error)
        return shifts

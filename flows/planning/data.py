"""Planning, first part: reads a dataset and decides which rows serve which purpose."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from calibrant.data import DATASETS, Corpus, Reader, Rows
from calibrant.data.rows import NO_ROWS, Example
from calibrant.decisions.bound import Risk
from calibrant.decisions.thresholds import FIT_SHARE, OOS_FIT_SHARE
from calibrant.errors import InputError, UnavailableError
from calibrant.evaluation.figures import OUT_OF_SCOPE_SET, TEST
from calibrant.storage.texts import TextSet
from calibrant.suites.schema import OWN, DatasetSpec, Suite
from calibrant.tasks.calibrate import Certification, EvalSet, OodSample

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
            own = next((spec.own for spec in self.suite.datasets if spec.name == name), None)
            self._read[name, train_is_seen] = (own.load if own else DATASETS.get(name))(reader).without_leaks(
                reader.dropped
            )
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
        self.train = self.keep(corpus.train.at_most(limit.train, seed))
        evaluated = {TEST: corpus.test, **self._shifts(), OUT_OF_SCOPE_SET: corpus.out_of_scope_test}
        self.eval_sets = [
            EvalSet(name, self.keep(rows.at_most(limit.test, seed))) for name, rows in evaluated.items() if len(rows)
        ]
        self._taken: set[Example] = {*corpus.train.examples, *corpus.validation.examples}
        self._taken.update(example for rows in evaluated.values() for example in rows.examples)
        self._sources: dict[str, Rows] = {}
        self._divide_validation(corpus.validation.at_most(limit.validation, seed), suite)

    def _divide_validation(self, validation: Rows, suite: Suite) -> None:
        """Thresholds are certified on rows that no calibrator saw, so with `max_error` most are kept back."""
        own = self._as_source(self.corpus.out_of_scope_own.at_most(self.spec.limit.validation, self._seed))
        certifies = suite.max_error is not None
        if certifies and suite.oos_rate is None and len(own):
            raise InputError(
                f"max_error needs oos_rate, because {self.spec.name} has out-of-scope rows; "
                "give their share of your traffic, such as 0.22"
            )
        fitting = min(suite.calibration_size, math.ceil(len(validation) * (FIT_SHARE if certifies else 1)))
        calibration, spare = validation.divide(fitting, self._seed)
        self.calibration, spare = self.keep(calibration), spare.without(set(calibration.examples))
        own_fitting = min(math.ceil(len(own) * OOS_FIT_SHARE), max(suite.ood_sizes)) if certifies else len(own)
        self._sources[OWN] = own.slice(0, own_fitting)
        # Embedded for `calibrant thresholds` too, on a user's data and on any that has out-of-scope rows.
        extras = {
            "spare_validation": spare if certifies or self.spec.own or len(own) else NO_ROWS,
            "own_source": self._sources[OWN],
            "spare_out_of_scope": own.without(set(self._sources[OWN].examples)),
        }
        self.extras = {name: self.keep(rows) for name, rows in extras.items() if len(rows)}
        kept_back = tuple(texts for name, texts in self.extras.items() if name.startswith("spare"))
        self.certification = None
        if suite.max_error is not None and kept_back:
            risk = Risk(suite.max_error, suite.oos_rate or 0.0, suite.confidence, suite.max_reject)
            self.certification = Certification(risk, kept_back)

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
            self._sources[source] = self._as_source(self.corpora.get(source).train)
        return self._sources[source]

    def _as_source(self, rows: Rows) -> Rows:
        rows = rows.take(rows.stratified_order(self._seed, "source"))
        return (rows if self.corpus.train.paired else rows.joined()).without(self._taken).out_of_scope()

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

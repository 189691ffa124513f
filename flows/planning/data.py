"""Planning, first part: reads a dataset and decides which rows serve which purpose."""

import math
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from calibrant.calibration.partition import FIT_SHARE, OOS_FIT_SHARE
from calibrant.data import DATASETS, Corpus, Reader, Rows
from calibrant.data.rows import NO_ROWS, Example
from calibrant.data.tables.splitting import firsts
from calibrant.errors import InputError, UnavailableError
from calibrant.outputs.source import OUT_OF_SCOPE_SET, TEST
from calibrant.storage.run_outputs import CALIBRATION, OWN_SOURCE, SPARE_OUT_OF_SCOPE, SPARE_VALIDATION, TRAIN
from calibrant.storage.texts import TextSet
from calibrant.suites.schema import OWN, DatasetSpec, Suite
from calibrant.tasks.embed import Checkpoint

# Fewer would leave a fold of the cross-fit without any.
_LEAST_TRAFFIC_TEXTS, _LEAST_TRAFFIC_STRAYS = 10, 2
_BLOCK = 1000
_ENCODER_FOR_TABLES = "sentence-transformers/all-MiniLM-L6-v2"


class Corpora:
    """Reads each dataset once, whether it is evaluated or is another's OOD source."""

    def __init__(self, suite: Suite, mirror: Path | None) -> None:
        if mirror is not None and not mirror.is_dir():
            raise InputError(f"there is no folder {mirror}; point --data-dir at a mirror, or leave it out")
        self.suite = suite
        self._mirror = mirror
        self._encoder = cache(Checkpoint.encoder)
        self._read: dict[tuple[str, bool], Corpus] = {}

    def reference_encoder(self, for_table: bool) -> Checkpoint | None:
        """The suite's. A table of predictions has no embeddings of its own, so it gets one unless the suite says no."""
        is_default = for_table and "reference_encoder" not in self.suite.model_fields_set
        location = _ENCODER_FOR_TABLES if is_default else self.suite.reference_encoder
        return self._encoder(location) if location else None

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
    """A dataset's rows, as named sets. A set that would be empty is left out."""

    spec: DatasetSpec
    corpora: Corpora
    corpus: Corpus
    sets: dict[str, TextSet] = field(default_factory=dict)
    rows: dict[TextSet, Rows] = field(default_factory=dict)
    # Optional shifts that cannot be had, with the remedy.
    unavailable: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        corpus, limit = self.corpus, self.spec.limit
        seed = self._seed = self.corpora.suite.split_seed
        self.is_traffic = bool(len(corpus.traffic))
        self._sources: dict[str, Rows] = {}
        shifts = self._shifts()
        everything = [corpus.train, corpus.validation, corpus.test, corpus.out_of_scope_test, corpus.traffic]
        self._taken: set[Example] = {example for rows in (*everything, *shifts.values()) for example in rows.examples}
        named = self._from_traffic() if self.is_traffic else self._from_splits()
        named |= {name: rows.at_most(limit.test, seed) for name, rows in shifts.items()}
        named = {TRAIN: corpus.train.at_most(limit.train, seed), **named}
        self.sets = {name: self.keep(rows) for name, rows in named.items() if len(rows)}

    @property
    def train(self) -> TextSet:
        return self.sets[TRAIN]

    @property
    def calibration(self) -> TextSet:
        return self.sets[CALIBRATION]

    def keep(self, rows: Rows) -> TextSet:
        texts = TextSet.of(rows)
        self.rows[texts] = rows
        return texts

    def ood_sources(self, asked: list[str] | None) -> list[str]:
        """A dataset is not out of its own domain, and `own` needs out-of-scope rows."""
        own = len(set(self._sources[OWN].examples)) >= (_LEAST_TRAFFIC_STRAYS if self.is_traffic else 1)
        unusable = {self.spec.name} | (set() if own else {OWN})
        usable = [name for name in dict.fromkeys(asked or ()) if name not in unusable]
        return usable or [name for name in [self.corpus.default_ood_source] if name not in unusable]

    def ood_sample(self, source: str, size: int) -> tuple[int, dict[str, TextSet]]:
        """How many of `size` rows the source has, and the further sets that hold them.

        Another dataset's rows come in blocks, so that samples of several sizes share their embeddings.
        """
        rows = self.source_rows(source)
        if not (size := min(size, len(rows))):
            raise InputError(f"every row of {source} is also in {self.spec.name}; name another OOD source")
        starts = range(0, 0 if source == OWN else size, _BLOCK)
        return size, {f"source/{source}/{at // _BLOCK}": self.keep(rows.slice(at, at + _BLOCK)) for at in starts}

    def _from_traffic(self) -> dict[str, Rows]:
        """The same rows are fitted on and scored, each by a calibrator of another fold."""
        traffic = self.corpus.traffic
        inside, outside = traffic.where(traffic.labels >= 0), traffic.where(traffic.labels < 0)
        if (texts := len(set(inside.examples))) < _LEAST_TRAFFIC_TEXTS:
            raise InputError(
                f"the traffic of {self.spec.name} has {texts} distinct in-scope text(s), and needs "
                f"{_LEAST_TRAFFIC_TEXTS}; label a few hundred messages"
            )
        self._sources[OWN] = outside
        return {CALIBRATION: inside, OWN_SOURCE: outside, TEST: inside, OUT_OF_SCOPE_SET: outside}

    def _from_splits(self) -> dict[str, Rows]:
        """Thresholds are certified on rows that no calibrator saw, so with `max_error` most are kept back."""
        corpus, limit, suite, seed = self.corpus, self.spec.limit, self.corpora.suite, self._seed
        for split in ("train", "validation", "test"):
            if not len(getattr(corpus, split)):
                raise InputError(f"{self.spec.name} has no usable {split} rows; give it more, and distinct, texts")
        validation = corpus.validation.at_most(limit.validation, seed)
        own = firsts(self._as_source(corpus.out_of_scope_own.at_most(limit.validation, seed)))
        certifies = suite.max_error is not None
        if certifies and suite.oos_rate is None and len(own):
            raise InputError(
                f"max_error needs oos_rate, because {self.spec.name} has out-of-scope rows; "
                "give their share of your traffic, such as 0.22"
            )
        fitting = min(suite.calibration_size, math.ceil(len(validation) * (FIT_SHARE if certifies else 1)))
        calibration, spare = validation.divide(fitting, seed)
        own_fitting = min(math.ceil(len(own) * OOS_FIT_SHARE), max(suite.ood_sizes)) if certifies else len(own)
        self._sources[OWN] = own.slice(0, own_fitting)
        # Embedded for `calibrant thresholds` too, on a user's data and on any that has out-of-scope rows.
        keeps_spare = certifies or self.spec.own or len(own)
        return {
            CALIBRATION: calibration,
            SPARE_VALIDATION: spare.without(set(calibration.examples)) if keeps_spare else NO_ROWS,
            OWN_SOURCE: self._sources[OWN],
            SPARE_OUT_OF_SCOPE: own.slice(own_fitting, len(own)),
            TEST: corpus.test.at_most(limit.test, seed),
            OUT_OF_SCOPE_SET: corpus.out_of_scope_test.at_most(limit.test, seed),
        }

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

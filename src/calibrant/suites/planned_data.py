"""A suite's dataset, read and divided into named sets of rows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from calibrant.arrays import OUT_OF_SCOPE, UNLABELLED, Booleans
from calibrant.calibration.partition import FIT_SHARE, OOS_FIT_SHARE
from calibrant.calibration.slices import SLICED_SETS
from calibrant.calibration.spec import OWN
from calibrant.data import DATASETS, Corpus, Reader, Rows
from calibrant.data.corpus import NO_ROWS, Example
from calibrant.data.tables.dividing import with_shifts
from calibrant.data.tables.own import OwnData
from calibrant.data.tables.slices import Slicing, slicings
from calibrant.errors import InputError, UnavailableError, describe_failure, place_in_plugin
from calibrant.hashing import seed_of
from calibrant.outputs.source import OUT_OF_SCOPE_SET, TEST, UNLABELLED_SET, Sampling
from calibrant.plugins.names import PartName, short_name
from calibrant.storage.runs.run_outputs import CALIBRATION, OWN_SOURCE, SPARE_OUT_OF_SCOPE, SPARE_VALIDATION, TRAIN
from calibrant.storage.texts import TextSet
from calibrant.suites.schema import DatasetSpec, Suite

# Fewer would leave a fold of the cross-fit without any.
_LEAST_TRAFFIC_TEXTS, _LEAST_TRAFFIC_OUT_OF_SCOPE = 10, 2
_ROWS_IN_BLOCK = 1000
_OF_VALIDATION = (CALIBRATION, SPARE_VALIDATION, OWN_SOURCE, SPARE_OUT_OF_SCOPE)
# A seed that draws the rows that fit must leave some out, or every seed would fit on the same ones.
_MOST_THAT_A_SEED_DRAWS = 0.8


class Corpora:
    """Reads each dataset once for one split, whether it is evaluated or is another's OOD source."""

    def __init__(self, suite: Suite, mirror: Path | None, split_seed: int) -> None:
        if mirror is not None and not mirror.is_dir():
            raise InputError(f"there is no folder {mirror}; point --data-dir at a mirror, or leave it out")
        self.suite, self._mirror, self.split_seed = suite, mirror, split_seed
        self._read: dict[tuple[str, bool], Corpus] = {}
        self._planned: dict[tuple[str, bool], PlannedData] = {}

    def get(self, name: str, train_is_seen: bool = False) -> Corpus:
        """A model that others fine-tuned has seen the public training split, and so gets other splits."""
        if (name, train_is_seen) not in self._read:
            reader = Reader(self._mirror, self.split_seed, train_is_seen)
            spec = next((spec for spec in self.suite.datasets if spec.name == name), None)
            corpus = spec.own.load(reader) if spec and spec.own else self._from_code(name, reader)
            if spec and spec.shifts and not spec.own:
                tables = OwnData(
                    name, text=spec.text, label=spec.label, shifts=spec.shifts, encoding=spec.encoding, where=spec.where
                )
                corpus = with_shifts(corpus, tables.read(reader), reader)
            self._read[name, train_is_seen] = corpus.without_leaks(reader.dropped)
        return self._read[name, train_is_seen]

    def _from_code(self, name: str, reader: Reader) -> Corpus:
        code = self.suite.dataset_code(name)
        read = DATASETS.get(code if PartName.parse(code).fingerprint else DATASETS.pin(code, Path.cwd()))
        try:
            corpus = read(reader)
        except Exception as error:
            if isinstance(error, InputError) or not place_in_plugin(error):
                raise
            raise InputError(f"the dataset {name} cannot be read: {describe_failure(error)}") from error
        if not isinstance(corpus, Corpus):
            raise InputError(f"the dataset {name} gave a {type(corpus).__name__}; return a calibrant.data.Corpus")
        return corpus

    def planned(self, dataset: DatasetSpec, train_is_seen: bool = False) -> "PlannedData":
        if (key := (dataset.name, train_is_seen)) not in self._planned:
            self._planned[key] = PlannedData.of(dataset, self, self.get(*key))
        return self._planned[key]

    def draw_of(self, seed: int) -> int:
        """What seeds the draw of one repeat's rows. No two repeats of a suite share it."""
        if self.split_seed and len(self.suite.split_seed) > 1:
            return seed_of(self.split_seed, seed)
        return self.split_seed + seed


@dataclass(eq=False)
class PlannedData:
    """A dataset's `named` sets of rows, which `seed` drew. None is empty."""

    spec: DatasetSpec
    corpora: Corpora
    corpus: Corpus
    named: dict[str, Rows]
    seed: int
    # Optional shifts that cannot be had, with the remedy.
    unavailable: dict[str, str] = field(default_factory=dict)
    # Texts that no OOD source may have.
    taken: frozenset[Example] = frozenset()

    def __post_init__(self) -> None:
        # Every set that the run will store, with those that `ood_sample` adds.
        self.rows: dict[TextSet, Rows] = {}
        self.sets = {name: self._keep(rows) for name, rows in self.named.items()}
        self._sources = {OWN: self.named.get(OWN_SOURCE, NO_ROWS)}
        is_traffic, asks_bound = bool(len(self.corpus.traffic)), self.corpora.suite.max_error is not None
        self.sampling = Sampling(asks_bound and not is_traffic, is_traffic, self.corpus.validation_shares)

    @classmethod
    def of(cls, spec: DatasetSpec, corpora: Corpora, corpus: Corpus) -> "PlannedData":
        shifts, unavailable, seed = {}, {}, corpora.split_seed
        for name, read in corpus.shifts.items():
            try:
                shifts[name] = read()
            except UnavailableError as error:
                if name not in corpus.optional_shifts:
                    raise
                unavailable[name] = str(error)
        if not len(corpus.traffic) and not len(corpus.train) and spec.must_train:
            raise InputError(f"{spec.name} has no usable train rows; give it more, and distinct, texts")
        if spec.group and not len(corpus.traffic):
            raise InputError(f"group describes a sample of traffic, and {spec.name} has none; give one, or drop group")
        splits = [corpus.train, corpus.validation, corpus.test, corpus.out_of_scope_test, corpus.traffic]
        taken = frozenset(example for rows in (*splits, *shifts.values()) for example in rows.examples)
        named = rows_by_purpose(corpus, spec, corpora.suite, seed, taken)
        named |= {name: rows.at_most(spec.limit.test, seed) for name, rows in shifts.items() if len(rows)}
        return cls(spec, corpora, corpus, named, seed, unavailable, taken)

    def drawn_by(self, seed: int) -> "PlannedData":
        """For a model that a seed does not change: the same training and test rows, and other rows to fit on."""
        if not seed or self.sampling.is_traffic:
            return self
        draw = self.corpora.draw_of(seed)
        drawn = rows_by_purpose(self.corpus, self.spec, self.corpora.suite, draw, self.taken, leaves_some_out=True)
        kept = {name: rows for name, rows in self.named.items() if name not in _OF_VALIDATION}
        return replace(self, named={name: drawn[name] for name in _OF_VALIDATION if name in drawn} | kept, seed=draw)

    @property
    def name(self) -> str:
        """In the names of steps. It has the split if the suite has several."""
        has_several = len(self.corpora.suite.split_seed) > 1
        return f"{self.spec.name}/split-{self.corpora.split_seed}" if has_several else self.spec.name

    @property
    def train(self) -> TextSet:
        return self.sets[TRAIN]

    @property
    def calibration(self) -> TextSet:
        return self.sets[CALIBRATION]

    @cached_property
    def slicings(self) -> list[Slicing]:
        """Raises InputError if a table whose rows are measured lacks a column of `slice`."""
        sets = {name: self.named[name] for name in SLICED_SETS if name in self.named}
        return slicings(self.spec.slice, sets) if self.spec.slice else []

    def ood_sources(self, asked: list[str] | None) -> list[str]:
        """A dataset is not out of its own domain, and `own` needs out-of-scope rows."""
        least = _LEAST_TRAFFIC_OUT_OF_SCOPE if self.sampling.is_traffic else 1
        unusable = {self.spec.name} | (set() if len(set(self._sources[OWN].examples)) >= least else {OWN})
        usable = [name for name in dict.fromkeys(map(short_name, asked or ())) if name not in unusable]
        return usable or [name for name in [self.corpus.default_ood_source] if name not in unusable]

    def ood_sample(self, source: str, size: int, largest: int) -> tuple[int, dict[str, TextSet]]:
        """How many of `size` rows the source has, and the further sets that hold them.

        Another dataset's rows come in blocks, so that samples of several sizes share their embeddings. The last block
        ends with the `largest` of those samples.
        """
        rows = self.source_rows(source)
        if not (size := min(size, len(rows))):
            raise InputError(f"every row of {source} is also in {self.spec.name}; name another OOD source")
        starts = range(0, 0 if source == OWN else size, _ROWS_IN_BLOCK)
        blocks = (rows.slice(at, min(at + _ROWS_IN_BLOCK, largest)) for at in starts)
        return size, {f"source/{source}/{n}": self._keep(block) for n, block in enumerate(blocks)}

    def source_rows(self, source: str) -> Rows:
        if source not in self._sources:
            rows = self.corpora.get(source).train
            rows = rows if self.named[TEST].paired else rows.joined()
            self._sources[source] = _as_source(rows, self.corpora.split_seed, self.taken)
        return self._sources[source]

    def left_out(self) -> Iterator[str]:
        """In words, the rows that serve no purpose."""
        yield from (f"{count} row(s) left out: {reason}" for reason, count in self.corpus.dropped.items() if count)
        if self.sampling.is_traffic and (unused := len(self.corpus.out_of_scope_own)):
            yield f"{unused} out-of-scope row(s) left out: only those of the traffic calibrate"

    def _keep(self, rows: Rows) -> TextSet:
        self.rows[texts := TextSet.of(rows)] = rows
        return texts


def rows_by_purpose(
    corpus: Corpus,
    spec: DatasetSpec,
    suite: Suite,
    seed: int,
    taken: frozenset[Example] = frozenset(),
    leaves_some_out: bool = False,
) -> dict[str, Rows]:
    """The sets that train, fit, certify and test, by their stored names. An empty one is left out."""
    named = {TRAIN: corpus.train.at_most(spec.limit.train, seed)}
    if corpus.traffic:
        named |= _from_traffic(corpus.traffic, spec)
    else:
        named |= _from_splits(corpus, spec, suite, seed, taken, _MOST_THAT_A_SEED_DRAWS if leaves_some_out else 1)
    return {name: rows for name, rows in named.items() if len(rows)}


def parts_of_traffic(traffic: Rows) -> dict[str, Booleans]:
    """Which of a sample's rows each set has. The same rows are fitted on and scored, each by another fold's fit."""
    inside, outside, blank = traffic.labels >= 0, traffic.labels == OUT_OF_SCOPE, traffic.labels == UNLABELLED
    return {CALIBRATION: inside, OWN_SOURCE: outside, TEST: inside, OUT_OF_SCOPE_SET: outside, UNLABELLED_SET: blank}


def _from_traffic(traffic: Rows, spec: DatasetSpec) -> dict[str, Rows]:
    named = {name: traffic.where(rows) for name, rows in parts_of_traffic(traffic).items()}
    if (texts := len(set(named[TEST].examples))) < _LEAST_TRAFFIC_TEXTS:
        raise InputError(
            f"the traffic of {spec.name} has {texts} distinct in-scope text(s), and needs {_LEAST_TRAFFIC_TEXTS}; "
            "label a few hundred messages"
        )
    return named | {UNLABELLED_SET: named[UNLABELLED_SET].out_of_scope()}


def _from_splits(
    corpus: Corpus, spec: DatasetSpec, suite: Suite, seed: int, taken: frozenset[Example], most_that_fit: float
) -> dict[str, Rows]:
    """Thresholds are certified on rows that no calibrator saw, so with `max_error` most are kept back."""
    for split in ("validation", "test"):
        if not len(getattr(corpus, split)):
            raise InputError(f"{spec.name} has no usable {split} rows; give it more, and distinct, texts")
    validation, certifies = corpus.validation.at_most(spec.limit.validation, seed), suite.max_error is not None
    own = _as_source(corpus.out_of_scope_own.at_most(spec.limit.validation, seed), seed, taken).distinct()
    fitting = min(suite.calibration_size, math.ceil(len(validation) * (FIT_SHARE if certifies else most_that_fit)))
    calibration, spare = validation.divide(fitting, seed)
    own_fitting = min(math.ceil(len(own) * OOS_FIT_SHARE), max(suite.ood_sizes)) if certifies else len(own)
    # Embedded for `calibrant thresholds` too, on a user's data and on any that has out-of-scope rows.
    keeps_spare = certifies or spec.own or len(own)
    return {
        CALIBRATION: calibration,
        SPARE_VALIDATION: spare.without(set(calibration.examples)) if keeps_spare else NO_ROWS,
        OWN_SOURCE: own.slice(0, own_fitting),
        SPARE_OUT_OF_SCOPE: own.slice(own_fitting, len(own)),
        TEST: corpus.test.at_most(spec.limit.test, seed),
        OUT_OF_SCOPE_SET: corpus.out_of_scope_test.at_most(spec.limit.test, seed),
    }


def _as_source(rows: Rows, seed: int, taken: frozenset[Example]) -> Rows:
    return rows.take(rows.stratified_order(seed, "source")).without(set(taken)).out_of_scope()

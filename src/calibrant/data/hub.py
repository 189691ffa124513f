"""Reads a split through `datasets`, from the Hub or from a mirror of it."""

import json
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.data.corpus import Rows
from calibrant.errors import InputError, UnavailableError, one_line


@dataclass(frozen=True)
class HubDataset:
    """Where a dataset is on the Hub or its mirror, and which of its columns hold the texts and the label."""

    repository: str
    # Empty for the dataset's own default.
    config: str
    texts: tuple[str, ...]
    label: str


@dataclass
class Reader:
    """What a dataset's declaration is given: access to splits, the seed, and a tally of dropped rows."""

    mirror: Path | None
    seed: int = 0
    # The model was fine-tuned by others, so it has seen every row of the public training split.
    train_is_seen: bool = False
    dropped: Counter[str] = field(default_factory=Counter)
    # What was assumed, ignored or doubted while reading, a line each.
    notes: list[str] = field(default_factory=list)

    def has(self, source: HubDataset, split: str) -> bool:
        """Whether the mirror holds a split that the Hub lacks."""
        return self.mirror is not None and _mirror_file(self.mirror, source, split).is_file()

    def fetch(self, source: HubDataset, split: str) -> Any:
        """A `datasets.Dataset`. Nothing after this call knows where it came from."""
        return _from_mirror(_mirror_file(self.mirror, source, split)) if self.mirror else _from_hub(source, split)

    def open(self, source: HubDataset, split: str) -> Any:
        return _with_columns(self.fetch(source, split), source, split)

    def _table(self, source: HubDataset, split: str) -> Any:
        """As Arrow. From a mirror it needs no `datasets`, whose import is much of an unchanged rerun."""
        if self.mirror is None:
            return self.open(source, split).with_format("arrow")[:]
        return _with_columns(_read_parquet(_mirror_file(self.mirror, source, split)), source, split)

    def label_names(self, source: HubDataset, split: str) -> tuple[str, ...]:
        """The names of the labels, in the order of their numbers."""
        if self.mirror is None:
            names = getattr(self.open(source, split).features[source.label], "names", None)
        else:
            described = json.loads((self._table(source, split).schema.metadata or {}).get(b"huggingface", "{}"))
            names = described.get("info", {}).get("features", {}).get(source.label, {}).get("names")
        if not names:
            raise InputError(f"{source.repository} ({split}) has lost its class names; save it with Dataset.to_parquet")
        return tuple(names)

    def rows(self, source: HubDataset, split: str) -> Rows:
        """A split's rows. Those without a label are dropped and counted."""
        table = self._table(source, split)
        columns = [table[name].fill_null("").to_pylist() for name in source.texts]
        labels = np.asarray(table[source.label].fill_null(-1).to_numpy(), dtype=np.int64)
        self.dropped["no label"] += int((labels < 0).sum())
        return Rows(list(zip(*columns, strict=True)), labels).where(labels >= 0)


def _with_columns(table: Any, source: HubDataset, split: str) -> Any:
    if missing := [name for name in (*source.texts, source.label) if name not in table.column_names]:
        raise InputError(
            f"{source.repository} ({split}) has no column {missing[0]!r}, only {table.column_names}; "
            "name the right columns, or copy the split again"
        )
    return table


def _mirror_file(mirror: Path, source: HubDataset, split: str) -> Path:
    configs = [folder.name for folder in (mirror / source.repository).glob("*") if folder.is_dir()]
    config = source.config or (configs[0] if len(configs) == 1 else "default")
    return mirror / source.repository / config / f"{split}.parquet"


def _from_mirror(path: Path) -> Any:
    import datasets

    # Not load_dataset: its cache can serve the old rows of a changed file.
    return datasets.Dataset(_read_parquet(path), fingerprint="mirror")


def _read_parquet(path: Path) -> Any:
    import pyarrow.parquet

    if not path.is_file():
        raise UnavailableError(f"the mirror has no {path}; add it, or leave out --data-dir to use the Hub")
    try:
        return pyarrow.parquet.ParquetFile(path).read()
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"{path} is not readable Parquet ({one_line(error)}); copy it again") from error


def _from_hub(source: HubDataset, split: str) -> Any:
    import datasets

    try:
        return datasets.load_dataset(source.repository, source.config or None, split=split)
    except Exception as error:  # datasets and its HTTP clients share no base class
        hub = os.environ.get("HF_ENDPOINT", "the Hugging Face Hub")
        raise UnavailableError(
            f"cannot get {source.repository} ({split}) from {hub} ({one_line(error, 120)}); "
            "check its name and the connection, or pass --data-dir with an offline mirror"
        ) from error

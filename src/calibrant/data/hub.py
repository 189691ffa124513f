"""Reads a split through `datasets`, from the Hub or from a mirror of it."""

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
        dataset = self.fetch(source, split)
        missing = [name for name in (*source.texts, source.label) if name not in dataset.column_names]
        if missing:
            raise InputError(
                f"{source.repository} ({split}) has no column {missing[0]!r}, only {dataset.column_names}; "
                "name the right columns, or copy the split again"
            )
        return dataset

    def label_names(self, source: HubDataset, split: str) -> tuple[str, ...]:
        """The names of the labels, in the order of their numbers."""
        names = getattr(self.open(source, split).features[source.label], "names", None)
        if not names:
            raise InputError(f"{source.repository} ({split}) has lost its class names; save it with Dataset.to_parquet")
        return tuple(names)

    def rows(self, source: HubDataset, split: str) -> Rows:
        """A split's rows. Those without a label are dropped and counted."""
        table = self.open(source, split).with_format("arrow")[:]
        columns = [table[name].fill_null("").to_pylist() for name in source.texts]
        labels = np.asarray(table[source.label].fill_null(-1).to_numpy(), dtype=np.int64)
        self.dropped["no label"] += int((labels < 0).sum())
        return Rows(list(zip(*columns, strict=True)), labels).where(labels >= 0)


def _mirror_file(mirror: Path, source: HubDataset, split: str) -> Path:
    configs = [folder.name for folder in (mirror / source.repository).glob("*") if folder.is_dir()]
    config = source.config or (configs[0] if len(configs) == 1 else "default")
    return mirror / source.repository / config / f"{split}.parquet"


def _from_mirror(path: Path) -> Any:
    import datasets
    import pyarrow.parquet

    if not path.is_file():
        raise UnavailableError(f"the mirror has no {path}; add it, or leave out --data-dir to use the Hub")
    try:
        # Not load_dataset: its cache can serve the old rows of a changed file.
        return datasets.Dataset(pyarrow.parquet.read_table(path), fingerprint="mirror")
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

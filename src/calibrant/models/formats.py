"""The formats that a model's folder can have, and `open_model`, which loads any of them.

Nothing here imports torch until a model is opened.
"""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Self

import numpy as np

from calibrant.arrays import Floats
from calibrant.errors import InputError
from calibrant.models.checkpoints import encoder_folders, folders
from calibrant.models.recipe import Embedding, Precision

# One text, or a pair of texts.
Example = tuple[str, ...]
# For each column's name, an array with a row for each example.
Columns = dict[str, Floats]
# A classifier's columns come with these two, which are not stored. They are 1 for a text that its tokenizer cannot
# read, and for one that was cut at `max_length`.
FLAGS = ("unreadable", "cut")
# The sentence encoder for a user who names none.
DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_ROWS_PER_CHUNK = 8192


@dataclass(frozen=True)
class ModelRecord:
    """All that it takes to run a model's folder as it ran when it was calibrated. An export's `model` entry."""

    fingerprint: str
    max_length: int
    precision: Precision = "float32"
    # The name of its `ModelFormat`.
    kind: str = "ready"
    # Goes before each text, for the model's eyes only.
    prefix: str = ""
    embedding: Embedding = "first"

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        """From an export's `model` entry, or from the `settings` of the view `checkpoints` plus a `fingerprint`."""
        return cls(**{field.name: entry[field.name] for field in fields(cls) if field.name in entry})

    def to_json(self) -> dict[str, str | int]:
        """The entry for an export. The fields after `precision` appear only where they differ from their defaults."""
        usual = {"kind": ModelRecord.kind, "prefix": ModelRecord.prefix, "embedding": ModelRecord.embedding}
        return {name: value for name, value in asdict(self).items() if usual.get(name) != value}


class Model(ABC):
    """A loaded model of any format. Use it from one thread at a time."""

    @abstractmethod
    def chunks(self, examples: Sequence[Example], on_rows: Callable[[int], None]) -> Iterator[Columns]:
        """Its format's columns for consecutive chunks of `examples`. `on_rows` hears how many more rows are done."""

    def outputs(self, examples: Sequence[Example], on_rows: Callable[[int], None] = lambda rows: None) -> Columns:
        """Its format's columns for one or more `examples`. No row depends on the others."""
        chunks = list(self.chunks(examples, on_rows))
        return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}

    def on_device(self, device: str | None) -> Self:
        """Readies it for inference on `device`, or on the best one if that is None."""
        return self


def in_chunks(
    examples: Sequence[Example],
    run: Callable[[Any], Columns],
    on_rows: Callable[[int], None],
    prepare: Callable[[list[Example]], Any] = list,
    ahead: bool = False,
) -> Iterator[Columns]:
    """Yields the columns of consecutive chunks of rows, so that memory does not grow with the rows.

    `run` is given what `prepare` makes of a chunk's distinct examples, and reports those to `on_rows` itself.
    With `ahead`, another thread prepares the next chunk meanwhile.
    """

    def prepared(start: int) -> tuple[list[int], int, Any]:
        chunk = examples[start : start + _ROWS_PER_CHUNK]
        distinct = {example: i for i, example in enumerate(dict.fromkeys(chunk))}
        return [distinct[example] for example in chunk], len(chunk) - len(distinct), prepare(list(distinct))

    starts = range(0, len(examples), _ROWS_PER_CHUNK)
    for rows, repeats, inputs in _one_ahead(prepared, starts) if ahead and len(starts) > 1 else map(prepared, starts):
        columns = run(inputs)
        on_rows(repeats)
        yield {name: values[rows] for name, values in columns.items()}


def _one_ahead(work: Callable[[int], Any], starts: range) -> Iterator[Any]:
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(work, starts[0])
        for start in starts[1:]:
            current, waiting = waiting, thread.submit(work, start)
            yield current.result()
        yield waiting.result()


@dataclass(frozen=True)
class ModelFormat:
    """One layout of a model's folder: how to fetch it, which files count, and what loads it."""

    # Records store it as `kind`.
    name: str
    columns: tuple[str, ...]
    # From a Hub id or an absolute path to a folder on this machine.
    fetch: Callable[[str], Path]
    # Those of a folder's files that decide the outputs. Some may be in subfolders.
    files: Callable[[Path], list[Path]]
    # "module:name" of what makes a `Model` from a folder and a `ModelRecord`.
    loader: str

    def load(self, folder: Path, record: ModelRecord) -> Any:
        return resolve_name(self.loader)(folder, record)

    def fingerprint(self, folder: Path) -> str:
        """A name for the content of the model in `folder`."""
        return folders.digest(folder, self.files(folder))

    def copy(self, folder: Path, target: Path) -> None:
        """Copies the model in `folder` to the folder `target`, where it has the same fingerprint."""
        for path in self.files(folder):
            copied = target / folders.name_within(folder, path)
            copied.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copied)


_ALL_COLUMNS = ("logits", "embeddings", "mean_embeddings", "tokens_per_word")

# A transformers classifier, whether it came trained or was fine-tuned in a run.
READY = ModelFormat(
    name="ready",
    columns=_ALL_COLUMNS,
    fetch=folders.fetch,
    files=folders.model_files,
    loader="calibrant.models.network:TransformerNetwork.load",
)
# No classifier: a frozen sentence encoder, which gives a second opinion on one.
ENCODER = ModelFormat(
    name="encoder",
    columns=("embeddings",),
    fetch=encoder_folders.fetch_encoder,
    files=encoder_folders.encoder_files,
    loader="calibrant.models.encoders:SentenceEncoder",
)
# A frozen sentence encoder under a linear head.
HEAD = ModelFormat(
    name="head",
    columns=_ALL_COLUMNS,
    fetch=encoder_folders.fetch_encoder,
    files=encoder_folders.files_with_head,
    loader="calibrant.models.encoders:SentenceEncoder.with_head",
)
SETFIT = replace(HEAD, name="setfit")
# What an export makes of any of those for ONNX Runtime. Of an encoder, it gives only the embeddings.
ONNX = ModelFormat(
    name="onnx",
    columns=_ALL_COLUMNS,
    fetch=Path,
    files=folders.onnx_files,
    loader="calibrant.models.onnx.runtime:OnnxModel.load",
)
_FORMATS = {each.name: each for each in (READY, HEAD, SETFIT, ENCODER, ONNX)}


def format_named(name: str) -> ModelFormat:
    """The format that a record names. Raises InputError for one that only a later calibrant knows."""
    if name not in _FORMATS:
        raise InputError(f"this calibrant has no kind of model called {name!r}; upgrade calibrant")
    return _FORMATS[name]


def open_model(folder: Path, record: ModelRecord, device: str | None = None) -> Model:
    """Loads the model in `folder`, of any format, in the record's precision. The caller checks its fingerprint."""
    model: Model = format_named(record.kind).load(folder, record)
    return model.on_device(device)

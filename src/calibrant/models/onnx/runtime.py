"""A model that was converted to ONNX. It runs with onnxruntime and tokenizers alone, on a CPU.

Each text runs by itself and unpadded, so that int8's scales, and with them its answer, owe nothing to its batch.
"""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self
from weakref import WeakSet

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

from calibrant.arrays import Floats
from calibrant.errors import RunError, one_line
from calibrant.hashing import key_of
from calibrant.models.checkpoints.folders import GRAPH, PROBES, TOKENIZER, TOKENIZER_SETTINGS, WEIGHTS, read_json
from calibrant.models.formats import Columns, Example, Model, ModelRecord, in_chunks
from calibrant.models.tokens import Tokens, describe_tokens, tokenise

# One text is too little work for more.
_MOST_THREADS = 4
_FATAL_ONLY = 4
# A graph is run on these whenever it loads, so they are short.
SHORT_PROBES: list[Example] = [("Where is my order 4711?",), ("hi",), ("It left on Monday, and isn't here.",)]
ODD_PROBES: list[Example] = [("",), ("Ça coûte 3,50 €… 你好 👍\n\tOK",)]
# What transformers keeps outside tokenizer.json.
_SETTINGS = ("all_special_ids", "unk_token_id", "eos_token_id", "truncation_side", "split_special_tokens")


class OnnxModel(Model):
    """The format `onnx`. It gives the columns of the model that it was converted from."""

    _graph: "Graph"

    def __init__(self, folder: Path, max_length: int, prefix: str) -> None:
        self._max_length, self._prefix = max_length, prefix
        self._tokenizer = PlainTokenizer(folder, max_length)

    @classmethod
    def load(cls, folder: Path, record: ModelRecord) -> Self:
        """Raises RunError unless this machine and these libraries give what was certified."""
        model, probes = cls(folder, record.max_length, record.prefix), read_json(folder / PROBES)
        remedy = "export it again on this machine"
        if model._probe_tokens() != probes["tokens"]:
            raise RunError(f"this release of tokenizers cuts texts otherwise than {folder} expects; {remedy}")
        model._graph = Graph(folder)
        try:
            found = model._graph.columns(model.tokenise(SHORT_PROBES))["embeddings"]
        except Exception as error:  # ONNX Runtime's errors share no base class
            version, cause = onnxruntime.__version__, one_line(error, 100)
            raise RunError(f"onnxruntime {version} cannot run {folder} ({cause}); upgrade it, or {remedy}") from error
        if not (gap := relative_gap(found, np.array(probes["embeddings"]))) <= probes["tolerance"]:
            raise RunError(f"here, {folder} gives outputs that are {gap:.1%} off those it was certified on; {remedy}")
        return model

    def tokenise(self, examples: Sequence[Example]) -> list[Tokens]:
        return tokenise(self._tokenizer, examples, self._max_length, self._prefix)

    def chunks(self, examples: Sequence[Example], on_rows: Callable[[int], None]) -> Iterator[Columns]:
        return in_chunks(examples, partial(self._run, on_rows), on_rows)

    def outputs(self, examples: Sequence[Example], on_rows: Callable[[int], None] = lambda rows: None) -> Columns:
        # One message has no repeats to find, and no chunks to join.
        return self._run(on_rows, examples) if len(examples) == 1 else super().outputs(examples, on_rows)

    def _run(self, on_rows: Callable[[int], None], examples: Sequence[Example]) -> Columns:
        columns = self._graph.columns(texts := self.tokenise(examples))
        if "logits" in columns:
            columns |= describe_tokens(self._tokenizer, self._max_length, bool(self._prefix), examples, texts)
        on_rows(len(examples))
        return columns

    def save_probes(self, folder: Path, embeddings: Floats, tolerance: float) -> None:
        """Keeps the `embeddings` of `SHORT_PROBES`, and the relative gap that another machine may show."""
        probes = {"tokens": self._probe_tokens(), "embeddings": embeddings.tolist(), "tolerance": tolerance}
        (folder / PROBES).write_text(json.dumps(probes), "utf-8")

    def _probe_tokens(self) -> str:
        texts = self.tokenise([*SHORT_PROBES, *ODD_PROBES, ("so long " * self._max_length,)])
        return key_of([text.ids.tolist() for text in texts])


class Graph:
    """The ONNX graph in a folder, which takes one text.

    It keeps the files' bytes. Given a path, ONNX Runtime would map the weights, which would then change with their
    file, and it would refuse files that are links into different folders.
    """

    def __init__(self, folder: Path) -> None:
        self._graph, self._weights = (folder / GRAPH).read_bytes(), (folder / WEIGHTS).read_bytes()
        self._session: Any = None
        _GRAPHS.add(self)

    def run(self, text: Tokens) -> dict[str, Any]:
        """Each output by its name."""
        session = self._session or self._start()
        given = {"input_ids": text.ids, "token_type_ids": text.type_ids}
        found = session.run(self._outputs, {name: given[name].astype(np.int64)[None] for name in self._inputs})
        return dict(zip(self._outputs, found, strict=True))

    def columns(self, texts: Sequence[Tokens]) -> Columns:
        if len(rows := list(map(self.run, texts))) == 1:
            return rows[0]
        return {name: np.concatenate([row[name] for row in rows]) for name in self._outputs}

    def _start(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = _threads(), _FATAL_ONLY
        # Idle threads would otherwise spin on cores that the search needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_external_initializers_from_files_in_memory([WEIGHTS], [self._weights], [len(self._weights)])
        self._session = session = onnxruntime.InferenceSession(
            self._graph, options, ["CPUExecutionProvider"], disabled_optimizers=["SkipLayerNormFusion"]
        )
        self._inputs = [each.name for each in session.get_inputs()]
        self._outputs = [each.name for each in session.get_outputs()]
        return session


def relative_gap(found: Floats, expected: Floats) -> float:
    return float(np.linalg.norm(found - expected) / max(float(np.linalg.norm(expected)), 1e-12))


def _threads() -> int:
    """OMP_NUM_THREADS, which torch and numpy obey too, or else the cores that this process may use."""
    stated = os.environ.get("OMP_NUM_THREADS", "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(stated) if stated.isdecimal() and int(stated) else min(cores, _MOST_THREADS)


def _end_sessions() -> None:
    """A forked child lacks a session's threads, and would wait for them for ever. Both sides start a new one."""
    for graph in list(_GRAPHS):
        graph._session = None


_GRAPHS = WeakSet[Graph]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_end_sessions)


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Saves it to run without transformers, as it is in memory, which may differ from its own tokenizer.json."""
    (folder / TOKENIZER).write_text(tokenizer.backend_tokenizer.to_str(), "utf-8")
    settings = {name: getattr(tokenizer, name) for name in _SETTINGS}
    (folder / TOKENIZER_SETTINGS).write_text(json.dumps(settings), "utf-8")


class _Batch(dict[str, list[list[int]]]):
    def __init__(self, encodings: list[Any]) -> None:
        super().__init__(input_ids=[each.ids for each in encodings], token_type_ids=[e.type_ids for e in encodings])
        self.encodings = encodings


class PlainTokenizer:
    """As much of a transformers tokenizer as `calibrant.models.tokens` uses. It always cuts at `max_length`."""

    def __init__(self, folder: Path, max_length: int) -> None:
        settings = json.loads((folder / TOKENIZER_SETTINGS).read_text("utf-8"))
        self.all_special_ids: list[int] = settings["all_special_ids"]
        self.unk_token_id, self.eos_token_id = settings["unk_token_id"], settings["eos_token_id"]
        self._backend = Tokenizer.from_file(str(folder / TOKENIZER))
        # The file has a padding and a length of its own, which transformers overrules too.
        self._backend.no_padding()
        self._backend.enable_truncation(max_length, direction=settings["truncation_side"])
        self._backend.encode_special_tokens = settings["split_special_tokens"]

    def __call__(self, *sides: Sequence[str], **_: object) -> _Batch:
        return _Batch([self._backend.encode(*example) for example in zip(*sides, strict=True)])

    def decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

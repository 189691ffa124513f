"""A model that was converted to ONNX. It runs with onnxruntime and tokenizers alone, on a CPU.

Each text runs by itself and unpadded, so that int8's scales, and with them its answer, owe nothing to its batch.
"""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self
from weakref import WeakSet

import numpy as np
import onnxruntime

from calibrant.arrays import Floats
from calibrant.errors import RunError, one_line
from calibrant.hashing import key_of
from calibrant.models.kinds import Columns, Example, Model, ModelRecord
from calibrant.models.onnx_files import GRAPH, PROBES
from calibrant.models.onnx_tokens import PlainTokenizer
from calibrant.models.tokens import Encoded, describe_tokens, encode

_ROWS_PER_CHUNK = 8192
# One text is too little work for more.
_MOST_THREADS = 4
_FATAL_ONLY = 4
# A graph is run on these whenever it loads, so they are short.
SHORT_PROBES: list[Example] = [("Where is my order 4711?",), ("hi",), ("It left on Monday, and isn't here.",)]
ODD_PROBES: list[Example] = [("",), ("Ça coûte 3,50 €… 你好 👍\n\tOK",)]


class OnnxModel(Model):
    """The kind `onnx`. It gives the columns of the model that it was converted from."""

    def __init__(self, folder: Path, max_length: int, prefix: str) -> None:
        self._folder, self._max_length, self._prefix = folder, max_length, prefix
        self._tokenizer = PlainTokenizer(folder, max_length)
        self._graph: Graph | None = None
        _LOADED.add(self)

    @classmethod
    def load(cls, folder: Path, record: ModelRecord, device: str) -> Self:
        model = cls(folder, record.max_length, record.prefix)
        model._checked_graph()
        return model

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        return encode(self._tokenizer, examples, self._max_length, self._prefix)

    def chunks(self, examples: Sequence[Example], on_rows: Callable[[int], None]) -> Iterator[Columns]:
        graph = self._checked_graph()
        for start in range(0, len(examples), _ROWS_PER_CHUNK):
            chunk = examples[start : start + _ROWS_PER_CHUNK]
            distinct = {example: i for i, example in enumerate(dict.fromkeys(chunk))}
            columns = graph.columns(texts := self.encode(list(distinct)))
            if "logits" in columns:
                columns |= describe_tokens(self._tokenizer, self._max_length, self._prefix, list(distinct), texts)
            on_rows(len(chunk))
            rows = [distinct[example] for example in chunk]
            yield {name: values[rows] for name, values in columns.items()}

    def save_probes(self, embeddings: Floats, tolerance: float) -> None:
        """Keeps the `embeddings` of `SHORT_PROBES`, and the relative gap that another machine may show."""
        probes = {"tokens": self._probe_tokens(), "embeddings": embeddings.tolist(), "tolerance": tolerance}
        (self._folder / PROBES).write_text(json.dumps(probes), "utf-8")

    def _checked_graph(self) -> "Graph":
        """Raises RunError unless this machine and these libraries give what was certified."""
        if self._graph is None:
            probes, remedy = json.loads((self._folder / PROBES).read_text("utf-8")), "export it again on this machine"
            if self._probe_tokens() != probes["tokens"]:
                raise RunError(f"this release of tokenizers cuts texts otherwise than {self._folder} expects; {remedy}")
            try:
                graph = Graph(self._folder / GRAPH)
            except Exception as error:  # ONNX Runtime's errors share no base class
                raise RunError(
                    f"onnxruntime {onnxruntime.__version__} cannot load {self._folder} ({one_line(error, 100)}); "
                    "upgrade it"
                ) from error
            gap = relative_gap(graph.columns(self.encode(SHORT_PROBES))["embeddings"], np.array(probes["embeddings"]))
            if not gap <= probes["tolerance"]:
                raise RunError(
                    f"here, {self._folder} gives outputs that are {gap:.1%} off those it was certified on; {remedy}"
                )
            self._graph = graph
        return self._graph

    def _probe_tokens(self) -> str:
        texts = self.encode([*SHORT_PROBES, *ODD_PROBES, ("so long " * self._max_length,)])
        return key_of([text.ids.tolist() for text in texts])


class Graph:
    """An ONNX file that takes one text."""

    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = _threads(), _FATAL_ONLY
        # Idle threads would otherwise spin on cores that the search needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(
            path, options, ["CPUExecutionProvider"], disabled_optimizers=["SkipLayerNormFusion"]
        )
        self._inputs = [each.name for each in self._session.get_inputs()]
        self._outputs = [each.name for each in self._session.get_outputs()]

    def run(self, text: Encoded) -> dict[str, Any]:
        """Each output by its name."""
        given = {"input_ids": text.ids, "token_type_ids": text.type_ids}
        found = self._session.run(self._outputs, {name: given[name].astype(np.int64)[None] for name in self._inputs})
        return dict(zip(self._outputs, found, strict=True))

    def columns(self, texts: Sequence[Encoded]) -> Columns:
        rows = list(map(self.run, texts))
        return {name: np.concatenate([row[name] for row in rows]) for name in self._outputs}


def relative_gap(found: Floats, expected: Floats) -> float:
    return float(np.linalg.norm(found - expected) / max(float(np.linalg.norm(expected)), 1e-12))


def _threads() -> int:
    """OMP_NUM_THREADS, which torch and numpy obey too, or else the cores that this process may use."""
    stated = os.environ.get("OMP_NUM_THREADS", "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(stated) if stated.isdecimal() and int(stated) else min(cores, _MOST_THREADS)


def _close_graphs() -> None:
    """A forked child lacks a graph's threads, and would wait for them for ever. Both sides open it again."""
    for model in list(_LOADED):
        model._graph = None


_LOADED = WeakSet[OnnxModel]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close_graphs)

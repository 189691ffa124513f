"""Traces a torch model of any format into an ONNX graph, and checks the graph against the model."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from io import StringIO
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from calibrant.errors import InputError, one_line
from calibrant.models.checkpoints.folders import GRAPH, WEIGHTS
from calibrant.models.devices import TorchModel
from calibrant.models.formats import ONNX, Columns, Example, ModelRecord, format_named
from calibrant.models.onnx.int8 import quantise
from calibrant.models.onnx.runtime import ODD_PROBES, SHORT_PROBES, Graph, OnnxModel, relative_gap, save_tokenizer
from calibrant.models.padding import uses_types
from calibrant.models.tokens import Tokens

# Relative gaps. Float32's rounding gives about 1e-6.
_SAME = 1e-3
# Another CPU rounds a few activations the other way, which spreads until int8's errors are drawn afresh.
_TIMES_OWN_ERROR = 2.0
_TYPICAL_CHECKS = 8
# The first with GELU as one operator.
_OPSET = 20


def convert(folder: Path, record: ModelRecord, target: Path, typical: Sequence[Example], int8: bool) -> ModelRecord:
    """Writes the new folder `target`. `typical` examples check the graph, and set int8's scales.

    Raises InputError for a model that has no faithful ONNX form.
    """
    source: TorchModel = format_named(record.kind).load(folder, replace(record, precision="float32"))
    target.mkdir()
    try:
        if not source.tokenizer.is_fast:
            raise ValueError(f"its {type(source.tokenizer).__name__} runs only within transformers")
        if source.has_template:
            raise ValueError("its chat template runs only within transformers")
        save_tokenizer(source.tokenizer, target)
        converted = OnnxModel(target, record.max_length, source.prefix)
        checks = [*SHORT_PROBES, *ODD_PROBES, *typical[:_TYPICAL_CHECKS], *_long_examples(record.max_length)]
        expected = [source.outputs([example]) for example in checks]
        model = _traced(source, converted.tokenise(checks[-1:])[0])
        graph = _saved(model, target)
        for example, wanted in zip(checks, expected, strict=True):
            _require_same(graph.run(converted.tokenise([example])[0]), wanted)
        probes = converted.tokenise(SHORT_PROBES)
        exact = graph.columns(probes)["embeddings"]
        if int8:
            del graph
            quantise(model, lambda watched: map(_saved(watched, target).run, converted.tokenise(typical)))
            graph = _saved(model, target)
    except OSError:
        raise
    except Exception as error:  # torch's exporter, ONNX Runtime and tokenizers raise errors of any kind
        family, cause = source.model.config.model_type, one_line(error.__cause__ or error, 120)
        raise InputError(f"this {family} model cannot be exported to ONNX ({cause}); use --runtime torch") from error
    shipped = graph.columns(probes)["embeddings"]
    converted.save_probes(target, shipped, max(_SAME, _TIMES_OWN_ERROR * relative_gap(shipped, exact)))
    return ModelRecord(ONNX.fingerprint(target), record.max_length, kind=ONNX.name, prefix=source.prefix)


def _long_examples(max_length: int) -> list[Example]:
    """A pair and two single texts. The last is cut at `max_length`."""
    words = [word for (text,) in SHORT_PROBES for word in text.split()] * max_length
    return [(" ".join(words[:5]), " ".join(words)), (" ".join(words[: max_length // 3]),), (" ".join(words),)]


def _saved(model: ir.Model, folder: Path) -> Graph:
    # The exporter notes each node's stack trace, with this machine's paths.
    ClearMetadataAndDocStringPass()(model)
    # Weights in a file of their own may exceed 2 GB.
    (folder / WEIGHTS).unlink(missing_ok=True)
    ir.save(model, folder / GRAPH, external_data=WEIGHTS)
    return Graph(folder)


def _require_same(found: Columns, expected: Columns) -> None:
    """Each side cuts its own tokens, so this checks the tokenizer too."""
    for name in sorted(found.keys() & expected.keys()):
        if not (gap := relative_gap(found[name], expected[name])) <= _SAME:
            raise ValueError(f"its graph gives {name} that are {gap:.1%} off torch's")


class _OneText(nn.Module):
    """A model in the form that is traced. It takes unpadded ids of shape (1, tokens)."""

    def __init__(self, source: TorchModel) -> None:
        super().__init__()
        self.source = source

    def forward(self, ids: Tensor, types: Tensor | None = None) -> dict[str, Tensor]:
        return self.source.forward_inputs({"input_ids": ids} | ({} if types is None else {"token_type_ids": types}))


def _traced(source: TorchModel, text: Tokens) -> Any:
    """The graph, as an `onnx_ir.Model`. It spoils `source`. Give the longest text: short ones take short cuts."""
    source.model.set_attn_implementation("eager")
    source.model.config.use_cache = False
    for module in source.modules():
        if hasattr(module, "_exclude_prompt_from_mask"):
            # sentence-transformers' own asks whether a batch is padded on the left, which a graph cannot.
            vars(module)["_exclude_prompt_from_mask"] = lambda mask, length: mask * (mask.cumsum(1) > length)
    with_types = uses_types(source.model, source.tokenizer)
    given = {"input_ids": text.ids} | ({"token_type_ids": text.type_ids} if with_types else {})
    # Less one token, or torch 2.6 would take a length that fills every position for a constant.
    arguments = tuple(torch.tensor(values[1:], dtype=torch.long)[None] for values in given.values())
    module = _OneText(source).eval()
    with _quietly():
        program = torch.onnx.export(
            module,
            arguments,
            input_names=list(given),
            output_names=list(module(*arguments)),
            dynamic_shapes=[{1: torch.export.Dim.DYNAMIC}] * len(given),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    return program.model


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own internals, and prints whole graphs when it fails."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(level)

"""Converts a torch model of any kind to the kind `onnx`, and checks the result against it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from calibrant.errors import InputError, one_line
from calibrant.models.kinds import ONNX, Columns, Example, ModelRecord, open_model
from calibrant.models.onnx_files import GRAPH, WEIGHTS
from calibrant.models.onnx_graph import OneText
from calibrant.models.onnx_int8 import quantise
from calibrant.models.onnx_model import ODD_PROBES, SHORT_PROBES, Graph, OnnxModel, relative_gap
from calibrant.models.onnx_tokens import save_tokenizer

# Relative gaps. Float32's rounding gives about 1e-6.
_SAME = 1e-3
# Another CPU rounds a few activations the other way, which spreads until int8's errors are drawn afresh.
_TIMES_OWN_ERROR = 2.0
_TYPICAL_CHECKS = 8


def convert(folder: Path, record: ModelRecord, target: Path, typical: Sequence[Example], int8: bool) -> ModelRecord:
    """Writes the new folder `target`. `typical` examples check the graph, and set int8's scales.

    Raises InputError for a model that has no faithful ONNX form.
    """
    source = OneText.of(folder, record)
    original = open_model(folder, replace(record, precision="float32"), "cpu")
    target.mkdir()
    try:
        if not source.tokenizer.is_fast:
            raise ValueError(f"its {type(source.tokenizer).__name__} runs only within transformers")
        if source.has_template:
            raise ValueError("its chat template runs only within transformers")
        save_tokenizer(source.tokenizer, target)
        converted = OnnxModel(target, record.max_length, source.prefix)
        checks = [*SHORT_PROBES, *ODD_PROBES, *typical[:_TYPICAL_CHECKS], *_long_examples(record.max_length)]
        model = source.trace(converted.encode(checks[-1:])[0])
        graph = _saved(model, target)
        for example in checks:
            _require_same(graph.run(converted.encode([example])[0]), original.outputs([example]))
        probes = converted.encode(SHORT_PROBES)
        exact = graph.columns(probes)["embeddings"]
        if int8:
            del graph
            quantise(model, lambda watched: map(_saved(watched, target).run, converted.encode(typical)))
            graph = _saved(model, target)
    except OSError:
        raise
    except Exception as error:  # torch's exporter, ONNX Runtime and tokenizers raise errors of any kind
        family, cause = source.transformer.config.model_type, one_line(error.__cause__ or error, 120)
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

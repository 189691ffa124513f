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
from calibrant.models.encoders import LinearHead, SentenceEncoder, load_head
from calibrant.models.formats import ENCODER, ONNX, READY, Columns, Example, ModelRecord, format_named, open_model
from calibrant.models.network import TransformerNetwork
from calibrant.models.onnx.int8 import quantise
from calibrant.models.onnx.runtime import ODD_PROBES, SHORT_PROBES, Graph, OnnxModel, relative_gap, save_tokenizer
from calibrant.models.padding import uses_types
from calibrant.models.tokens import Encoded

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


class OneText(nn.Module):
    """A model in the form that is traced. It takes unpadded ids of shape (1, tokens), and gives a row of `outputs`."""

    outputs: tuple[str, ...] = ("logits", "embeddings", "mean_embeddings")
    has_template = False

    def __init__(self, transformer: Any, tokenizer: Any, prefix: str) -> None:
        super().__init__()
        self.transformer, self.tokenizer, self.prefix = transformer, tokenizer, prefix
        self.with_types = uses_types(transformer, tokenizer)
        transformer.set_attn_implementation("eager")
        transformer.config.use_cache = False

    @staticmethod
    def of(folder: Path, record: ModelRecord) -> "OneText":
        if format_named(record.kind).loader == READY.loader:
            return _Network(TransformerNetwork.fine_tuned(folder, record.max_length, record.embedding), record.prefix)
        encoder = SentenceEncoder(folder, record)
        return _Encoder(encoder) if record.kind == ENCODER.name else _EncoderWithHead(encoder, load_head(folder))

    def trace(self, text: Encoded) -> Any:
        """The graph, as an `onnx_ir.Model`. Give the longest text: models take short cuts on short ones."""
        # Less one token, or torch 2.6 would take a length that fills every position for a constant.
        given = {"input_ids": text.ids[1:]} | ({"token_type_ids": text.type_ids[1:]} if self.with_types else {})
        with _quietly():
            program = torch.onnx.export(
                self.eval(),
                tuple(torch.tensor(values, dtype=torch.long)[None] for values in given.values()),
                input_names=list(given),
                output_names=list(self.outputs),
                dynamic_shapes=[{1: torch.export.Dim.DYNAMIC}] * len(given),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
        assert program is not None
        return program.model


class _Network(OneText):
    def __init__(self, network: TransformerNetwork, prefix: str) -> None:
        super().__init__(network.model, network.tokenizer, prefix)
        self.sngp, self.position = network.sngp, network.position

    def forward(self, ids: Tensor, types: Tensor | None = None) -> tuple[Tensor, ...]:
        seen: list[Any] = []
        with self.transformer.base_model.register_forward_hook(lambda _, inputs, output: seen.append(output)):
            logits = self.transformer(**_inputs(ids, types), return_dict=True).logits
        states = seen[-1].last_hidden_state
        mean = states.mean(1)
        if self.position == "last":
            state = states[0].index_select(0, self._last(ids[0]))
        else:
            state = states[:, 0] if self.position == "first" else mean
        logits = logits if self.sngp is None else self.sngp(state)
        return nn.functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits, state, mean

    def _last(self, ids: Tensor) -> Tensor:
        """An encoder-decoder's head reads the last end token, and a decoder's the last that is not padding."""
        config = self.transformer.config.get_text_config()
        if self.transformer.config.is_encoder_decoder:
            candidates = ids == config.eos_token_id
        else:
            padding = getattr(config, "pad_token_id", None)
            candidates = ids != (-1 if padding is None else padding)
        return torch.mul(torch.arange(ids.shape[0]), candidates).argmax(0, keepdim=True)


class _Encoder(OneText):
    outputs: tuple[str, ...] = ("embeddings", "mean_embeddings")

    def __init__(self, encoder: SentenceEncoder) -> None:
        super().__init__(encoder.body, encoder.tokenizer, encoder.prefix)
        self.encoder, self.has_template = encoder, encoder.has_template
        for module in encoder.model:
            # Pooling's own form asks whether a batch is padded on the left, which a graph cannot.
            module._exclude_prompt_from_mask = lambda mask, length: mask * (mask.cumsum(1) > length)

    def forward(self, ids: Tensor, types: Tensor | None = None) -> tuple[Tensor, ...]:
        return self.encoder.pool(self.encoder.transform(_inputs(ids, types)), torch.ones_like(ids))


class _EncoderWithHead(_Encoder):
    outputs = OneText.outputs

    def __init__(self, encoder: SentenceEncoder, head: LinearHead) -> None:
        super().__init__(encoder)
        self.weight, self.bias = (nn.Parameter(torch.tensor(part)) for part in (head.weight, head.bias))
        self.normalises = head.normalises

    def forward(self, ids: Tensor, types: Tensor | None = None) -> tuple[Tensor, ...]:
        embeddings, mean = super().forward(ids, types)
        embeddings = nn.functional.normalize(embeddings) if self.normalises else embeddings
        return nn.functional.linear(embeddings, self.weight, self.bias), embeddings, mean


def _inputs(ids: Tensor, types: Tensor | None) -> dict[str, Tensor]:
    return {"input_ids": ids} | ({} if types is None else {"token_type_ids": types})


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

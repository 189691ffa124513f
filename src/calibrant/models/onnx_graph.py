"""Traces a torch model of any kind into an ONNX graph that takes one text, without padding or a mask."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from calibrant.models.classifier import Classifier
from calibrant.models.frozen import load_head
from calibrant.models.kinds import ENCODER, READY, ModelRecord, kind_named
from calibrant.models.linear import LinearHead
from calibrant.models.padding import uses_types
from calibrant.models.sentences import SentenceEncoder
from calibrant.models.tokens import Encoded

# The first with GELU as one operator.
_OPSET = 20


class OneText(nn.Module):
    """Takes token ids of shape (1, tokens), and gives a row of each of `outputs`."""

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
        kind = kind_named(record.kind)
        if kind.loader == READY.loader:
            return _Classifier(Classifier.fine_tuned(folder, record.max_length, record.embedding), record.prefix)
        encoder = SentenceEncoder(folder, record)
        return _Encoder(encoder) if kind is ENCODER else _EncoderWithHead(encoder, load_head(folder))

    def trace(self, text: Encoded) -> Any:
        """The graph, as an `onnx_ir.Model`. Give the longest text: models take short cuts on short ones."""
        given = {"input_ids": text.ids} | ({"token_type_ids": text.type_ids} if self.with_types else {})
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


class _Classifier(OneText):
    def __init__(self, classifier: Classifier, prefix: str) -> None:
        super().__init__(classifier.model, classifier.tokenizer, prefix)
        self.sngp, self.position = classifier.sngp, classifier.position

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

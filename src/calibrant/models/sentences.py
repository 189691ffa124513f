"""A frozen sentence encoder. It gives what `SentenceTransformer.encode` gives, with only torch and transformers."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from tokenizers import normalizers
from torch import Tensor, nn
from transformers import MODEL_FOR_TEXT_ENCODING_MAPPING, AutoConfig, AutoModel, AutoModelForTextEncoding

from calibrant.arrays import Floats
from calibrant.errors import InputError
from calibrant.models.batches import in_chunks
from calibrant.models.config import read_json
from calibrant.models.cpu_layers import lay_out_weights
from calibrant.models.devices import LOADING, autocast
from calibrant.models.kinds import Columns, Example, Model, ModelRecord
from calibrant.models.loading import load_tokenizer
from calibrant.models.padding import padded_inputs, uses_types
from calibrant.models.recipe import Precision
from calibrant.models.sentence_files import own_length, read_layout
from calibrant.models.tokens import Encoded, encode
from calibrant.models.weights import weight_files

# Each takes states (texts, tokens, width) and a mask (texts, tokens, 1) that is 1 for the tokens to pool.
POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, mask: states.take_along_dim(mask.argmax(1, keepdim=True), 1)[:, 0],
    "lasttoken": lambda states, mask: states.take_along_dim(mask.cumsum(1).argmax(1, keepdim=True), 1)[:, 0],
    "max": lambda states, mask: states.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": lambda states, mask: (states * mask).sum(1) / mask.sum(1).clamp(min=1),
    "mean_sqrt_len_tokens": lambda states, mask: (states * mask).sum(1) / mask.sum(1).clamp(min=1).sqrt(),
    "weightedmean": lambda states, mask: POOLINGS["mean"](states, mask * torch.ones_like(mask).cumsum(1)),
}


class SentenceEncoder(nn.Module):
    """The encoder in `folder`, with its own pooling, dense layers, normalisation, prompt, length and casing.

    `max_length` and `prefix`, if given, take the place of its own length and its default prompt.
    """

    def __init__(self, folder: Path, max_length: int | None = None, prefix: str = "") -> None:
        super().__init__()
        self.layout = layout = read_layout(folder)
        self.max_length = max_length or own_length(layout)
        self.prefix = prefix or layout.prompt
        with LOADING:
            self.body = _load_body(layout.body)
            self.tokenizer = load_tokenizer(layout.body, self.body)
            stages = [_Dense(each.folder) if each.name == "Dense" else _Normalize() for each in layout.after_pooling]
        self.after_pooling = nn.Sequential(*stages)
        if layout.lower_case and self.tokenizer.is_fast:
            backend = self.tokenizer.backend_tokenizer
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
        self._pad_id = max(getattr(self.body.config, "pad_token_id", None) or 0, 0)
        self._with_types = uses_types(self.body, self.tokenizer)
        self._unpooled = 0 if layout.pools_prompt or not self.prefix else self._prefix_tokens()
        self.eval()

    @classmethod
    def load(cls, folder: Path, record: ModelRecord, device: str) -> "SentenceEncoder":
        """The encoder of `record`, ready to run on `device`."""
        encoder = cls(folder, record.max_length, record.prefix).to(device)
        lay_out_weights(encoder.body, record.precision)
        return encoder

    def embed(self, texts: Sequence[str]) -> Floats:
        """An embedding for each of one or more texts, as float32 rows."""
        return LoadedEncoder(self).outputs([(text,) for text in texts])["embeddings"]

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        """Token ids, with the prefix."""
        if self.layout.lower_case and not self.tokenizer.is_fast:
            lowered = [tuple(map(str.lower, example)) for example in examples]
            return encode(self.tokenizer, lowered, self.max_length, self.prefix.lower())
        return encode(self.tokenizer, examples, self.max_length, self.prefix)

    def forward(self, texts: Sequence[Encoded], precision: Precision = "float32") -> tuple[Tensor, Tensor]:
        """One batch's embeddings, and its states' means. Only the transformer runs in `precision`."""
        inputs = padded_inputs(texts, self._pad_id, self._with_types, self.body.device)
        with autocast(self.body.device, precision):
            states = self.body(**inputs).last_hidden_state.float()
        return self.pool(states, inputs["attention_mask"])

    def pool(self, states: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        """What `forward` gives, from the transformer's last states."""
        mask = attention_mask[..., None].float()
        mask[:, : self._unpooled] = 0
        pooled = torch.cat([POOLINGS[mode](states, mask) for mode in self.layout.pooling], -1)
        embeddings: Tensor = self.after_pooling(pooled)
        return embeddings[:, : self.layout.width], POOLINGS["mean"](states, mask)

    def _prefix_tokens(self) -> int:
        ids = self.encode([("",)])[0].ids
        return len(ids) - int(ids[-1] in self.tokenizer.all_special_ids)


class LoadedEncoder(Model):
    """The kind `encoder`."""

    def __init__(self, encoder: SentenceEncoder, precision: Precision = "float32") -> None:
        self.encoder = encoder
        self.precision = precision

    @classmethod
    def load(cls, folder: Path, record: ModelRecord, device: str) -> "LoadedEncoder":
        return cls(SentenceEncoder.load(folder, record, device), record.precision)

    def chunks(self, examples: Sequence[Example], on_rows: Callable[[int], None]) -> Iterator[Columns]:
        def forward(batch: list[Encoded]) -> dict[str, Tensor]:
            return {"embeddings": self.encoder(batch, self.precision)[0]}

        return in_chunks(examples, self.encoder.encode, forward, self.encoder.body.device, on_rows)


class _Dense(nn.Module):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        config = read_json(folder / "config.json")
        widths = config["in_features"], config["out_features"]
        activation = config.get("activation_function", "torch.nn.Tanh")
        if not activation.startswith("torch.nn.") or not hasattr(nn, name := activation.rpartition(".")[2]):
            raise InputError(f"{folder} needs {activation}, which is no layer of torch; choose another encoder")
        self.linear = nn.Linear(*widths, bias=config.get("bias", True))
        self.activation = getattr(nn, name)()
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if widths[0] == widths[1] else nn.Linear(*widths, bias=False)
        path = weight_files(folder)[0]
        self.load_state_dict(load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu"))

    def forward(self, embeddings: Tensor) -> Any:
        output = self.activation(self.linear(embeddings))
        return output if self.residual is None else output + self.residual(embeddings)


class _Normalize(nn.Module):
    def forward(self, embeddings: Tensor) -> Tensor:
        return nn.functional.normalize(embeddings, dim=-1)


def _load_body(folder: Path) -> Any:
    # For T5 and its like, this class is the encoder alone.
    has_encoder = type(AutoConfig.from_pretrained(folder, trust_remote_code=False)) in MODEL_FOR_TEXT_ENCODING_MAPPING
    loader = AutoModelForTextEncoding if has_encoder else AutoModel
    body, report = loader.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
    )
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise InputError(f"{folder} has no weights for {missing[0]}, which would be random; save the encoder again")
    return body

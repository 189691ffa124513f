"""Runs torch models alike on a CPU and a GPU: mixed precision, seeding, and batches that fit in memory."""

import logging
import threading
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from calibrant.errors import one_line
from calibrant.models.fast.cpu_layers import cpu_capabilities, lay_out_weights
from calibrant.models.formats import Columns, Example, Model, in_chunks
from calibrant.models.recipe import Precision
from calibrant.models.tokens import Tokens, describe_tokens, tokenise

T = TypeVar("T")

# Held while a model loads: from_pretrained patches globals and draws from the global generator.
LOADING = threading.Lock()
# On a CPU, larger batches fall out of the cache.
_TOKENS_PER_BATCH = {"cpu": 1024, "cuda": 32768}
# How CUDA says that another process has the GPU.
_IN_USE = ("out of memory", "busy or unavailable")
# For each computation under way, whether cuDNN's attention was on before the first of them.
_CUDNN_WAS_ON: list[bool] = []
_SWITCHING_CUDNN = threading.Lock()


class TorchModel(nn.Module, Model):
    """A tokenizer and a transformers `model`. A subclass says what one batch gives."""

    # Goes before each text.
    prefix = ""
    precision: Precision = "float32"
    has_template = False
    embeddings_only = False

    def __init__(self, model: Any, tokenizer: Any, max_length: int) -> None:
        super().__init__()
        self.model: Any = model
        self.tokenizer, self.max_length = tokenizer, max_length

    @abstractmethod
    def forward(self, texts: Sequence[Tokens]) -> dict[str, Tensor]:
        """One batch's columns, of which `mean_embeddings` is the last."""

    @abstractmethod
    def forward_inputs(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """The same for one unpadded text, from `model`'s arguments, in a form that can be traced."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def on_device(self, device: str | None) -> Self:
        """Without a `device`, as an export is loaded, it takes the first that works."""
        if device is None and lacks_native(self.precision, device := local_devices()[0]):
            warnings.warn(
                f"this export was calibrated in {self.precision}, which this {'CPU' if device == 'cpu' else 'GPU'} "
                "only emulates, and slowly; export with --runtime onnx to calibrate and serve in float32",
                stacklevel=3,
            )
        self.to(device)
        lay_out_weights(self.model.base_model, self.precision)
        return self

    def tokenise(self, examples: Sequence[Example]) -> list[Tokens]:
        return tokenise(self.tokenizer, examples, self.max_length, self.prefix)

    def whole_words(self) -> list[str]:
        """The words that its tokenizer has as one token."""
        pieces = (self.tokenizer.convert_tokens_to_string([token]).strip() for token in self.tokenizer.get_vocab())
        words = sorted(set(filter(str.isalpha, pieces)))
        # Some of them only ever end a word.
        tokens = self.tokenizer([f" {word}" for word in words] or [""], add_special_tokens=False)["input_ids"]
        return [word for word, ids in zip(words, tokens, strict=False) if len(ids) == 1]

    def chunks(self, examples: Sequence[Example], on_rows: Callable[[int], None]) -> Iterator[Columns]:
        budget = _TOKENS_PER_BATCH[self.eval().device.type]

        def run(prepared: tuple[list[Tokens], Columns]) -> Columns:
            nonlocal budget
            texts, described = prepared
            with without_cudnn_attention():
                columns, budget = fit_in_memory(partial(self._in_batches, texts, on_rows), budget)
            return {"embeddings": columns["embeddings"]} if self.embeddings_only else columns | described

        # On a CPU, tokenising ahead would only take the model's own cores.
        return in_chunks(examples, run, on_rows, self._prepared, ahead=self.device.type != "cpu")

    def _prepared(self, examples: list[Example]) -> tuple[list[Tokens], Columns]:
        """All that needs the tokenizer, which only one thread may use at a time."""
        texts, adds_tokens = self.tokenise(examples), bool(self.prefix) or self.has_template
        if self.embeddings_only:
            return texts, {}
        return texts, describe_tokens(self.tokenizer, self.max_length, adds_tokens, examples, texts)

    @torch.inference_mode()
    def _in_batches(self, texts: list[Tokens], on_rows: Callable[[int], None], budget: int) -> Columns:
        """Texts of like length share a batch of at most `budget` tokens."""
        order = np.argsort([len(text.ids) for text in texts], kind="stable")
        results = []
        for batch in _batches([texts[i] for i in order], budget):
            results.append({name: values.float().cpu().numpy() for name, values in self(batch).items()})
            on_rows(len(batch))
        return {name: np.concatenate([result[name] for result in results])[np.argsort(order)] for name in results[0]}


@cache
def local_devices() -> tuple[str, ...]:
    """The GPUs on which torch can really compute, else the CPU. One line is logged for those that it cannot start."""
    faults = {f"cuda:{index}": _fault_of(f"cuda:{index}") for index in range(torch.cuda.device_count())}
    usable = tuple(device for device, fault in faults.items() if fault is None) or ("cpu",)
    if broken := {device: fault for device, fault in faults.items() if fault}:
        cause = next(iter(broken.values()))
        is_in_use = any(words in cause for words in _IN_USE)
        remedy = "run again once it is free" if is_in_use else "install a torch built for this GPU and its driver"
        logging.getLogger("calibrant").warning(
            "warning: CUDA cannot start on %s (%s), so this uses %s; %s",
            ", ".join(broken), cause, ", ".join(usable), remedy,
        )  # fmt: skip
    return usable


def _fault_of(device: str) -> str | None:
    """torch also counts GPUs whose driver is too old, or for which it has no kernels. Only running one tells."""
    try:
        torch.ones(1, device=device).add_(1).item()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        return one_line(error, 120)
    return None


def describe_device() -> tuple[str, Precision]:
    """This process's kinds of device, and the fastest precision that suits them all."""
    devices = local_devices()
    has_bfloat16 = not any(lacks_native("bfloat16", device) for device in devices)
    if devices == ("cpu",):
        return "cpu", "bfloat16" if has_bfloat16 else "float32"
    return ", ".join(sorted(set(map(torch.cuda.get_device_name, devices)))), "bfloat16" if has_bfloat16 else "float16"


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    """With float32, it suspends any mixed precision around it."""
    is_mixed = precision != "float32"
    return torch.autocast(device.type, getattr(torch, precision) if is_mixed else None, enabled=is_mixed)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """torch prefers it on some GPUs, but it plans anew for each shape, and nearly every batch has its own.

    The switch is the whole process's, so the last thread to leave puts it back.
    """
    with _SWITCHING_CUDNN:
        _CUDNN_WAS_ON.append(_CUDNN_WAS_ON[0] if _CUDNN_WAS_ON else torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        with _SWITCHING_CUDNN:
            was_on = _CUDNN_WAS_ON.pop()
            torch.backends.cuda.enable_cudnn_sdp(was_on and not _CUDNN_WAS_ON)


def lacks_native(precision: Precision, device: str = "cpu") -> bool:
    """Whether the device only emulates `precision`, and so is slower in it than in float32."""
    if device != "cpu":
        # bfloat16 came with Ampere, and every GPU has float16.
        return precision == "bfloat16" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] < 8
    flags = {"bfloat16": ("avx512_bf16", "amx_bf16", "bf16"), "float16": ("amx_fp16", "fp16_arith")}
    return precision in flags and not any(map(cpu_capabilities().get, flags[precision]))


def seed_device(device: torch.device, seed: int) -> None:
    """torch.manual_seed would reseed the other GPUs too, in the middle of their own steps."""
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


def fit_in_memory(work: Callable[[int], T], size: int) -> tuple[T, int]:
    """Calls `work(size)`, halving the size while the device runs out of memory. Returns the size that fit."""
    while True:
        try:
            return work(size), size
        except torch.OutOfMemoryError:
            if size == 1:
                raise
        # Outside the handler, whose traceback keeps the failed tensors alive.
        torch.cuda.empty_cache()
        size = (size + 1) // 2


def _batches(texts: list[Tokens], budget: int) -> Iterator[list[Tokens]]:
    batch: list[Tokens] = []
    for text in texts:
        if batch and (len(batch) + 1) * len(text.ids) > budget:
            yield batch
            batch = []
        batch.append(text)
    yield batch

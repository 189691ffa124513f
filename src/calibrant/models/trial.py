"""Loads a model while a run is planned, so that what would fail or mislead in the run is said before it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch

from calibrant.errors import InputError, one_line
from calibrant.models.checkpoints.folders import config_folder, read_config
from calibrant.models.checkpoints.setfit import read_setfit_head
from calibrant.models.checkpoints.source import ModelSource
from calibrant.models.encoders import SentenceEncoder
from calibrant.models.formats import READY, SETFIT, ModelRecord
from calibrant.models.network import TransformerNetwork

# Longer texts would take a CPU too long to try.
_LONGEST_TRIED = 1024


@cache
def load_once(source: ModelSource, max_length: int, labels: tuple[str, ...] | None) -> list[str]:
    """Warnings about the model, used as it is or fine-tuned for `labels`. Raises InputError if it cannot run."""
    folder = source.format.fetch(source.location)
    if source.format == READY:
        return _try_classifier(folder, max_length, labels)
    return _try_encoder(folder, ModelRecord("", max_length, kind=source.format.name, embedding=source.embedding))


def _try_classifier(folder: Path, max_length: int, labels: tuple[str, ...] | None) -> list[str]:
    with _refusing(folder):
        if labels is None:
            network = TransformerNetwork.load(folder, ModelRecord("", max_length, embedding="head"))
        else:
            network = TransformerNetwork.pretrained(folder, labels, max_length, seed=0)
    if not network.packed and max_length <= _LONGEST_TRIED:
        with _refusing(folder, f"lower max_length from {max_length}"), torch.no_grad():
            network(network.tokenise([("a " * max_length,)]))
    warnings = _tokenizer_warnings(network.tokenizer)
    if "auto_map" in read_config(config_folder(folder)):
        stock = type(network.model).__name__
        warnings.append(f"it comes with code of its own, which calibrant does not run; it is used as a {stock}")
    return warnings


def _try_encoder(folder: Path, record: ModelRecord) -> list[str]:
    with _refusing(folder):
        encoder = SentenceEncoder(folder, record)
        embeddings = encoder.outputs([("a short one",)])["embeddings"]
    if record.kind == SETFIT.name and (width := read_setfit_head(folder)[0].weight.shape[1]) != embeddings.shape[1]:
        raise InputError(
            f"the head in {folder} takes {width} dimensions, and its encoder gives {embeddings.shape[1]}; "
            "save the SetFit model again"
        )
    return _tokenizer_warnings(encoder.tokenizer)


@contextmanager
def _refusing(folder: Path, remedy: str = "check that transformers loads and runs it") -> Iterator[None]:
    """Turns whatever a library raises over a model into one line."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each architecture and tokenizer fails in its own way
        raise InputError(f"{folder} does not run ({type(error).__name__}: {one_line(error)}); {remedy}") from error


def _tokenizer_warnings(tokenizer: Any) -> list[str]:
    if tokenizer.tokenize("Hello World") != tokenizer.tokenize("hello world"):
        return []
    words = tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()
    if not (capitalised := [word for word in words if word.isascii() and word.isalpha() and word != word.lower()]):
        return []
    return [
        f"its tokenizer lowercases texts, though its vocabulary has capitals, as in {min(capitalised)!r}; "
        'if it was trained on cased text, set "do_lower_case": false in tokenizer_config.json'
    ]

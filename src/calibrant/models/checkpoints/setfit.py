"""Reads a SetFit model's head, which is a pickle, and so runs only with the user's consent."""

import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch

from calibrant.errors import InputError, one_line
from calibrant.models.checkpoints.folders import SETFIT_HEAD, SETFIT_SETTINGS, optional_json
from calibrant.models.checkpoints.source import Head, ModelSource, inspect_encoder, unnamed
from calibrant.models.encoders import LinearHead
from calibrant.models.formats import SETFIT

_REMEDY = "give its saved outputs to `calibrant compare`, or set finetune: head to train a new one"


def inspect_setfit(location: str) -> ModelSource:
    """What planning needs of the SetFit model at a Hub id or an absolute path. Unpickles its head."""
    folder = SETFIT.fetch(location)
    source, names = inspect_encoder(location), read_setfit_head(folder)[1]
    return replace(source, format=SETFIT, fingerprint=SETFIT.fingerprint(folder), head=Head(len(names), names))


def read_setfit_head(folder: Path) -> tuple[LinearHead, tuple[str, ...]]:
    """The head, and its columns' names as SetFit's `predict` gives them."""
    path, settings = folder / SETFIT_HEAD, optional_json(folder, SETFIT_SETTINGS)
    try:
        pickled = _unpickle(path)
    except Exception as error:  # a pickle can raise anything
        raise InputError(f"{path} does not load ({one_line(error, 100)}); {_REMEDY}") from error
    weight, bias, classes = _linear_part(pickled, path)
    head = LinearHead(
        np.array(weight, np.float32), np.array(bias, np.float32), bool(settings.get("normalize_embeddings"))
    )
    if any(isinstance(name, str) for name in classes):
        return head, tuple(map(str, classes))
    numbers = [int(number) for number in classes]
    labels = settings.get("labels")
    if not labels:
        return head, unnamed(len(numbers)) if numbers == list(range(len(numbers))) else tuple(map(str, numbers))
    if not isinstance(labels, list) or not 0 <= min(numbers) <= max(numbers) < len(labels):
        raise InputError(
            f"{folder / SETFIT_SETTINGS} has no label for each of the classes {numbers}; correct its labels"
        )
    return head, tuple(str(labels[number]) for number in numbers)


def _linear_part(head: Any, path: Path) -> tuple[Any, Any, list[Any]]:
    """Weights, biases, and the class of each of their rows."""
    if hasattr(head, "multitarget") and not head.multitarget:
        weight, bias = (part.detach().float().numpy() / (head.temperature + head.eps) for part in _torch_parts(head))
        return weight, bias, list(range(len(weight)))
    if all(hasattr(head, name) for name in ("coef_", "intercept_", "classes_")):
        weight = np.atleast_2d(head.coef_)
        bias = np.broadcast_to(head.intercept_, len(weight))
        if len(weight) == 1:
            # With two classes, scikit-learn keeps the second's logit, and the first's is 0.
            weight, bias = np.r_[np.zeros_like(weight), weight], np.r_[0, bias]
        # Some heads have such weights and use them otherwise: an SVC's are for pairs of classes.
        probes = np.random.default_rng(0).normal(size=(200, weight.shape[1]))
        best = (probes @ weight.T + bias).argmax(1)
        if len(weight) == len(head.classes_) and np.array_equal(head.classes_[best], head.predict(probes)):
            return weight, bias, head.classes_.tolist()
    raise InputError(f"{path} holds a {type(head).__name__}, which is no linear head for one label a text; {_REMEDY}")


def _torch_parts(head: Any) -> tuple[torch.Tensor, torch.Tensor]:
    layer = head.linear
    return layer.weight, torch.zeros(layer.out_features) if layer.bias is None else layer.bias


def _unpickle(path: Path) -> Any:
    try:
        return joblib.load(path)
    except ModuleNotFoundError:
        with path.open("rb") as file:
            return _WithoutSetFit(file).load()


class SetFitHead(torch.nn.Module):
    """Takes the attributes of SetFit's differentiable head, so that SetFit need not be installed."""


class _WithoutSetFit(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return SetFitHead if (module, name) == ("setfit.modeling", "SetFitHead") else super().find_class(module, name)

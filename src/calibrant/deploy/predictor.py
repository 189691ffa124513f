"""Decisions from an exported folder."""

import json
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from calibrant.arrays import finite
from calibrant.catalogue import METHODS
from calibrant.decisions.thresholds import Thresholds
from calibrant.deploy import folder as layout
from calibrant.errors import InputError
from calibrant.evaluation.meters import Meter
from calibrant.models.kinds import READY, Model, ModelRecord, kind_named, open_model
from calibrant.models.source import fetch, locate
from calibrant.signals import Signal


@dataclass(frozen=True)
class Neighbour:
    """A training example. `row` counts the in-scope training rows from 0."""

    row: int
    label: str
    text: str | None


@dataclass(frozen=True)
class Prediction:
    label: str
    confidence: float
    # From the training set; None when the export had no embeddings.
    distance: float | None
    # "accept", "clarify" or "reject"; None when the export has no thresholds.
    decision: str | None
    nearest: tuple[Neighbour, ...]


class Predictor:
    """What `calibrant.load` returns."""

    def __init__(self, folder: Path, model: str | Path | None = None) -> None:
        manifest = layout.read_manifest(folder)
        self.label_names: tuple[str, ...] = tuple(manifest["label_names"])
        self._calibrator: Any = METHODS.get(manifest["method"]).load(folder / layout.CALIBRATOR)
        self._meters = [
            Meter.load(Signal.from_json(signal), folder / layout.signal_file(position))
            for position, signal in enumerate(manifest["signals"])
        ]
        self._calibrator_signals = manifest["calibrator_signals"]
        certified = manifest["thresholds"]
        self._thresholds = certified and Thresholds(certified["accept_at"], certified["reject_below"])
        has_examples = layout.EXAMPLES in manifest["sha256"]
        self._examples = json.loads((folder / layout.EXAMPLES).read_text("utf-8")) if has_examples else {}
        self._model = manifest["model"]
        self._model_folder = fetch(locate(str(model), Path.cwd())) if model else folder / layout.MODEL
        if model or self._model_folder.exists():
            self._require_model(kind_named((self._model or {}).get("kind", READY.name)).fingerprint(self._model_folder))
        self._classifier: Model | None = None
        # A tokenizer may not be used from two threads at once.
        self._model_in_use = threading.Lock()

    def predict(self, texts: Sequence[str | Sequence[str]]) -> list[Prediction]:
        """For raw texts, or for pairs of them. The first call loads the model."""
        examples = [(text,) if isinstance(text, str) else text for text in texts]
        valid = all(isinstance(each, tuple | list) and all(isinstance(side, str) for side in each) for each in examples)
        if isinstance(texts, str) or not valid or {len(each) for each in examples} not in (set(), {1}, {2}):
            raise InputError("texts must be a list of strings, or a list of pairs of strings")
        if not examples:
            return []
        return self._decide(self._infer(list(map(tuple, examples))) | {"texts": [" ".join(each) for each in examples]})

    def predict_outputs(
        self,
        logits: ArrayLike,
        embeddings: ArrayLike | None = None,
        *,
        texts: Sequence[str] | None = None,
        mean_embeddings: ArrayLike | None = None,
        tokens_per_word: ArrayLike | None = None,
        model_fingerprint: str | None = None,
    ) -> list[Prediction]:
        """For outputs that you computed, without importing torch. Pass what the export was fitted on."""
        if model_fingerprint is not None:
            self._require_model(model_fingerprint)
        columns: dict[str, Any] = {"logits": finite(logits, "logits", 2), "embeddings": embeddings, "texts": texts}
        columns |= {"mean_embeddings": mean_embeddings, "tokens_per_word": tokens_per_word}
        for name in (meter.signal.on for meter in self._meters_for(columns)):
            if columns[name] is None:
                other_way = "" if name == "embeddings" else ", or export it with --embeddings-only"
                raise InputError(f"this export also needs {name}; pass them{other_way}")
            if len(columns[name]) != len(columns["logits"]):
                raise InputError(f"logits have {len(columns['logits'])} rows but {name} have {len(columns[name])}")
        return self._decide(columns) if len(columns["logits"]) else []

    def _meters_for(self, columns: dict[str, Any]) -> list[Meter]:
        """Those after the calibrator's own only find neighbours, which a caller may do without."""
        return self._meters[: self._calibrator_signals] if columns["embeddings"] is None else self._meters

    def _decide(self, columns: dict[str, Any]) -> list[Prediction]:
        logits = columns["logits"]
        if logits.shape[1] != len(self.label_names):
            raise InputError(
                f"these logits are from a different model: the export's has {len(self.label_names)} classes"
            )
        readings = [meter.measure(columns.__getitem__) for meter in self._meters_for(columns)]
        distances = np.array([reading.values for reading in readings[: self._calibrator_signals]])
        confidence = self._calibrator.confidence(logits, distances.reshape(-1, len(logits)).T)
        decisions = self._thresholds.decide(confidence).tolist() if self._thresholds else [None] * len(logits)
        near = next((reading for reading in readings if reading.nearest is not None), None)
        return [
            Prediction(
                self.label_names[label],
                float(confidence[i]),
                float(near.values[i]) if near else None,
                decisions[i],
                tuple(map(self._neighbour, near.nearest[i].tolist())) if near and near.nearest is not None else (),
            )
            for i, label in enumerate(logits.argmax(1))
        ]

    def _neighbour(self, row: int) -> Neighbour:
        texts = self._examples["texts"]
        return Neighbour(row, self.label_names[self._examples["labels"][row]], texts[row] if texts else None)

    def _require_model(self, found: str) -> None:
        if self._model is None:
            raise InputError("this export names no model, so none can be checked; export it again with --model")
        if found != self._model["fingerprint"]:
            raise InputError(
                f"this is a different model (fingerprint {found}) from the one that was calibrated "
                f"({self._model['fingerprint']}); use that one, or calibrate and export again"
            )

    def _infer(self, examples: list[tuple[str, ...]]) -> dict[str, Any]:
        if not self._model_folder.exists():
            raise InputError("this export holds no model; name it with model= or --model, or use predict_outputs")
        with self._model_in_use:
            if self._classifier is None:
                self._classifier = open_model(self._model_folder, ModelRecord.from_json(self._model))
            return self._classifier.outputs(examples)

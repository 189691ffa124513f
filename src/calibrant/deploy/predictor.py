"""Decisions from an exported folder. It imports no fitting code."""

import json
import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from calibrant._environment import require_full_package, survive_forks
from calibrant.arrays import Floats, untensored
from calibrant.calibrators import TopLabelCalibrator
from calibrant.deploy import manifest as layout
from calibrant.deploy.manifest import Manifest
from calibrant.deploy.messages import column_of, examples_of, is_table, probabilities_in, vendor_columns
from calibrant.deploy.methods import load_method
from calibrant.deploy.unreadable import load_digests, untrusted_rows
from calibrant.errors import InputError
from calibrant.hashing import file_digest
from calibrant.models.checkpoints.folders import locate
from calibrant.models.formats import Model, ModelRecord, format_named, open_model
from calibrant.outputs.columns import as_logits
from calibrant.outputs.meters import Meter
from calibrant.signals import REFERENCE


@dataclass(frozen=True)
class Neighbour:
    """A training example. `row` counts the in-scope training rows from 0."""

    row: int
    label: str
    text: str | None


@dataclass(frozen=True)
class Prediction:
    """One message's answer. `confidence` is the chance that `label` is right."""

    label: str
    confidence: float
    # From the training set; None when the export had no embeddings.
    distance: float | None
    # "accept", "clarify" or "reject"; None when the export has no thresholds.
    decision: str | None
    nearest: tuple[Neighbour, ...]
    # The chance that the message is in scope; None when the method does not estimate it.
    in_scope: float | None = None
    # The labels to offer, likeliest first, when the decision is "clarify" and the message is probably in scope.
    options: tuple[str, ...] = ()
    # False when the threshold behind the decision is the user's own, with no error bound.
    certified: bool | None = None


class Predictor:
    """What `calibrant.load` returns. It may be shared by threads, and pickled: it travels as its folder."""

    def __init__(self, folder: Path, model: str | Path | None = None) -> None:
        self.manifest = manifest = Manifest.read(folder)
        if manifest.needs_torch(folder) or (model and manifest.runtime == "torch"):
            require_full_package(f"the torch model of {folder}", ", or export again with --runtime onnx or onnx-int8")
        self.label_names: tuple[str, ...] = manifest.label_names
        self._folder, self._identity = folder, file_digest(folder / layout.MANIFEST)
        calibrator = load_method(manifest.method, folder / layout.CALIBRATOR)
        assert isinstance(calibrator, TopLabelCalibrator)
        self._calibrator = calibrator
        self._meters = [Meter.load(each, folder / layout.signal_file(at)) for at, each in enumerate(manifest.signals)]
        has_examples = layout.EXAMPLES in manifest.sha256
        self._examples = json.loads((folder / layout.EXAMPLES).read_text("utf-8")) if has_examples else {}
        # Earlier exports have none, and decide as they always did.
        self._trained_on = load_digests(folder / layout.TRAINED_ON) if layout.TRAINED_ON in manifest.sha256 else None
        self._given_model = locate(str(model), Path.cwd()) if model else None
        self._model_folder = folder / layout.MODEL
        if self._given_model:
            self._model_folder = format_named(self._model_record().kind).fetch(self._given_model)
        if self._model_folder.exists():
            _require_same(self._model_folder, self._model_record())
        self._loaded: dict[Path, Model] = {}
        # A tokenizer may not be used from two threads at once.
        self._model_in_use = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_again, (self._folder, self._given_model, self._identity)

    def predict(
        self,
        texts: Sequence[str | Sequence[str]],
        *,
        predicted: Sequence[str | None] | None = None,
        scores: ArrayLike | None = None,
        probabilities: ArrayLike | None = None,
    ) -> list[Prediction]:
        """One answer for each text. The first call loads the model.

        `texts` is a list of texts or of pairs, or a DataFrame or dictionary with a column `text` (and `text_pair`).
        An export of a table of predictions also takes the vendor's `predicted` labels and `scores`, here or as columns
        of that table, and `probabilities` in the order of `label_names` if it was fitted on those.
        Raises InputError for anything else.
        """
        table, examples = self.manifest.table, examples_of(texts)
        if not examples:
            return []
        if self.manifest.takes_pairs not in (None, len(examples[0]) == 2):
            fitted, given = ("pairs of texts", "single texts")[:: 1 if self.manifest.takes_pairs else -1]
            warnings.warn(f"this export was calibrated on {fitted}, so it says little about {given}", stacklevel=2)
        if table is None:
            if predicted is not None:
                raise InputError("this export runs its own model; leave out the predicted labels")
            if not self._model_folder.exists():
                raise InputError("this export holds no model; name it with model= or --model, or use predict_outputs")
            columns = self._outputs_of(self._model_folder, self._model_record(), examples)
        else:
            if is_table(texts):
                predicted = column_of(texts, [table.predicted, "predicted"]) if predicted is None else predicted
                scores = column_of(texts, [table.score, "score", "scores"]) if scores is None else scores
                if probabilities is None:
                    probabilities = probabilities_in(texts, table, self.label_names[:-1])
            columns = vendor_columns(table, self.label_names[:-1], len(examples), predicted, scores, probabilities)
        return self._decide(columns | {"texts": [" ".join(each) for each in examples]}, examples)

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
        """One answer for each row of outputs that you computed yourself, as arrays or tensors.

        Pass what the export was fitted on: InputError names anything that is missing, and refuses probabilities.
        It imports no torch, unless the export has a reference encoder to run on `texts`.
        """
        if self.manifest.table:
            raise InputError("this export calibrates a table of predictions; use predict(texts, predicted=, scores=)")
        if model_fingerprint is not None:
            _require_fingerprint(model_fingerprint, self._model_record())
        try:
            rows = len(logits := as_logits(logits, "logits"))
        except ValueError as error:
            raise InputError(str(error)) from error
        given = {"embeddings": embeddings, "mean_embeddings": mean_embeddings, "tokens_per_word": tokens_per_word}
        columns = {name: untensored(values) for name, values in given.items() if values is not None}
        examples = [] if texts is None else examples_of(texts)
        columns |= {} if texts is None else {"texts": [" ".join(each) for each in examples]}
        for name in ("texts" if each.signal.on == REFERENCE else each.signal.on for each in self._meters_for(columns)):
            if name not in columns:
                other_way = "" if name == "embeddings" else ", or export it with --embeddings-only"
                raise InputError(f"this export also needs {name}; pass them{other_way}")
            if len(columns[name]) != rows:
                raise InputError(f"logits have {rows} rows but {name} have {len(columns[name])}")
        return self._decide(columns | {"logits": logits}, examples) if rows else []

    def _meters_for(self, columns: Mapping[str, Any]) -> list[Meter]:
        """Skips the signals that only find neighbours when the caller gave no embeddings."""
        return self._meters if "embeddings" in columns else self._meters[: self.manifest.calibrator_signals]

    def _decide(self, columns: dict[str, Any], examples: list[tuple[str, ...]]) -> list[Prediction]:
        manifest, logits = self.manifest, np.asarray(columns["logits"], np.float64)
        if logits.shape[1] != len(self.label_names):
            raise InputError(
                f"these logits are from a different model: the export's has {len(self.label_names)} classes"
            )
        if manifest.reference:
            encoder = self._folder / layout.REFERENCE_MODEL
            columns[REFERENCE] = self._outputs_of(encoder, manifest.reference, examples)["embeddings"]
        measured = [meter.measure(columns.__getitem__) for meter in self._meters_for(columns)]
        signals = np.column_stack([logits[:, :0], *(each.values for each in measured[: manifest.calibrator_signals])])
        confidence, in_scope = self._calibrator.confidence(logits, signals), self._calibrator.in_scope(logits, signals)
        decisions, options = self._decisions(columns, logits, signals, confidence, in_scope)
        near = next((each for each in measured if each.nearest is not None), None)
        return [
            Prediction(
                label=self.label_names[label],
                confidence=float(confidence[row]),
                distance=float(near.values[row]) if near and near.values.ndim == 1 else None,
                decision=decisions[row],
                nearest=()
                if near is None or near.nearest is None
                else tuple(map(self._neighbour, near.nearest[row].tolist())),
                in_scope=None if in_scope is None else float(in_scope[row]),
                options=options.get(row, ()),
                certified=manifest.thresholds.certified if manifest.thresholds else None,
            )
            for row, label in enumerate(logits.argmax(1))
        ]

    def _decisions(
        self, columns: Mapping[str, Any], logits: Floats, signals: Floats, confidence: Floats, in_scope: Floats | None
    ) -> tuple[list[str | None], dict[int, tuple[str, ...]]]:
        """Each row's decision, and the options of the rows that get some."""
        if (certificate := self.manifest.thresholds) is None:
            return [None] * len(logits), {}
        decisions = certificate.decide(confidence, in_scope)
        if self._trained_on is not None and "unreadable" in columns:
            rows = untrusted_rows(columns["unreadable"], columns["texts"], self._trained_on)
            decisions[rows[decisions[rows] == "accept"]] = "clarify"
        asked = np.flatnonzero(certificate.gets_options(decisions, in_scope))
        chances = self._calibrator.label_chances(logits[asked], signals[asked]) if len(asked) else logits[:0]
        menus = (tuple(self.label_names[label] for label in certificate.options(each)) for each in chances)
        return decisions.tolist(), dict(zip(asked.tolist(), menus, strict=True))

    def _neighbour(self, row: int) -> Neighbour:
        texts = self._examples["texts"]
        return Neighbour(row, self.label_names[self._examples["labels"][row]], texts[row] if texts else None)

    def _model_record(self) -> ModelRecord:
        if self.manifest.model is None:
            raise InputError("this export names no model, so none can be checked; export it again with --model")
        return self.manifest.model

    def _outputs_of(self, folder: Path, record: ModelRecord, examples: list[tuple[str, ...]]) -> dict[str, Any]:
        with self._model_in_use:
            if folder not in self._loaded:
                # Again, since the folder may have been replaced after the calibrator was read.
                _require_same(folder, record)
                self._loaded[folder] = open_model(folder, record)
                survive_forks()
            return self._loaded[folder].outputs(examples)


def _require_same(folder: Path, record: ModelRecord) -> None:
    _require_fingerprint(format_named(record.kind).fingerprint(folder), record)


def _require_fingerprint(found: str, record: ModelRecord) -> None:
    if found != record.fingerprint:
        raise InputError(
            f"this is a different model (fingerprint {found}) from the one that was calibrated "
            f"({record.fingerprint}); use that one, or calibrate and export again"
        )


def _load_again(folder: Path, model: str | None, identity: str) -> Predictor:
    predictor = Predictor(folder, model)
    if predictor._identity != identity:
        raise InputError(f"{folder} holds another export than when this predictor was loaded; load it again")
    return predictor

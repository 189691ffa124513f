"""Decisions from an exported folder. It imports no fitting code."""

import json
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from calibrant._environment import require_full_package
from calibrant.arrays import Floats, untensored
from calibrant.certificate import Evidence
from calibrant.data.predictions.table import Answer
from calibrant.deploy.runtime import manifest as layout
from calibrant.deploy.runtime.answerers import (
    DOWN,
    Answerer,
    Given,
    GivenAnswers,
    OwnModel,
    TableOptions,
    column_of,
    open_answerer,
)
from calibrant.deploy.runtime.decision_log import DecisionLog
from calibrant.deploy.runtime.fitted import FittedParts, Scorer
from calibrant.deploy.runtime.manifest import Manifest
from calibrant.deploy.runtime.spelling import Spelling
from calibrant.errors import InputError
from calibrant.files.columns import USUAL_TEXT, text_columns
from calibrant.files.listing import each_table
from calibrant.files.table import read_table
from calibrant.files.table_file import Say, silent
from calibrant.models.checkpoints.folders import locate
from calibrant.models.formats import Example, format_named
from calibrant.outputs.columns import as_logits
from calibrant.outputs.fitted_signal import FittedSignal
from calibrant.plugins.names import short_name
from calibrant.signals import REFERENCE
from calibrant.text import clean_text

_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Neighbour:
    """A training example. `row` counts the in-scope training rows from 0. `text` needs an export with texts."""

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
    # False when no error bound is promised of the threshold behind the decision.
    certified: bool | None = None
    # The tokenizer makes nothing of the text, so it is never accepted.
    unreadable: bool = False
    # The id of the export that answered.
    export: str = ""
    # Why the classifier could not be asked, if it could not. The message is then clarified, with a confidence of 0.
    down: str | None = None


class Predictor:
    """What `calibrant.load` returns. It may be shared by threads, and pickled: it travels as its folder.

    `id` names its export. With a decision log, `log.unlogged` counts the answers that could not be written to it, and
    `log.problem` says why for as long as that lasts.
    """

    def __init__(
        self,
        folder: str | Path,
        model: str | Path | None = None,
        log: str | Path | None = None,
        log_texts: bool = True,
        *,
        load_models: bool = True,
    ) -> None:
        folder = Path(folder).expanduser().resolve()
        self.manifest = manifest = Manifest.read(folder)
        for name in filter(None, (each.code for each in (manifest.answerer.walk() if manifest.answerer else ()))):
            require_full_package(f"the classifier {short_name(name)} of {folder}")
        if manifest.needs_torch(folder) or (model and manifest.runtime == "torch"):
            require_full_package(f"the torch model of {folder}", ", or export again with --runtime onnx or onnx-int8")
        self.label_names: tuple[str, ...] = manifest.label_names
        self._folder, self.id = folder, manifest.id
        self.parts = parts = FittedParts.load(folder, manifest)
        self._calibrator, self._fitted = parts.calibrator, parts.signals
        reading = parts.trained_on if parts.checks_reading else None
        self._scorer = Scorer(parts.calibrator, parts.signals[: manifest.calibrator_signals], reading)
        has_examples = layout.EXAMPLES in manifest.sha256
        self._examples = json.loads((folder / layout.EXAMPLES).read_text("utf-8")) if has_examples else {}
        if model and manifest.answerer:
            raise InputError(f"{folder} holds all that it answers with; leave out the model")
        self._given_model = locate(str(model), Path.cwd()) if model else None
        model_folder = folder / layout.MODEL
        if self._given_model:
            model_folder = format_named(manifest.model.kind if manifest.model else "ready").fetch(self._given_model)
        self._model = OwnModel(model_folder, manifest.model, self.label_names)
        self._reference = OwnModel(folder / layout.REFERENCE_MODEL, manifest.reference)
        self.answerer: Answerer = self._model
        if manifest.answerer:
            self.answerer = open_answerer(manifest.answerer)
        elif manifest.table:
            # The last of a table's labels stands for a refusal.
            self.answerer = GivenAnswers(manifest.table, self.label_names[:-1])
        # Everything is read now, so that nothing which happens to the folder can change an answer.
        if load_models and (model or manifest.answerer or not manifest.embeddings_only):
            self.answerer.load()
            self._reference.load()
        spelling = None
        if log and layout.REFERENCE_ROWS in manifest.sha256:
            spelling = Spelling.load(folder / layout.REFERENCE_ROWS)
        if Manifest.read(folder).id != self.id:
            raise InputError(f"{folder} was replaced while it was being read; load it again")
        self.log = DecisionLog(Path(log).expanduser().absolute(), log_texts, spelling) if log else None
        if (rule := manifest.thresholds) and rule.max_error is not None and not rule.certified:
            warnings.warn(f"{folder.name} is not certified: {rule.advice}", stacklevel=3)

    def __reduce__(self) -> tuple[Any, ...]:
        log = (self.log.path, self.log.with_texts) if self.log else ()
        return _load_again, (self._folder, self._given_model, self.id, *log)

    def predict(
        self,
        texts: Sequence[str | Sequence[str]],
        *,
        predicted: Sequence[str | None] | None = None,
        scores: ArrayLike | None = None,
        probabilities: ArrayLike | None = None,
        ids: Sequence[object] | None = None,
        keep: Sequence[Mapping[str, object]] | None = None,
    ) -> list[Prediction]:
        """One answer for each text.

        `texts` is a list of texts or of pairs, or a DataFrame or dictionary with a column `text` (and `text_pair`).
        An export of a table of predictions also takes the vendor's `predicted` labels and `scores`, here or as columns
        of that table, and `probabilities` in the order of `label_names` if it was fitted on those.
        For the decision log, `ids` has each message's id, and `keep` a dictionary of its other fields.
        Raises InputError for anything else.
        """
        given = Given(texts if _is_table(texts) else None, predicted, scores, probabilities)
        return self._answer(self._examples_of(texts), given, ids, keep)

    def wanted(self, texts: Sequence[str | Sequence[str]]) -> list[bool]:
        """For each text, whether `predict` needs the vendor's answer to it. Nothing is logged.

        A combination with `ask` wants only some. For the others, pass None as `predicted` and `scores`.
        """
        examples = self._examples_of(texts)
        return self.answerer.wanted(examples) if examples else []

    def predict_outputs(
        self,
        logits: ArrayLike,
        embeddings: ArrayLike | None = None,
        *,
        texts: Sequence[str] | None = None,
        mean_embeddings: ArrayLike | None = None,
        tokens_per_word: ArrayLike | None = None,
        model_fingerprint: str | None = None,
        ids: Sequence[object] | None = None,
        keep: Sequence[Mapping[str, object]] | None = None,
    ) -> list[Prediction]:
        """One answer for each row of outputs that you computed yourself, as arrays or tensors.

        Pass what the export was fitted on: InputError names anything that is missing, and refuses probabilities
        in the place of logits.
        """
        if self.manifest.answerer and not self.manifest.table:
            raise InputError("this export asks its own classifier; use predict(texts)")
        if self.answerer is not self._model:
            raise InputError("this export calibrates a table of predictions; use predict(texts, predicted=, scores=)")
        if self.manifest.thresholds and self.manifest.thresholds.n_unreadable:
            raise InputError(
                "this export's certificate rests on clarifying the texts that its tokenizer cannot read, which outputs "
                "do not show; use predict, or export it with --embeddings-only"
            )
        if model_fingerprint is not None:
            self._model.require(model_fingerprint)
        try:
            rows = len(logits := as_logits(logits, "logits", self.manifest.probability_floor))
        except ValueError as error:
            raise InputError(str(error)) from error
        given = {"embeddings": embeddings, "mean_embeddings": mean_embeddings, "tokens_per_word": tokens_per_word}
        columns = {name: untensored(values) for name, values in given.items() if values is not None}
        examples = [] if texts is None else self._examples_of(texts)
        columns |= {} if texts is None else {"texts": [" ".join(each) for each in examples]}
        for_reference = "texts" if self.manifest.reference else "embeddings"
        for name in (
            for_reference if each.signal.on == REFERENCE else each.signal.on for each in self._signals_for(columns)
        ):
            if name not in columns:
                other_way = "" if name == "embeddings" else ", or export it with --embeddings-only"
                raise InputError(f"this export also needs {name}; pass them{other_way}")
            if len(columns[name]) != rows:
                raise InputError(f"logits have {rows} rows but {name} have {len(columns[name])}")
        predictions = self._decide(columns | {"logits": logits}, examples) if rows else []
        return self._logged(predictions, examples, Given(), ids, keep)

    def read_messages(self, path: Path, options: TableOptions) -> Iterator[Answer]:
        """Streams a table's rows. Unless `options` name them, its texts are in the columns that the run had."""

        def read(file: Path, say: Say) -> Iterator[Answer]:
            usual: Sequence[str] | None = ("text", "text_pair") if self.manifest.takes_pairs else None
            if not options.text and (own := self.manifest.text_columns):
                with suppress(InputError):
                    next(
                        read_table(file, text_columns(own), options.encoding, damaged=options.damaged and silent), None
                    )
                    usual = own
            return self.answerer.read(file, replace(options, text=options.text or usual, say=say))

        return each_table(path, read, options.say)

    def predict_file(self, path: Path, options: TableOptions) -> Iterator[tuple[Answer, Prediction]]:
        """Each row of a table of any length with its prediction, a batch at a time."""
        rows = self.read_messages(path, options)
        while batch := list(islice(rows, _ROWS_AT_ONCE)):
            yield from zip(batch, self.predict_rows(batch), strict=True)

    def predict_rows(self, rows: Sequence[Answer]) -> list[Prediction]:
        """For rows that `read_messages` gave."""
        return self._answer(self._examples_of([row.example for row in rows]), self.answerer.given_with(rows))

    def _examples_of(self, given: Any) -> list[Example]:
        """From texts, pairs of texts, or a table that has them. They are cleaned as the training rows were."""
        takes_pairs, own = self.manifest.takes_pairs, self.manifest.text_columns
        if _is_table(given):
            if (texts := column_of(given, [*own[:1], *USUAL_TEXT])) is None:
                raise InputError(f"the table has no column called {' or '.join(USUAL_TEXT)}; pass its column of texts")
            seconds = None if takes_pairs is False else column_of(given, [*own[1:], "text_pair"])
            given = texts if seconds is None else list(zip(texts, seconds, strict=True))
        given = given.tolist() if hasattr(given, "tolist") else given
        examples = [(text,) if isinstance(text, str) else text for text in given]
        valid = all(isinstance(each, tuple | list) and all(isinstance(side, str) for side in each) for each in examples)
        if isinstance(given, str) or not valid or {len(each) for each in examples} not in (set(), {1}, {2}):
            raise InputError("texts must be a list of strings, or a list of pairs of strings")
        if examples and takes_pairs not in (None, len(examples[0]) == 2):
            wanted = "pairs of texts; give both of each" if takes_pairs else "single texts; give one for each message"
            raise InputError(f"this export was calibrated on {wanted}")
        return [tuple(map(clean_text, each)) for each in examples]

    def _answer(self, examples: list[Example], given: Given, ids: Any = None, keep: Any = None) -> list[Prediction]:
        if not examples:
            return []
        texts: dict[str, Any] = {"texts": [" ".join(each) for each in examples]}
        predictions = self._decide(self.answerer.outputs(examples, given) | texts, examples)
        return self._logged(predictions, examples, given, ids, keep)

    def _logged(
        self, predictions: list[Prediction], examples: list[Example], given: Given, ids: Any, keep: Any
    ) -> list[Prediction]:
        """Before they are returned, so that no answer can be sent and then missed by the log."""
        ids, keep = (_one_each(*each, len(predictions)) for each in (("ids", ids), ("keep", keep)))
        if not all(isinstance(each, Mapping) for each in keep or ()):
            raise InputError("keep must be a list of dictionaries, one for each message")
        if self.log:
            self.log.record(predictions, examples, self.answerer.logged(given), ids, keep)
        return predictions

    def _signals_for(self, columns: Mapping[str, Any]) -> list[FittedSignal]:
        """Skips the signals that only find neighbours when the caller gave no embeddings."""
        return self._fitted if "embeddings" in columns else self._fitted[: self.manifest.calibrator_signals]

    def _decide(self, columns: dict[str, Any], examples: list[Example]) -> list[Prediction]:
        manifest, rule = self.manifest, self.manifest.thresholds
        if np.shape(columns["logits"])[1] != len(self.label_names):
            raise InputError(
                f"these logits are from a different model: the export's has {len(self.label_names)} classes"
            )
        if manifest.reference:
            columns[REFERENCE] = self._reference.outputs(examples, Given())["embeddings"]
        evidence, logits, signals, measured = self._scorer.score(columns)
        measured += [each.measure(columns.__getitem__) for each in self._signals_for(columns)[len(measured) :]]
        causes = [str(cause) if cause else None for cause in columns.get(DOWN, [""] * len(logits))]
        decisions = rule.decide(evidence).tolist() if rule else [None] * len(logits)
        options = self._options(evidence, logits, signals) if "clarify" in decisions else {}
        near = next((each for each in measured if each.nearest is not None), None)
        nearest = [()] * len(logits) if near is None or near.nearest is None else near.nearest.tolist()
        return [
            Prediction(
                label=self.label_names[label],
                confidence=float(evidence.confidence[row]),
                distance=float(near.values[row]) if near and near.values.ndim == 1 else None,
                decision=decisions[row],
                nearest=tuple(map(self._neighbour, nearest[row])),
                in_scope=None if evidence.in_scope is None or causes[row] else float(evidence.in_scope[row]),
                options=options.get(row, ()),
                certified=rule.certified and not causes[row] if rule else None,
                unreadable=bool(evidence.unreadable[row]),
                export=self.id,
                down=causes[row],
            )
            for row, label in enumerate(logits.argmax(1))
        ]

    def _options(self, evidence: Evidence, logits: Floats, signals: Floats) -> dict[int, tuple[str, ...]]:
        """The labels to offer, for the rows that get some."""
        if (rule := self.manifest.thresholds) is None or not len(asked := np.flatnonzero(rule.gets_options(evidence))):
            return {}
        menus = map(rule.options, self._calibrator.label_chances(logits[asked], signals[asked]))
        return {row: tuple(self.label_names[k] for k in menu) for row, menu in zip(asked.tolist(), menus, strict=True)}

    def _neighbour(self, row: int) -> Neighbour:
        texts = self._examples["texts"]
        return Neighbour(row, self.label_names[self._examples["labels"][row]], texts[row] if texts else None)


def _is_table(given: object) -> bool:
    """A pandas Series has keys too, but is a list."""
    return hasattr(given, "keys") and getattr(given, "ndim", 2) == 2


def _one_each(name: str, values: Any, rows: int) -> list[Any] | None:
    if values is not None and (isinstance(values, str) or not isinstance(values, Collection) or len(values) != rows):
        raise InputError(f"there are {rows} messages; give {name} as a list with one for each")
    return None if values is None else list(values)


def _load_again(folder: Path, model: str | None, export: str, *log: Any) -> Predictor:
    predictor = Predictor(folder, model, *log)
    if predictor.id != export:
        raise InputError(f"{folder} holds another export than when this predictor was loaded; load it again")
    return predictor

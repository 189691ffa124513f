"""A source's rows in front of other models than those that made its outputs: converted, exported, or only claimed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from calibrant.arrays import OUT_OF_SCOPE, Booleans, Floats, Integers
from calibrant.calibration.candidates import ModelOutputs
from calibrant.calibration.contenders import Answering, Contender, TextTest, intents_of
from calibrant.calibrators._maths import log_softmax
from calibrant.classes import Classes
from calibrant.data.labels import match_label
from calibrant.data.predictions.table import REFUSAL
from calibrant.deploy.runtime import manifest as layout
from calibrant.deploy.runtime.answerers import DOWN, Answerer, Given, open_answerer
from calibrant.deploy.runtime.fitted import FittedParts, Scorer
from calibrant.deploy.runtime.manifest import Manifest, Origin, SavedAnswerer, SavedModel
from calibrant.errors import InputError, RunError
from calibrant.llm.endpoint import KeptReplies
from calibrant.models.formats import Columns, Example, Model
from calibrant.outputs.columns import FOLD, answers_as_columns
from calibrant.outputs.source import OutputSource, Role, RowSet
from calibrant.outputs.training_texts import TrainingTexts
from calibrant.signals import REFERENCE
from calibrant.text import same_text

# So many rows at random, and so many of the longest, must be reproduced, as nearly as half precision does.
_ROWS_TO_REPRODUCE, _REPRODUCED_WITHIN = 48, 0.05


class CachedModel:
    """Loads a model on first use, and runs it once for each set of texts."""

    def __init__(self, saved: SavedModel) -> None:
        self.saved = saved
        self._known: dict[tuple[Example, ...], Columns] = {}

    @cached_property
    def model(self) -> Model:
        return self.saved.open()

    def outputs(self, examples: Sequence[Example]) -> Columns:
        if (key := tuple(examples)) not in self._known:
            # No model takes an empty set, and its columns still need their widths.
            found = self.model.outputs(key or [("",)])
            self._known[key] = {name: values[: len(key)] for name, values in found.items()}
        return self._known[key]


def rerun(
    source: OutputSource, model: CachedModel | Answerer | None, reference: CachedModel | None, only: str | None = None
) -> OutputSource:
    """The source with its columns, or `only` one, from these models. Where a model is None, its columns stay.

    A set is run when it is first read, and no index or distance is reused.
    """

    @cache
    def answered(rows: RowSet) -> Columns:
        assert isinstance(model, Answerer)
        return _while_up(model.outputs_again(rows.examples(), rows.read))

    def read(rows: RowSet, column: str) -> Any:
        # A combination embeds the rows that it answers.
        is_embedded = FOLD in source.columns and rows.role is not Role.TRAIN
        maker = reference if column == REFERENCE and reference and not is_embedded else model
        if maker is None or column == "texts" or only not in (None, column):
            return rows.read(column)
        if isinstance(maker, Answerer):
            return answered(rows)[column]
        return maker.outputs(rows.examples())["embeddings" if column == REFERENCE else column]

    sets = [replace(rows, read=cache(partial(read, rows))) for rows in source.sets]
    about = source.classes, sets, source.columns, source.train_columns, source.sampling
    return OutputSource(*about, vocabulary=source.vocabulary)


def _while_up(columns: Columns) -> Columns:
    """Figures from a classifier that was down would not be its own."""
    for cause in filter(None, columns.get(DOWN, ())):
        raise RunError(f"the classifier is down: {cause}")
    return columns


def as_made_by(source: OutputSource, saved: SavedModel, are_probabilities: bool) -> OutputSource:
    """Saved outputs, with what their model's tokenizer cannot read. Raises InputError unless it reproduces them."""
    model, rows = CachedModel(saved), source.having(Role.FIT)[0]
    examples = rows.examples()
    longest = np.argsort([-len(text) for (text,) in examples])[:_ROWS_TO_REPRODUCE]
    chosen = np.union1d(longest, np.random.default_rng(0).permutation(len(examples))[:_ROWS_TO_REPRODUCE])
    found = model.outputs([examples[row] for row in chosen])
    for column in sorted(source.columns - {"texts", REFERENCE}):
        if not _are_alike(found[column], rows.read(column)[chosen], column, are_probabilities):
            raise InputError(
                f"{saved.location} does not give the saved {column} for the saved texts; give the model that made "
                "them, with its classes in that order, and the --max-length that it had"
            )
    readable = replace(source, columns=source.columns | {"unreadable"}) if "texts" in source.columns else source
    return rerun(readable, model, None, only="unreadable")


def _are_alike(found: Floats, saved: Floats, column: str, are_probabilities: bool) -> bool:
    found, saved = (np.asarray(each, np.float64).reshape(len(each), -1) for each in (found, saved))
    if found.shape != saved.shape:
        return False
    if column == "logits" and are_probabilities:
        return bool(np.abs(np.exp(log_softmax(found)) - np.exp(saved)).max() <= _REPRODUCED_WITHIN)
    if column == "logits":
        # Logits and their log-softmax are the same outputs.
        found, saved = (each - each.mean(1, keepdims=True) for each in (found, saved))
    gaps, lengths = np.linalg.norm(found - saved, axis=1), np.linalg.norm(saved, axis=1)
    return bool(gaps.max() <= _REPRODUCED_WITHIN * lengths.mean())


def run_as_contender(
    outputs: ModelOutputs, method: str, origin: Callable[[], Origin], replies: KeptReplies | None
) -> Contender:
    """A run's checkpoint or a file of outputs, under `method`. If its `origin` has a model, it can answer any rows."""
    calibration = outputs.calibrate(outputs.find(method))

    def answering(_: OutputSource) -> Answering:
        made_by, source = origin(), calibration.source
        if made_by.model is None and (made_by.answerer is None or made_by.answerer.table):
            raise InputError(f"{outputs.name} has no model to answer with")
        # Raises now if a model is gone, while the comparison can still do without it.
        for saved in made_by.models:
            saved.folder()
        signals = list(map(source.fitted, calibration.signals))
        reading = source.training_texts if "unreadable" in source.columns else None
        model, reference = (CachedModel(each) if each else None for each in (made_by.model, made_by.separate_reference))
        pipeline = _Pipeline(Scorer(calibration.calibrator, signals, reading), reference)
        return (
            pipeline.with_answerer(_opened(made_by.answerer, replies))
            if made_by.answerer
            else pipeline.with_model(model)
        )

    return Contender.of(outputs.name, calibration, answering=answering, notes=outputs.warnings)


def export_as_contender(folder: Path, replies: KeptReplies | None) -> Contender:
    """It has no test rows, so it answers the other side's, as it was shipped."""
    manifest, name = Manifest.read(folder), f"the export {folder}"
    parts, instead = FittedParts.load(folder, manifest), f"check {manifest.run or 'the run that it came from'} instead"
    if not (manifest.table or manifest.answerer or (folder / layout.MODEL).exists()):
        raise InputError(f"{folder} holds no model to answer with; {instead}")
    model, reference = (
        CachedModel(SavedModel(str(folder / part), record)) if record else None
        for part, record in ((layout.MODEL, manifest.model), (layout.REFERENCE_MODEL, manifest.reference))
    )
    calibrator, notes = parts.calibrator, []
    if parts.fitted_on is None:
        calibrator = calibrator.forgetting_own_rows()
        notes.append(f"warning: {folder} does not record the rows that fitted it; any among these flatter it a little")
    if manifest.table and not manifest.answerer:
        notes.append(f"{folder} holds no classifier, so it was given the run's answers. To compare those, {instead}.")
    reading = parts.trained_on if parts.checks_reading else None
    pipeline = _Pipeline(Scorer(calibrator, parts.signals[: manifest.calibrator_signals], reading), reference)

    def answering(source: OutputSource) -> Answering:
        if manifest.table is None:
            saved = manifest.answerer
            return pipeline.with_answerer(_opened(saved, replies)) if saved else pipeline.with_model(model)
        source = source.as_given()
        if not source.columns >= {"score", *(["probabilities"] if manifest.table.probabilities else [])}:
            raise InputError(f"{folder} calibrates a vendor's answers, which the other side lacks; {instead}")
        if manifest.answerer:
            answer = pipeline.with_answerer(_opened(manifest.answerer, replies), source.classes)
        else:
            classes = manifest.label_names[:-1]
            answer = pipeline.with_answers_of(source.classes, classes, bool(manifest.table.probabilities))
        return lambda rows, chosen: answer(source.named(rows.name) or rows, chosen)

    def among(known: TrainingTexts | None, form: Callable[[str], str]) -> TextTest:
        return lambda texts: known.include(map(form, texts)) if known else np.zeros(len(texts), bool)

    columns = intents_of(manifest.label_names, calibrator.refusals_)
    max_error = manifest.thresholds.max_error if manifest.thresholds else None
    seen = among(parts.trained_on, str), among(parts.fitted_on, same_text)
    return Contender(name, columns, max_error, None, *seen, answering, notes)


def _opened(saved: SavedAnswerer, replies: KeptReplies | None) -> Answerer:
    answerer = open_answerer(saved)
    answerer.work_as_job(replies)
    return answerer


@dataclass(frozen=True)
class _Pipeline:
    """From a classifier's outputs for another side's rows to its labels and confidences."""

    scorer: Scorer
    reference: CachedModel | None

    def with_model(self, model: CachedModel | None) -> Answering:
        assert model is not None
        return lambda rows, chosen: self._answer(rows, chosen, model.outputs(list(compress(rows.examples(), chosen))))

    def with_answerer(self, answerer: Answerer, table: Classes | None = None) -> Answering:
        """With `table`, the rows are a vendor's that has those classes, and the answerer is given its answers."""

        def answer(rows: RowSet, chosen: Booleans) -> tuple[Integers, Floats]:
            if not (examples := list(compress(rows.examples(), chosen))):
                return np.empty(0, np.int64), np.empty(0)
            given = answerer.given_in(_as_messages(rows, chosen, table)) if table else Given()
            return self._answer(rows, chosen, _while_up(answerer.outputs(examples, given)))

        return answer

    def with_answers_of(self, given: Classes, classes: Sequence[str], takes_probabilities: bool) -> Answering:
        """For a table with the `given` classes. As in the predictor, an answer that is not among `classes` refuses."""
        found = [match_label(name, classes) if name else None for name in intents_of(given.names, given.refusals)]
        numbers = np.array([OUT_OF_SCOPE if number is None else number for number in found])

        def answer(rows: RowSet, chosen: Booleans) -> tuple[Integers, Floats]:
            logits, scores = (rows.read(column)[chosen] for column in ("logits", "score"))
            probabilities = None
            if takes_probabilities:
                chances = np.zeros((len(logits), len(classes) + 1))
                chances[:, numbers] = np.exp(logits)
                probabilities = chances[:, :-1]
            columns = answers_as_columns(numbers[logits.argmax(1)], scores, probabilities, len(classes))
            return self._answer(rows, chosen, columns)

        return answer

    def _answer(self, rows: RowSet, chosen: Booleans, outputs: Columns) -> tuple[Integers, Floats]:
        examples = list(compress(rows.examples(), chosen))
        columns: dict[str, Any] = {**outputs, "texts": [" ".join(each) for each in examples]}
        if self.reference and any(each.signal.on == REFERENCE for each in self.scorer.signals):
            columns[REFERENCE] = self.reference.outputs(examples)["embeddings"]
        evidence, logits, *_ = self.scorer.score(columns)
        return logits.argmax(1), evidence.acceptance_score


def _as_messages(rows: RowSet, chosen: Booleans, classes: Classes) -> list[dict[str, Any]]:
    """A vendor's answers, as `host` is sent them."""
    names = intents_of(classes.names, classes.refusals)
    logits, scores = (np.asarray(rows.read(column))[chosen] for column in ("logits", "score"))
    return [
        {
            "predicted": names[row.argmax()] or REFUSAL,
            "score": score,
            "probabilities": {name: chance for name, chance in zip(names, np.exp(row), strict=True) if name},
        }
        for row, score in zip(logits, scores.tolist(), strict=True)
    ]

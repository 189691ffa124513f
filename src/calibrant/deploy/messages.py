"""What a caller hands to a predictor, as checked and cleaned examples and answers."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from calibrant.arrays import OUT_OF_SCOPE, Booleans, Floats, Integers, finite
from calibrant.data.labels import match_label
from calibrant.data.predictions.table import AnswerColumns, AnswerParser, AnswerTable
from calibrant.deploy.manifest import TableColumns
from calibrant.errors import InputError
from calibrant.files.columns import USUAL_TEXT, matches
from calibrant.outputs.tables import answers_as_columns
from calibrant.text import clean_text


def column_of(table: Any, names: Sequence[str | None]) -> list[Any] | None:
    """The column of a DataFrame or a dictionary that has the first of these names that it knows."""
    keys = list(table.keys())
    for name in filter(None, names):
        for position in matches(list(map(str, keys)), [name]):
            values = table[keys[position]]
            return [values] if isinstance(values, str | float | int) else list(values)
    return None


def is_table(given: object) -> bool:
    """A pandas Series has keys too, but is a list."""
    return hasattr(given, "keys") and getattr(given, "ndim", 2) == 2


def examples_of(given: Any) -> list[tuple[str, ...]]:
    """From texts, pairs of texts, or a table that has a column of texts. They are cleaned as training rows were."""
    if is_table(given):
        if (texts := column_of(given, USUAL_TEXT)) is None:
            raise InputError(f"the table has no column called {' or '.join(USUAL_TEXT)}; pass its column of texts")
        seconds = column_of(given, ["text_pair"])
        given = texts if seconds is None else list(zip(texts, seconds, strict=True))
    given = given.tolist() if hasattr(given, "tolist") else given
    examples = [(text,) if isinstance(text, str) else text for text in given]
    valid = all(isinstance(each, tuple | list) and all(isinstance(side, str) for side in each) for each in examples)
    if isinstance(given, str) or not valid or {len(each) for each in examples} not in (set(), {1}, {2}):
        raise InputError("texts must be a list of strings, or a list of pairs of strings")
    return [tuple(map(clean_text, each)) for each in examples]


def vendor_columns(
    table: TableColumns, names: Sequence[str], rows: int, predicted: Any, scores: Any, probabilities: Any
) -> dict[str, Floats]:
    """A vendor's answers as outputs. `names` are its classes. A label that is none of them counts as a refusal."""
    chances = _chances(probabilities, rows, len(names)) if table.probabilities else None
    if predicted is not None:
        numbers = _class_numbers([predicted] if isinstance(predicted, str) else predicted, names, table.out_of_scope)
    elif chances is not None and not table.predicted:
        numbers = np.where(chances.any(1), chances.argmax(1), OUT_OF_SCOPE)
    else:
        raise InputError("this export calibrates another classifier's answers; pass them as predicted= and scores=")
    if len(numbers) != rows:
        raise InputError(f"there are {rows} texts; give one predicted label for each")
    if table.score:
        scores = _scores(scores, numbers != OUT_OF_SCOPE, table.score_range)
    else:
        scores = None if chances is None else chances[np.arange(rows), numbers]
    return answers_as_columns(numbers, scores, chances, len(names))


def probabilities_in(given: Any, table: TableColumns, names: Sequence[str]) -> Floats | None:
    """Rows × classes, from a table that has the columns of probabilities which the export was fitted on."""
    if not table.probabilities or not set(table.probabilities) <= set(given.keys()):
        return None
    header = AnswerTable("", probabilities=table.probabilities).columns(list(table.probabilities), names, None, False)
    chances = np.zeros((len(given[table.probabilities[0]]), len(names)))
    for column, label in header.probabilities.items():
        if (number := match_label(label, names)) is not None:
            chances[:, number] = np.nan_to_num(given[column])
    return chances


def _class_numbers(predicted: Any, names: Sequence[str], out_of_scope: Sequence[str]) -> Integers:
    said = AnswerParser("", AnswerColumns(None, None, None, {}), names, out_of_scope).label_of
    labels = [said(str(label)) for label in predicted]
    number_of = {label: match_label(label, names) for label in dict.fromkeys(labels) if label is not None}
    for label in (label for label, number in number_of.items() if number is None):
        warnings.warn(f"this export knows no label {label!r}, so it rejects every such answer", stacklevel=4)
    numbers = (None if label is None else number_of[label] for label in labels)
    return np.array([OUT_OF_SCOPE if number is None else number for number in numbers], np.int64)


def _scores(given: Any, answered: Booleans, fitted_range: Sequence[float]) -> Floats:
    if given is None or np.size(given) != len(answered):
        raise InputError(f"there are {len(answered)} texts; pass the vendor's answers as predicted= and scores=")
    try:
        # A refusal often comes without a score.
        scores = finite(np.where(answered, np.ravel(given).astype(object), 0), "scores", 1)
    except ValueError as error:
        raise InputError(f"{error}; give a number for each answer") from error
    lowest, highest = fitted_range
    if len(strays := scores[answered & (np.abs(scores - (lowest + highest) / 2) > highest - lowest)]):
        raise InputError(
            f"the score {strays[0]:g} is far outside those that were calibrated, {lowest:g} to {highest:g}; "
            "give scores on that scale"
        )
    return scores


def _chances(given: Any, rows: int, classes: int) -> Floats:
    # The last of a predictor's `label_names` stands for a refusal, and needs no column.
    if given is None or np.shape(given) not in ((rows, classes), (rows, classes + 1)):
        raise InputError(f"this export also needs probabilities=, with a column for each of {classes} classes")
    try:
        return finite(given, "probabilities", 2)[:, :classes]
    except ValueError as error:
        raise InputError(str(error)) from error

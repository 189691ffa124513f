"""What a caller hands to a predictor, as checked and cleaned examples and answers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from calibrant.arrays import OUT_OF_SCOPE, Floats, finite
from calibrant.data.answer_rows import AnswerParser
from calibrant.data.answer_table import AnswerColumns
from calibrant.data.labels import match_label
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
    if predicted is None or (scores is None and (table.score or table.probabilities)):
        wanted = "predicted= and scores=" if table.score or table.probabilities else "predicted="
        raise InputError(f"this export calibrates another classifier's answers; pass them as {wanted}")
    said = AnswerParser("", AnswerColumns(None, None, None, {}), names, table.out_of_scope).label_of
    labels = [said(str(label)) for label in predicted]
    numbers = np.array(
        [OUT_OF_SCOPE if label is None or (n := match_label(label, names)) is None else n for label in labels]
    )
    if len(numbers) != rows or (scores is not None and len(scores) != rows):
        raise InputError(f"there are {rows} texts; give one predicted label and one score for each")
    if table.score or table.probabilities:
        # A refusal often comes without a score.
        scores = finite([0.0 if n == OUT_OF_SCOPE else s for n, s in zip(numbers, scores, strict=True)], "scores", 1)
    else:
        scores = None
    if table.probabilities and np.shape(probabilities) != (rows, len(names)):
        raise InputError(f"this export also needs probabilities=, with a column for each of {len(names)} classes")
    chances = finite(probabilities, "probabilities", 2) if table.probabilities else None
    return answers_as_columns(numbers, scores, chances, len(names))

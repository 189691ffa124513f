"""A table of some classifier's answers, and which of its columns holds what."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path

from calibrant.data.labels import match_label
from calibrant.errors import InputError
from calibrant.files.columns import USUAL_LABEL, Column, matches, no_such_column, text_columns
from calibrant.files.table import read_table

_KINDS = ("", *USUAL_LABEL, "node")
_TRUE = ("y_true", "ground_truth", *map("_".join, product(("true", "gold", "expected", "actual"), _KINDS)))
_PREDICTED = (
    *map("_".join, product(("predicted", "prediction", "pred"), _KINDS)),
    *map("_".join, product(("detected", "matched", "top"), _KINDS[1:])),
    *("y_pred", "intent_prediction", "intent_prediction.name", "intent.name"),
)
_SCORES = ("score", "confidence", "probability", "prob", "proba", "conf")
_SCORE_OF = ("", "predicted", "prediction", "pred", "intent", "top", "max", "confidence", "intent_detection")
_PROBABILITY_PREFIX = re.compile(r"(p|probs?|probas?|probability|probabilities|scores?|confidence)[_.: ]", re.I)
LABEL_LIKE = (*_TRUE, *USUAL_LABEL)


@dataclass(frozen=True)
class AnswerColumns:
    """The names of the columns that were used. `probabilities` maps a column to the label that it is for."""

    label: str | None
    predicted: str | None
    score: str | None
    probabilities: Mapping[str, str]


@dataclass(frozen=True)
class AnswerTable:
    """Columns that are not named are found by their usual names. `probabilities` is a prefix or a list."""

    path: str
    predicted: str | None = None
    score: str | None = None
    probabilities: str | Sequence[str] | None = None

    def header(self, text: Sequence[str] | None, encoding: str | None) -> list[str]:
        """The names of its columns, but for the text's."""
        texts = text_columns(text)
        named = [Column(key, (name,)) for key, name in (("predicted", self.predicted), ("score", self.score)) if name]
        records = islice(read_table(Path(self.path), [*texts, *named], encoding), 1000)
        names = dict.fromkeys(name for header in dict.fromkeys(record.header for record in records) for name in header)
        return [name for name in names if name and not any(matches([name], column.names) for column in texts)]

    def columns(self, header: list[str], labels: Sequence[str], label: str | None, needs_label: bool) -> AnswerColumns:
        """`labels` are those known so far, and `label` is the user's name for the column of true ones."""
        free = list(header)

        def take(setting: str, names: Sequence[str]) -> str | None:
            found = [free[i] for i in matches(free, names)]
            if len(found) > 1:
                both = " and ".join(map(repr, found[:2]))
                raise InputError(f"{self.path}: both {both} could be `{setting}`; name the right one with it")
            return free.pop(free.index(found[0])) if found else None

        predicted = take("predicted", [self.predicted] if self.predicted else _PREDICTED)
        truth = take("label", [label] if label else _TRUE)
        score = take("score", [self.score] if self.score else _score_names(predicted))
        probabilities = self._probabilities(free, labels)
        if not truth and not label and (needs_label or predicted or probabilities):
            # Where nothing needs the truth, a second column like it is no fault.
            truth = take("label", USUAL_LABEL) if needs_label or len(matches(free, USUAL_LABEL)) == 1 else None
        if not predicted and not probabilities:
            # A bot's own log calls its answer the intent.
            predicted = take("predicted", USUAL_LABEL)
        if header and needs_label and not truth:
            raise no_such_column([header], [Column("label", (label,) if label else USUAL_LABEL)], self.path)
        if header and not predicted and not probabilities:
            raise no_such_column([header], [Column("predicted", ("predicted", "prediction"))], self.path)
        return AnswerColumns(truth, predicted, score, probabilities)

    def _probabilities(self, free: list[str], labels: Sequence[str]) -> dict[str, str]:
        def after(prefix: str, columns: Sequence[str]) -> dict[str, str]:
            return {name: name.removeprefix(prefix).lstrip("_.: ") for name in columns if name.startswith(prefix)}

        def known(found: dict[str, str]) -> dict[str, str]:
            return {name: label for name, label in found.items() if match_label(label, labels) is not None}

        if self.probabilities is None:
            prefixes = sorted({match[0] for name in free if (match := _PROBABILITY_PREFIX.match(name))})
            choices = [*(after(prefix, free) for prefix in prefixes), known({name: name for name in free})]
            return next((found for found in choices if len(known(found)) > 1), {})
        if isinstance(self.probabilities, str):
            if len(found := after(self.probabilities, free)) < 2:
                raise InputError(
                    f"{self.path}: no two columns start with {self.probabilities!r}; check `probabilities`"
                )
            return found
        if absent := [name for name in self.probabilities if name not in free]:
            raise no_such_column([free], [Column("probabilities", (absent[0],))], self.path)
        # Listed columns may share a prefix too: that which leaves the most known labels.
        first = self.probabilities[0]
        choices = [after(first[:length], self.probabilities) for length in range(len(first))]
        return max((found for found in choices if len(found) == len(choices[0])), key=lambda found: len(known(found)))


def _score_names(predicted: str | None) -> list[str]:
    own = (predicted, f"{predicted.removesuffix('.name')}.") if predicted else ()
    return [*map("_".join, product((*_SCORE_OF, *own), _SCORES, ("", "%", "(%)")))]

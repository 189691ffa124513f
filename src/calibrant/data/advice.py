"""What a user should know about a dataset before trusting its figures."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence

from calibrant.data.corpus import Corpus
from calibrant.data.rows import Example, Rows

_ENOUGH_TO_CALIBRATE = 200
# UTF-8's accented letters and curly quotes, as they look in Windows-1252 or 1250.
_GARBLED = re.compile("[ÃĂ][\xa1-\xbf]|â€")


def warnings_for(corpus: Corpus) -> Iterator[str]:
    """For a user's own dataset, a line each."""
    yield from corpus.notes
    yield from _about_labels(corpus)
    yield from _about_overlap(corpus)
    if len(corpus.traffic):
        # A sample of traffic is expected to miss the rarer classes.
        if len(corpus.train) and (missing := _absent(corpus, corpus.train)):
            yield f"train has no rows of {_some(missing)}; add some, or name it with `out_of_scope`"
        return
    for split in ("train", "validation", "test"):
        if missing := _absent(corpus, getattr(corpus, split)):
            yield f"{split} has no rows of {_some(missing)}; add some, or remove the class"


def doubts_about(rows: Rows, names: Sequence[str]) -> Iterator[str]:
    """What shows only before repeats are dropped and rows are divided."""
    first: dict[Example, int] = {}
    labelled = zip(rows.examples, rows.labels.tolist(), strict=True)
    if other := {example: label for example, label in labelled if first.setdefault(example, label) != label}:
        example, label = next(iter(other.items()))
        yield (
            f"{len(other)} text(s) have two labels, such as {example[0][:60]!r} ({names[first[example]]!r} and "
            f"{names[label]!r}); keep the right one"
        )
    if garbled := [text for example in first for text in example if _GARBLED.search(text)]:
        yield (
            f"{len(garbled)} text(s) look garbled, such as {garbled[0][:60]!r}; a file may mix UTF-8 with another "
            "encoding, so save all of it as UTF-8"
        )


def calibration_warning(rows: int) -> str | None:
    """A line if so few rows calibrate that the fit cannot be trusted."""
    if rows >= _ENOUGH_TO_CALIBRATE:
        return None
    return f"only {rows} rows calibrate, too few to trust the fit; give it at least {_ENOUGH_TO_CALIBRATE}"


def _about_labels(corpus: Corpus) -> Iterator[str]:
    spellings = defaultdict(list)
    for name in (*corpus.label_names, *corpus.out_of_scope_labels):
        # A hyphen at the start is a minus sign.
        spellings[re.sub(r"[\s_\u200b\ufeff]|(?<=\D)-", "", _folded(name)).strip(".,;:!?'\"")].append(name)
    for alike in (names for names in spellings.values() if len(names) > 1):
        yield (
            f"the labels {_some(alike)} differ only in case, spaces or punctuation; "
            "spell them alike if they are one class"
        )
    if {"-1", "-1.0"} & set(corpus.label_names):
        yield "the label '-1' is taken for a class; name it with `out_of_scope`, or empty it if it means no label"


def _about_overlap(corpus: Corpus) -> Iterator[str]:
    trained = set(corpus.train.examples)
    if shared := sum(example in trained for example in corpus.test.examples):
        yield f"{shared} test text(s) are also in train, which flatters the figures; remove them from one"
    alike = {_folded(*example) for example in trained}
    if twins := [e for e in corpus.test.examples if e not in trained and _folded(*e) in alike]:
        yield (
            f"{len(twins)} test text(s) are in train but for their case or spaces, such as {twins[0][0][:60]!r}, "
            "which flatters the figures; keep one spelling of each"
        )
    if seen := sum(_folded(*example) in alike for example in corpus.traffic.examples):
        yield (
            f"{seen} of {len(corpus.traffic)} traffic texts are also in train; they certify nothing, and if they were "
            "copied there they flatter the figures, so remove them from train"
        )


def _absent(corpus: Corpus, rows: Rows) -> list[str]:
    present = set(rows.labels.tolist())
    return [name for label, name in enumerate(corpus.label_names) if label not in present]


def _folded(*texts: str) -> str:
    return "\t".join(" ".join(unicodedata.normalize("NFKC", text).casefold().split()) for text in texts)


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")

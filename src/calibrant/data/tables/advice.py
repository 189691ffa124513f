"""What a user should know about a dataset before trusting its figures. These lines reach logs, so none has a text."""

from collections import Counter
from collections.abc import Iterator

from calibrant.data.corpus import Corpus
from calibrant.data.labels import label_key
from calibrant.data.tables.numbering import Numbering, cite
from calibrant.data.tables.reading import Labelled
from calibrant.files.source import GARBLED
from calibrant.text import same_text

_ENOUGH_TO_CALIBRATE = 200
_REMEDIES = {
    "label": 'label them, or if no class fits them say so with --out-of-scope "" (in a suite, out_of_scope: "")',
    "text": "fill it in, or remove those that are not messages",
    "answer": "add their answers to the table of predictions",
}


def calibration_warning(rows: int) -> str | None:
    """A line if so few rows calibrate that the fit cannot be trusted."""
    if rows >= _ENOUGH_TO_CALIBRATE:
        return None
    return f"only {rows} rows calibrate, too few to trust the fit; give it at least {_ENOUGH_TO_CALIBRATE}"


def about_sample(traffic: list[Labelled]) -> Iterator[str]:
    """The rows that cannot be judged."""
    for lacks, remedy in _REMEDIES.items():
        if places := [row.place for row in traffic if row.lacks == lacks]:
            yield (
                f"{len(places)} row(s) of traffic have no {lacks}, such as {places[0]}; they count as wrong in the "
                f"certificate and are left out of the figures, so {remedy}"
            )


def about_rows(rows: list[Labelled], numbering: Numbering) -> Iterator[str]:
    """What shows only before repeats are dropped and rows are divided."""
    first: dict[str, Labelled] = {}
    conflicts: dict[str, str] = {}
    for row in rows:
        earlier = first.setdefault(text := same_text(*row.example), row)
        if numbering.number_of[earlier.label] != numbering.number_of[row.label]:
            conflicts.setdefault(text, f"{earlier.place} and at {row.place}")
    if conflicts:
        where = next(iter(conflicts.values()))
        yield f"{len(conflicts)} text(s) have two labels, such as that at {where}; keep the right one"
    if garbled := [row.place for row in first.values() if any(map(GARBLED.search, row.example))]:
        yield (
            f"{len(garbled)} text(s) look garbled, such as that at {garbled[0]}; "
            "they are used as they are, so export them again as UTF-8"
        )
    spellings = Counter(numbering.number_of[label] for label in {row.label for row in rows})
    merged = sorted(numbering.names[number] for number, count in spellings.items() if count > 1)
    # That 1.0 is 1 needs no saying.
    if merged := [name for name in merged if any(map(str.isalpha, name))]:
        yield f"several spellings were read as one class for {cite(merged, rows)}; rename any that is another class"


def about_splits(corpus: Corpus, rows: list[Labelled]) -> Iterator[str]:
    """What shows once they are divided."""
    if set(map(label_key, corpus.label_names)) == {"-1", "0", "1"}:
        yield "the label '-1' is taken for a class; name it with `out_of_scope`, or empty it if it means no label"
    trained = {same_text(*example) for example in corpus.train.examples}
    if seen := sum(same_text(*example) in trained for example in corpus.traffic.examples):
        yield (
            f"{seen} of {len(corpus.traffic)} traffic texts are also in train; if they were copied there from this "
            "sample they flatter the figures, so remove them from train"
        )
    splits, remedy = {"train": corpus.train, "validation": corpus.validation, "test": corpus.test}, "remove the class"
    if len(corpus.traffic):
        # A sample of traffic is expected to miss the rarer classes.
        splits, remedy = {"train": corpus.train} if trained else {}, "name it with `out_of_scope`"
    for name, split in splits.items():
        present = set(split.labels.tolist())
        if missing := [label for number, label in enumerate(corpus.label_names) if number not in present]:
            yield f"{name} has no rows of {cite(missing, rows)}; add some, or {remedy}"

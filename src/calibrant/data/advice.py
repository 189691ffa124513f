"""What a user should know about a dataset before trusting its figures."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from calibrant.data.corpus import Corpus

_ENOUGH_TO_CALIBRATE = 200


def warnings_for(corpus: Corpus) -> Iterator[str]:
    spellings = defaultdict(list)
    for name in corpus.label_names:
        spellings["".join(name.casefold().split())].append(name)
    for alike in (names for names in spellings.values() if len(names) > 1):
        yield f"the labels {_some(alike)} differ only in case or spaces; spell them alike if they are one class"
    trained = set(corpus.train.examples)
    if shared := sum(example in trained for example in corpus.test.examples):
        yield f"{shared} test text(s) are also in train, which flatters the figures; remove them from one"
    for split in ("train", "validation", "test"):
        present = set(getattr(corpus, split).labels.tolist())
        if missing := [name for label, name in enumerate(corpus.label_names) if label not in present]:
            yield f"{split} has no rows of {_some(missing)}; add some, or remove the class"


def calibration_warning(rows: int) -> str | None:
    if rows >= _ENOUGH_TO_CALIBRATE:
        return None
    return f"only {rows} rows calibrate, too few to trust the fit; give it at least {_ENOUGH_TO_CALIBRATE}"


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if len(names) > 5 else "")

"""When two spellings of a label are one class."""

import re
import unicodedata
from collections.abc import Callable, Collection, Sequence

_WHOLE_NUMBER = re.compile(r"(\s*[+-]?[0-9]+)\.0+(\s*)")


def label_key(label: str) -> str:
    """Equal for `1`, `1.0` and `1.00`, and for Unicode forms of a word. Not for `01` and `1`, or `1.1` and `1.10`."""
    whole = _WHOLE_NUMBER.fullmatch(label)
    return whole[1] + whole[2] if whole else unicodedata.normalize("NFC", label)


def class_names(labels: Collection[str]) -> dict[str, str]:
    """The class of each label, named by its shortest spelling."""
    keys = set(map(label_key, labels))
    # Spaces around labels are padding, unless they are all that tells two labels apart.
    is_padding = len({key.strip() for key in keys}) == len(keys)
    spellings = {label: label.strip() if is_padding else label for label in labels}
    shortest_last = sorted(spellings.values(), key=lambda name: (len(name), name), reverse=True)
    name_of = {label_key(name): name for name in shortest_last}
    return {label: name_of[label_key(name)] for label, name in spellings.items()}


def match_label(label: str, names: Sequence[str], *, loosely: bool = True) -> int | None:
    """The position of the one name that means `label`, or None.

    A classifier's names for its outputs are matched `loosely`: failing all else, whatever their case.
    """
    if label in names:
        return names.index(label)
    forms: list[Callable[[str], str]] = [lambda name: label_key(name.strip()), *([_loose_key] if loosely else [])]
    for form in forms:
        wanted = form(label)
        if len(alike := [i for i, name in enumerate(names) if form(name) == wanted]) == 1:
            return alike[0]
    return None


def _loose_key(name: str) -> str:
    # LABEL_3 is what transformers calls a class that was trained as the number 3, and fastText keeps its own prefix.
    return label_key(re.sub(r"^(LABEL_|__label__)", "", name.strip())).casefold()

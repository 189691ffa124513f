"""When two spellings of a label are one class."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache

from calibrant.text import same_text

_WHOLE_NUMBER = re.compile(r"([+-]?[0-9]+)\.0+")
_MEANINGLESS = re.compile(
    r"""
    [\u200b\ufeff]
    | (?<=\D)[ _]+(?=.) | [ _]+(?=\D)                # gaps, but 1_2 is not 12
    | (?<=[^\W\d])-(?=[^\W\d])                       # hyphens, but A- is not A
    | ^['"]+(?=\w) | (?<=[^\W\d])[.,;:!?'"]+$        # punctuation around a word
    """,
    re.VERBOSE,
)


@lru_cache(maxsize=2**15)
def label_key(label: str) -> str:
    """Equal for `Order status` and `order_status.`, and for `1` and `1.0`. Not for `01` and `1`."""
    return _MEANINGLESS.sub("", same_text(_plain(label)))


def class_names(labels: Iterable[str]) -> dict[str, str]:
    """The class of each label. It is named as it first comes, in the shortest form that this has: `1` for `1.0`."""
    labels = list(labels)
    longest_first = sorted((label.strip() for label in labels), key=lambda name: (len(name), name), reverse=True)
    shortest = {_plain(name): name for name in longest_first}
    name_of = {label_key(label): shortest[_plain(label)] for label in reversed(labels)}
    return {label: name_of[label_key(label)] for label in labels}


def match_label(label: str, names: Sequence[str]) -> int | None:
    """The position of the name that means `label`, or None."""
    if label in names:
        return names.index(label)
    for form in (label_key, _unprefixed):
        if (wanted := form(label)) in (forms := list(map(form, names))):
            return forms.index(wanted)
    return None


def retrieval_intents(tables: Sequence[Collection[str]], out_of_scope: Collection[str]) -> dict[str, str]:
    """The labels such as Rasa's `faq/delivery` that are to be read as `faq`, given the labels of each table.

    That is so where `faq` is out of scope, or where some table says `faq` and none says both.
    """
    outside, keys = set(map(label_key, out_of_scope)), [set(map(label_key, table)) for table in tables]
    parents = [{label: label.partition("/")[0] for label in table if "/" in label[1:]} for table in tables]
    apart = {key for own, subs in zip(keys, parents, strict=True) for key in own & set(map(label_key, subs.values()))}
    whole = outside | (set().union(*keys) - apart)
    return {
        label: parent
        for subs in parents
        for label, parent in subs.items()
        if label_key(parent) in whole and label_key(label) not in outside
    }


def _plain(label: str) -> str:
    whole = _WHOLE_NUMBER.fullmatch(label.strip())
    return whole[1] if whole else unicodedata.normalize("NFC", label.strip())


def _unprefixed(name: str) -> str:
    # LABEL_3 is what transformers calls a class that was trained as the number 3, and fastText keeps its own prefix.
    return label_key(re.sub(r"^(LABEL_|__label__)", "", name.strip()))

"""Several tables of training rows as one. They are in order of age, so a later label overrules an earlier one."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path

from calibrant.data.hub import Reader
from calibrant.data.labels import label_key
from calibrant.data.tables.labelled import NO_CLASS, Labelled, cite
from calibrant.text import same_text


def joined(
    rows: list[Labelled], later: Sequence[tuple[str, list[Labelled]]], out_of_scope: Collection[str], reader: Reader
) -> list[Labelled]:
    """The first table's `rows` with those of each `later` table, which comes with its path."""
    outside = {NO_CLASS, *map(label_key, out_of_scope)}

    @cache
    def meaning(label: str | None) -> str:
        return NO_CLASS if (key := label_key(label or NO_CLASS)) in outside else key

    for table, added in later:
        name, labels_of = Path(table).name, defaultdict(set)
        for row in added:
            labels_of[same_text(*row.example)].add(meaning(row.label))
        kept = [row for row in rows if not (new := labels_of.get(same_text(*row.example))) or meaning(row.label) in new]
        if len(kept) < len(rows):
            reader.dropped[f"an earlier table's label that {name} overrules"] += len(rows) - len(kept)
        # A large table of new labels must not rename a class that an export already answers with.
        spelling = {label_key(row.label): row.label for row in reversed(rows) if row.label}
        added = [row._replace(label=spelling.get(label_key(row.label or ""), row.label)) for row in added]
        known = {*spelling, *outside}
        if classes := sorted({row.label for row in added if row.label and label_key(row.label) not in known}):
            reader.notes.append(
                f"{name} adds the class(es) {cite(classes, added)}; correct any that is misspelt, and name any that "
                "means out of scope with `out_of_scope`"
            )
        rows = kept + added
    return rows

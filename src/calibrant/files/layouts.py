"""Recognises a known layout, and gives its records the plain columns text, label, predicted, score, time and id."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from calibrant.files.columns import ROW_KEY, USUAL, USUAL_LABEL, matches
from calibrant.files.expressions import holds, meets_broken_json, roots, search
from calibrant.files.known_layouts import LAYOUTS, Layout
from calibrant.files.table_file import Row, as_text, damaged_row, row_of

# What a row may say about its label.
OUTSIDE, PASSED, SEVERAL = "out of scope", "no submitted label", "several labels"
_SAMPLE = 1000


def peek(rows: Iterator[Row], count: int) -> tuple[list[Row], Iterator[Row]]:
    """The whole rows among the first `count`, and all the rows again."""
    first = list(islice(rows, count))
    return [row for row in first if not row.is_damaged], chain(first, rows)


def recognise(records: Iterable[dict[str, Any]], path: Path, but: Iterable[Layout] = ()) -> Layout | None:
    """A log mixes kinds of record, so a few with each set of keys are tried."""
    seen: Counter[tuple[str, ...]] = Counter()
    tried: list[dict[str, Any]] = []
    for record in records:
        seen[keys := tuple(record)] += 1
        # A file to label keeps columns of a vendor's log, but its own say what counts.
        if seen[keys] <= 10 and len(tried) < 100 and ROW_KEY not in record:
            tried.append(record)
    layouts = (each for each in LAYOUTS if each not in but and (not each.file or _in_project(each, path)))
    return next((each for each in layouts if any(holds(each.when, record) for record in tried)), None)


def project_file(path: Path) -> tuple[Path, Path | None, dict[str, str]] | None:
    """For a file that holds a project's rows: the project, the file that describes them, and what its name says."""
    for layout in LAYOUTS:
        if layout.file and (found := _in_project(layout, path)):
            named = found.groupdict()
            root = Path(named.pop("root"))
            return root, root / layout.beside.format(**named) if layout.beside else None, named
    return None


def _in_project(layout: Layout, path: Path) -> re.Match[str] | None:
    return re.fullmatch(layout.file, path.absolute().as_posix())


def unwrap(rows: Iterator[Row], path: Path, say: Callable[[str], None]) -> tuple[list[Layout], Iterator[Row]]:
    """The layouts that were recognised, from the outside in, and the records in the innermost that are messages."""
    layouts: list[Layout] = []
    while not layouts or not layouts[-1].gives_columns:
        first, rows = peek(rows, _SAMPLE)
        if (layout := recognise((row.record for row in first), path, layouts)) is None:
            break
        layouts.append(layout)
        rows = _messages(layout, rows, path, say) if layout.records or layout.only else rows
    return layouts, rows


def _messages(layout: Layout, rows: Iterator[Row], path: Path, say: Callable[[str], None]) -> Iterator[Row]:
    others = 0
    for row in rows:
        if row.is_damaged or meets_broken_json(layout.records, row.record):
            yield damaged_row(row.place)
            continue
        records = search(layout.records, row.record) if layout.records else [row.record]
        records = records if isinstance(records, list) else [None]
        for number, record in enumerate(records, 1):
            if isinstance(record, dict) and (not layout.only or holds(layout.only, record)):
                yield row_of(record, row.place + (f", record {number}" if records[1:2] else ""), row.part)
            else:
                others += 1
    if others:
        say(f"{others} record(s) of {path.name} are not a person's message, and were left out")


def with_columns(layout: Layout, rows: Iterator[Row]) -> Iterator[Row]:
    """The layout's columns take the place of any that would be found by the same usual names."""
    first, rows = peek(rows, _SAMPLE)
    layout, questions = _with_questions(layout, first)
    fields = _fields(layout)
    # A column that the layout cannot fill may be found by its name. But a short log may hold nothing but refusals.
    sample = [_columns(layout, fields, row.record) for row in first]
    only_refuses = not layout.label and not any(columns.get("predicted") for columns in sample)
    needed = ("predicted", "score") if only_refuses else ()
    filled = {name for columns in sample for name, value in columns.items() if value is not None}
    fields = {name: expression for name, expression in fields.items() if name in filled or name in needed}
    fields |= questions
    for row in rows:
        if row.is_damaged or any(meets_broken_json(each, row.record) for each in (layout.predicted, layout.label)):
            yield damaged_row(row.place)
            continue
        columns = _columns(layout, fields, row.record)
        kept = {
            row.header[i]: row.values[i] for i in _kept(row.header, tuple(fields), fields.get("predicted", ""))
        } | columns
        record = row.record | columns
        about = OUTSIDE if holds(layout.outside, record) else PASSED if holds(layout.passed, row.record) else ""
        task = as_text(search(layout.task, record)) or None
        yield Row(row.place, tuple(kept), list(kept.values()), row.part, record, layout.name, about, task)


def _fields(layout: Layout) -> dict[str, str]:
    return {name: getattr(layout, name) for name in USUAL if getattr(layout, name)}


def _columns(layout: Layout, fields: dict[str, str], record: dict[str, Any]) -> dict[str, Any]:
    columns = {name: search(expression, record) for name, expression in fields.items()}
    return columns | {"predicted": None} if layout.refusal and holds(layout.refusal, record | columns) else columns


@lru_cache(maxsize=256)
def _kept(header: tuple[str, ...], fields: tuple[str, ...], predicted: str) -> list[int]:
    # Lex calls its answer `intent`, which would otherwise pass for the true label.
    replaced = [*roots(predicted), *(name for field in fields for name in USUAL.get(field, (field,)))]
    return sorted(set(range(len(header))) - set(matches(header, replaced)))


def _with_questions(layout: Layout, first: list[Row]) -> tuple[Layout, dict[str, str]]:
    """The label is that of the only question, or of the one with a usual name. Any other can be named."""
    if not layout.each:
        return layout, {}
    found = {name: match[1] for row in first for name in row.header if (match := re.fullmatch(layout.each, name))}
    questions = sorted(set(found.values()))
    labels = {question: layout.label.replace("<question>", question) for question in questions}
    chosen = questions if len(questions) == 1 else [questions[i] for i in matches(questions, USUAL_LABEL)]
    filled = {
        name: getattr(layout, name).replace("<question>", chosen[0]) if len(chosen) == 1 else ""
        for name in ("label", "predicted", "score", "passed")
    }
    others = {question: labels[question] for question in questions if [question] != chosen}
    return replace(layout, **filled), others | {name: labels[each] for name, each in found.items()}

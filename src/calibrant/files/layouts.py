"""Recognises a known layout, and gives its records the plain columns text, label, predicted, score, time and id."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from calibrant.files.columns import ROW_KEY, USUAL, USUAL_LABEL, matches
from calibrant.files.expressions import from_json, holds, meets_broken_json, roots, search
from calibrant.files.known_layouts import LAYOUTS, Layout
from calibrant.files.table_file import Row, Say, as_text, damaged_row, row_of, silent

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
            return root, root / layout.described_in.format(**named) if layout.described_in else None, named
    return None


def _in_project(layout: Layout, path: Path) -> re.Match[str] | None:
    return re.fullmatch(layout.file, path.absolute().as_posix())


def unwrap(rows: Iterator[Row], path: Path, say: Say) -> tuple[list[Layout], Iterator[Row]]:
    """The layouts that were recognised, from the outside in, and the records in the innermost that are messages."""
    layouts: list[Layout] = []
    while not layouts or not layouts[-1].gives_columns:
        first, rows = peek(rows, _SAMPLE)
        if (layout := recognise((row.record for row in first), path, layouts)) is None:
            break
        layouts.append(layout)
        rows = _messages(layout, rows, path, say) if layout.records or layout.is_message else rows
    return layouts, rows


def _messages(layout: Layout, rows: Iterator[Row], path: Path, say: Say) -> Iterator[Row]:
    others = 0
    for row in rows:
        if row.is_damaged or meets_broken_json(layout.records, row.record):
            yield damaged_row(row.place)
            continue
        records = search(layout.records, row.record) if layout.records else [row.record]
        records = records if isinstance(records, list) else [None]
        for number, record in enumerate(records, 1):
            if isinstance(record, dict) and (not layout.is_message or holds(layout.is_message, record)):
                yield row_of(record, row.place + (f", record {number}" if records[1:2] else ""), row.part)
            else:
                others += 1
    if others:
        say(f"{others} record(s) of {path.name} are not a person's message, and were left out")


def with_columns(layout: Layout, rows: Iterator[Row], say: Say = silent) -> Iterator[Row]:
    """The layout's columns take the place of any that would be found by the same usual names."""
    first, rows = peek(rows, _SAMPLE)
    layout, questions = _with_questions(layout, first, say)
    fields = _fields(layout, first) | questions
    for name in _hidden_columns(fields, first):
        say(f"the file's own column {name!r} gave way to that of {layout.name}; to use it, rename it and name it")
    for row in rows:
        if row.is_damaged or any(meets_broken_json(each, row.record) for each in (layout.predicted, layout.label)):
            yield damaged_row(row.place)
            continue
        columns = _columns(layout, fields, row.record)
        kept = {
            row.header[i]: row.values[i] for i in _kept(row.header, tuple(fields), fields.get("predicted", ""))
        } | columns
        record = row.record | columns
        about = (
            OUTSIDE if holds(layout.is_outside, record) else PASSED if holds(layout.is_passed_over, row.record) else ""
        )
        task = as_text(search(layout.task, record)) or None
        yield Row(row.place, tuple(kept), list(kept.values()), row.part, record, layout.name, about, task)


def _fields(layout: Layout, first: list[Row]) -> dict[str, str]:
    """The expressions of the columns that it gives these rows. Any other may be found by its usual name."""
    fields = {name: getattr(layout, name) for name in USUAL if getattr(layout, name)}
    sample = [_columns(layout, fields, row.record) for row in first]
    filled = {name for columns in sample for name, value in columns.items() if value is not None}
    if _have_plain_answers(first):
        filled -= {"predicted", "score"}
    elif not layout.label and "predicted" not in filled:
        # A short log may hold nothing but refusals.
        filled |= {"predicted", "score"}
    return {name: expression for name, expression in fields.items() if name in filled}


def _have_plain_answers(rows: list[Row]) -> bool:
    """Whether a column such as `predicted` holds bare labels, which somebody put there to be the answers."""
    cells = [
        from_json(row.values[i])
        for row in rows
        for i in matches(row.header, USUAL["predicted"])
        if "." not in row.header[i]
    ]
    return any(map(as_text, cells)) and not any(isinstance(cell, dict | list) for cell in cells)


def _hidden_columns(fields: dict[str, str], rows: list[Row]) -> Iterator[str]:
    """Those that have the very name of one of the layout's, and other values."""
    for name in ("text", "label", "score"):
        if name in fields and name not in roots(fields[name]):
            pairs = ((row.record.get(name), search(fields[name], row.record)) for row in rows[:20])
            if any(as_text(own) and own not in (given, as_text(given)) and [own] != given for own, given in pairs):
                yield name


def _columns(layout: Layout, fields: dict[str, str], record: dict[str, Any]) -> dict[str, Any]:
    columns = {name: search(expression, record) for name, expression in fields.items()}
    is_refusal = "predicted" in columns and holds(layout.is_refusal, record | columns)
    return columns | {"predicted": None} if is_refusal else columns


@lru_cache(maxsize=256)
def _kept(header: tuple[str, ...], fields: tuple[str, ...], predicted: str) -> list[int]:
    # Lex calls its answer `intent`, which would otherwise pass for the true label.
    replaced = [*roots(predicted), *(name for field in fields for name in USUAL.get(field, (field,)))]
    return sorted(set(range(len(header))) - set(matches(header, replaced)))


def _with_questions(layout: Layout, first: list[Row], say: Say) -> tuple[Layout, dict[str, str]]:
    """The layout for the only question, or for that with a label's usual name, and a column for each other one."""
    if not layout.questions:
        return layout, {}
    pattern = re.compile(layout.questions, re.IGNORECASE)
    found = {name: match[1] for row in first for name in row.header if (match := pattern.fullmatch(name.strip()))}
    questions = sorted(set(found.values()))
    labels = {question: layout.label.replace("<question>", question) for question in questions}
    chosen = questions if len(questions) == 1 else [questions[i] for i in matches(questions, USUAL_LABEL)]
    filled: dict[str, Any] = {
        name: expression.replace("<question>", chosen[0]) if len(chosen) == 1 else ""
        for name, expression in vars(layout).items()
        if "<question>" in expression
    }
    others = {question: labels[question] for question in questions if [question] != chosen}
    if others and len(chosen) == 1:
        say(f"the labels are those of {chosen[0]!r}, unless `label` names {' or '.join(map(repr, others))}")
    # Named by its path, as `topic.responses`, a question still gives only what was submitted.
    return replace(layout, **filled), others | {name: labels[each] for name, each in found.items() if "." in name}

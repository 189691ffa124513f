"""Files for people to label, written and read back. The monitor's audits and `certify`'s rounds are both such files."""

import io
import json
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from calibrant.data.corpus import Example
from calibrant.data.labels import label_key
from calibrant.data.predictions.table import ANSWER_LIKE, Answer
from calibrant.data.tables.own import PICKED_BECAUSE, is_picked
from calibrant.deploy.runtime.predictor import Predictor
from calibrant.errors import InputError
from calibrant.files.columns import ROW_KEY, TRUE_LABEL, USUAL_TEXT, Column, matches, text_columns
from calibrant.files.spreadsheet import as_typed, write_csv
from calibrant.files.table import read_table, tables_in
from calibrant.hashing import key_of
from calibrant.monitoring.times import NO_TIME, read_time
from calibrant.text import same_text

AUDIT, WORTH_LABELLING = "audit.csv", "worth-labelling.csv"
# What a round of `certify` drew. It is JSON, under an ending that no reader of tables takes.
RECORD = "draw.record"
_TIME, _LABEL, _PAIR = "time", "label", "text_pair"
# A column of the logs with such a name would be taken for one of the file's own, so it gets a prefix.
_RESERVED = (*USUAL_TEXT, *ANSWER_LIKE, _PAIR, _TIME, ROW_KEY, PICKED_BECAUSE, "answer")
# What a spreadsheet may turn into a number or a date, and save in another form.
_VALUE = re.compile(r"(?=.*\d)[\W\d]*((e|[ap]m|(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[a-z]*)[\W\d]*)?")


class LoggedMessage(Protocol):
    """What a file to label shows of a message. `other` has the logs' other columns."""

    @property
    def key(self) -> str: ...
    @property
    def time(self) -> int: ...
    @property
    def answer(self) -> Answer: ...
    @property
    def other(self) -> Mapping[str, Any]: ...


class FilledRow(NamedTuple):
    """A row as it came back. `key` is None in a file without keys, as release 0.2 wrote, and `label` may be empty."""

    key: str | None
    time: int
    example: Example
    label: str
    place: str


def check_new_folder(folder: Path, logs: Path) -> None:
    """Raises InputError unless rows to label can be written there without touching the logs or anyone's labels."""
    if folder.is_file() or folder.is_relative_to(logs):
        raise InputError(f"{folder} is a file or among the logs; give --to-label another folder")
    if any((folder / name).exists() for name in (AUDIT, WORTH_LABELLING, RECORD)):
        raise InputError(f"{folder} already has rows to label; give --to-label a new folder")


def write_sheets(
    folder: Path, audited: Sequence[LoggedMessage], picked: Sequence[tuple[LoggedMessage, str]], predictor: Predictor
) -> list[str]:
    """Writes a random sample, and other rows that were each picked for a reason. Returns a line about each file."""
    sheets = {AUDIT: [(message, "") for message in audited], WORTH_LABELLING: picked}
    return [write_sheet(folder / name, rows, predictor) for name, rows in sheets.items() if rows]


def write_sheet(path: Path, rows: Sequence[tuple[LoggedMessage, str]], predictor: Predictor) -> str:
    """Rows with a reason are no sample of the traffic. The file holds messages, so only its owner can read it."""
    has_times = any(message.time != NO_TIME for message, _ in rows)
    lines = [_line(message, reason, predictor, has_times) for message, reason in rows]
    header = list(dict.fromkeys(name for line in lines for name in line))
    text = io.StringIO(newline="")
    write_csv(text, [header, *([line.get(name) for name in header] for line in lines)])
    # Excel reads UTF-8 only after a byte-order mark.
    write_privately(path, text.getvalue().encode("utf-8-sig", "replace"))
    return f"Wrote {len(rows):,} rows to label in {path}"


def write_privately(path: Path, content: bytes) -> None:
    """Whole or not at all, and readable by its owner alone."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as draft:
        draft.write(content)
    Path(draft.name).replace(path)


def _line(message: LoggedMessage, reason: str, predictor: Predictor, has_times: bool) -> dict[str, object]:
    """A message under the names by which `run` and `predict` find its columns."""
    time = "" if message.time == NO_TIME else datetime.fromtimestamp(message.time, UTC).isoformat()
    line: dict[str, object] = {_TIME: time} if has_times else {}
    line |= dict(zip(("text", _PAIR), message.answer.example, strict=False))
    line |= predictor.answerer.cells(message.answer) | {_LABEL: "", ROW_KEY: message.key}
    line |= {PICKED_BECAUSE: reason} if reason else {}
    for name, value in message.other.items():
        while name in line or matches([name], _RESERVED):
            name = f"log_{name}"
        line[name] = json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value
    return line


def read_audit(path: Path, predictor: Predictor, say: Callable[[str], None]) -> list[FilledRow]:
    """The rows of random samples, as far as each was labelled. One that was skipped has an empty label."""
    sheets = []
    for file in tables_in(path):
        if is_picked(file, None, None):
            say(f"{file.name} was not drawn at random, so it measures nothing; add its rows to the training data.")
        else:
            sheets.append(read_sheet(file, predictor, say))
    merged = merge_copies(sheets)
    reached = {each for rows in sheets for each in _identities(rows)[: _labelled_length(rows)]}
    found = [row for identity, row in merged.items() if identity in reached]
    if skipped := [row.place for row in found if not row.label]:
        say(f"warning: {len(skipped):,} row(s) were skipped, such as {skipped[0]}; label them, or they count as wrong.")
    return found


def _labelled_length(rows: Sequence[FilledRow]) -> int:
    return max((number for number, row in enumerate(rows, 1) if row.label), default=0)


def read_sheet(file: Path, predictor: Predictor, say: Callable[[str], None]) -> list[FilledRow]:
    """Every row of one file, in its order, with its texts as they were before a spreadsheet had to be kept safe."""
    others = {"label": TRUE_LABEL, _PAIR: (_PAIR,), _TIME: (_TIME,), ROW_KEY: (ROW_KEY,)}
    wanted = [*text_columns(None), Column("label", (_LABEL,)), *(Column(*each, False) for each in others.items())]
    rows = []
    for record in read_table(file, wanted, None, say):
        text, label, truth, pair, time, key = (as_typed(cell).strip() for cell in record.cells)
        place = f"{file.parent.name}/{file.name}, {record.place}"
        if not matches(record.header, [ROW_KEY]):
            label = truth if matches(record.header, TRUE_LABEL) else _own_label(label, record.header, predictor, file)
        # A row with a key has its time in the logs, whatever a spreadsheet made of the cell.
        seconds = {*read_time(time, UTC)} - {NO_TIME} if time else {NO_TIME}
        if len(seconds) != 1 and not key:
            raise InputError(f"{place}: cannot read the time {time[:40]!r}; keep it as {AUDIT} had it")
        example = (text, pair) if predictor.manifest.takes_pairs else (text,)
        when = seconds.pop() if len(seconds) == 1 else NO_TIME
        rows.append(FilledRow(key or None, when, example, label, place))
    return rows


def _own_label(label: str, header: Sequence[str], predictor: Predictor, file: Path) -> str:
    """In a vendor's log, `label` may be its answer. It is the truth only beside another column that has the answer."""
    table = predictor.manifest.table
    if table and table.predicted and matches([table.predicted], [_LABEL]) and not matches(header, ["predicted"]):
        raise InputError(
            f"in {file}, the column `label` may be the classifier's own answer; call the column of true labels "
            f"`true_label`, or fill in an {AUDIT} from --to-label"
        )
    return label


def merge_copies(sheets: Sequence[Sequence[FilledRow]]) -> dict[object, FilledRow]:
    """Each row once, by its key, however many files hold it. Raises InputError for a row with two labels."""
    merged: dict[object, FilledRow] = {}
    for rows in sheets:
        for identity, row in zip(_identities(rows), rows, strict=True):
            first = merged.setdefault(identity, row)
            if not first.label:
                merged[identity] = row
            elif row.label and label_key(row.label) != label_key(first.label):
                raise InputError(f"{first.place} and {row.place} give one row two labels; keep only the right one")
    return merged


def _identities(rows: Sequence[FilledRow]) -> list[object]:
    """Without keys or times, only the texts of the whole file tell a copy of it from another sample."""
    whole, seen = key_of(sorted(row.example for row in rows)), Counter[object]()
    identities: list[object] = []
    for row in rows:
        seen[message := (row.example, whole if row.time == NO_TIME else row.time)] += 1
        identities.append(row.key or (message, seen[message]))
    return identities


def is_as_written(written: Example, saved: Example) -> bool:
    """Whether texts came back unedited, but for what a spreadsheet does to numbers, dates and rare characters."""

    def is_same(before: str, after: str) -> bool:
        if same_text(before) == same_text(after):
            return True
        if _VALUE.fullmatch(same_text(before)):
            return bool(_VALUE.fullmatch(same_text(after)))
        # An encoding that lacks a character saves question marks in its place.
        return "?" in after and _in_ascii(before) == _in_ascii(after)

    return all(map(is_same, written, saved))


def _in_ascii(text: str) -> str:
    return same_text(re.sub(r"[^\x00-\x7f]|\?", "", text))

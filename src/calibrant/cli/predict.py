"""`calibrant predict`. It holds one batch at a time."""

import json
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, fields
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import calibrant
from calibrant.cli.output import note
from calibrant.deploy.runtime.answerers import TableOptions
from calibrant.deploy.runtime.manifest import EXAMPLES
from calibrant.deploy.runtime.predictor import Prediction
from calibrant.errors import InputError
from calibrant.files.spreadsheet import write_csv
from calibrant.files.table import tables_in
from calibrant.hashing import file_digest, key_of
from calibrant.storage.files import cache_file, replacing_privately

_ANSWER = [field.name for field in fields(Prediction) if field.name != "nearest"]
# In a CSV file, these follow the nearest example.
_LAST = ["in_scope", "options", "certified", "unreadable", "export", "down"]


def predict(arguments: Namespace) -> None:
    out = arguments.out
    if out and (not out.parent.is_dir() or out.suffix.lower() not in (".csv", ".jsonl")):
        raise InputError(f"cannot write {out}; give --out a new .csv or .jsonl file in a folder that exists")
    form = arguments.format or ("jsonl" if out and out.suffix.lower() == ".jsonl" else "csv")
    if out is None:
        _write(sys.stdout, _predictions(arguments), form)
        return
    # A table in a zip has that file among its parents.
    inputs = [next(filter(Path.exists, (table, *table.parents))) for table in tables_in(arguments.file)]
    existed = out.exists()
    if any(map(out.is_relative_to, (arguments.file, arguments.folder))) or (existed and any(map(out.samefile, inputs))):
        raise InputError(f"cannot write {out}, which is an input or in an input's folder; give --out another place")
    if existed and out.stat().st_size and not _is_ours(out):
        raise InputError(f"{out} is not as this command would have left it; remove it, or give --out another name")
    # Excel reads UTF-8 only after a byte-order mark.
    with (
        replacing_privately(out, [*inputs, *arguments.folder.glob(EXAMPLES)]) as draft,
        draft.open("w", encoding="utf-8-sig" if form == "csv" else "utf-8", newline="") as file,
    ):
        _write(file, _predictions(arguments), form)
    with suppress(OSError, RuntimeError):
        _receipt(out).write_text(file_digest(out))
    note(f"Replaced {out}" if existed else f"Wrote {out}")


def _is_ours(path: Path) -> bool:
    """A label that was corrected adds no column, so only the digest of what was written here tells."""
    with suppress(OSError, RuntimeError):
        return _receipt(path).read_text() == file_digest(path)
    return False


def _receipt(path: Path) -> Path:
    return cache_file(f"predicted-{key_of(str(path))}")


def _kept(arguments: Namespace) -> list[str]:
    """The columns of --keep, under another name if the answer has a column of that one."""
    # Of the names that begin with "down", such as "downloads", only that one is ours.
    ours = (*(name for name in _ANSWER if name != "down"), "text", "nearest")
    return [f"given_{name}" if name.startswith(ours) or name == "down" else name for name in arguments.keep]


def _predictions(arguments: Namespace) -> Iterator[dict[str, Any]]:
    options = TableOptions(
        arguments.text, arguments.keep, arguments.encoding, arguments.predicted, arguments.score, note, arguments.where
    )
    kept = _kept(arguments)
    with warnings.catch_warnings(record=True, action="once", category=UserWarning) as heard:
        predictor = calibrant.load(arguments.folder, arguments.model)
        if (rule := predictor.manifest.thresholds) and rule.max_error is None:
            note("warning: this export's threshold is uncertified, so no error bound is promised")
        for row, prediction in predictor.predict_file(arguments.file, options):
            texts = dict(zip(("text", "text_pair"), row.example, strict=False))
            yield dict(zip(kept, row.kept, strict=True)) | texts | asdict(prediction)
    note(*dict.fromkeys(f"warning: {each.message}" for each in heard or () if each.category is UserWarning))


def _write(file: TextIO, rows: Iterator[dict[str, Any]], form: str) -> None:
    if form == "jsonl":
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        return
    first = list(islice(rows, 1))
    leading = [name for name in (first[0] if first else ["text", *_ANSWER]) if name not in ("nearest", *_LAST)]
    columns = [*leading, "nearest_label", "nearest_text", *_LAST]
    write_csv(file, chain([columns], ([flat.get(name) for name in columns] for flat in map(_flat, chain(first, rows)))))


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    nearest = {f"nearest_{key}": value for each in row["nearest"][:1] for key, value in each.items()}
    return row | nearest | {"options": " | ".join(row["options"])}

"""`calibrant predict`. It holds one batch at a time."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain, islice
from typing import Any, TextIO

import calibrant
from calibrant.cli.output import note, write_csv
from calibrant.errors import InputError
from calibrant.files.columns import Column, text_columns
from calibrant.files.table import read_table
from calibrant.storage.files import replacing

_BATCH = 1024
_ANSWER = ("label", "confidence", "distance", "decision")


def predict(arguments: Namespace) -> None:
    out = arguments.out
    if out and (out == arguments.file or not out.parent.is_dir() or out.suffix.lower() not in (".csv", ".jsonl")):
        raise InputError(f"cannot write {out}; give --out a new .csv or .jsonl file in a folder that exists")
    form = arguments.format or ("jsonl" if out and out.suffix.lower() == ".jsonl" else "csv")
    rows = _predictions(arguments)
    if out is None:
        _write(sys.stdout, rows, form)
        return
    # Excel reads UTF-8 only after a byte-order mark.
    with (
        replacing(out) as draft,
        draft.open("w", encoding="utf-8-sig" if form == "csv" else "utf-8", newline="") as file,
    ):
        _write(file, rows, form)
    note(f"Wrote {out}")


def _predictions(arguments: Namespace) -> Iterator[dict[str, Any]]:
    predictor = calibrant.load(arguments.folder, arguments.model)
    texts = text_columns(arguments.text)
    # Under another name if the answer has a column of that one.
    kept = [f"given_{name}" if name.startswith((*_ANSWER, "text", "nearest")) else name for name in arguments.keep]
    wanted = [*texts, *(Column("--keep", (name,)) for name in arguments.keep)]
    records = read_table(arguments.file, wanted, arguments.encoding, note)
    while batch := list(islice(records, _BATCH)):
        examples = [record.cells[: len(texts)] for record in batch]
        for record, example, prediction in zip(batch, examples, predictor.predict(examples), strict=True):
            given = dict(zip(kept, record.cells[len(texts) :], strict=True))
            yield given | dict(zip(("text", "text_pair"), example, strict=False)) | asdict(prediction)


def _write(file: TextIO, rows: Iterator[dict[str, Any]], form: str) -> None:
    if form == "jsonl":
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        return
    first = list(islice(rows, 1))
    columns = [name for name in first[0] if name != "nearest"] if first else ["text", *_ANSWER]
    lines = (
        [
            *(row[name] for name in columns),
            *(row["nearest"][0][key] if row["nearest"] else None for key in ("label", "text")),
        ]
        for row in chain(first, rows)
    )
    write_csv(file, chain([[*columns, "nearest_label", "nearest_text"]], lines))

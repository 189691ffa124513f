"""`calibrant predict`. It holds one batch at a time."""

import json
import shutil
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict, fields
from itertools import chain, islice
from typing import Any, TextIO

import calibrant
from calibrant.cli.output import note
from calibrant.deploy.predictor import Prediction
from calibrant.deploy.streaming import predict_file
from calibrant.errors import InputError
from calibrant.files.spreadsheet import write_csv
from calibrant.storage.files import replacing

_ANSWER = [field.name for field in fields(Prediction) if field.name != "nearest"]
# In a CSV file, these follow the nearest example.
_LAST = ["in_scope", "options", "certified"]


def predict(arguments: Namespace) -> None:
    out = arguments.out
    if out and (out == arguments.file or not out.parent.is_dir() or out.suffix.lower() not in (".csv", ".jsonl")):
        raise InputError(f"cannot write {out}; give --out a new .csv or .jsonl file in a folder that exists")
    form = arguments.format or ("jsonl" if out and out.suffix.lower() == ".jsonl" else "csv")
    if out is None:
        _write(sys.stdout, _predictions(arguments), form)
        return
    existed = out.exists()
    # Excel reads UTF-8 only after a byte-order mark.
    with (
        replacing(out) as draft,
        draft.open("w", encoding="utf-8-sig" if form == "csv" else "utf-8", newline="") as file,
    ):
        if existed:
            shutil.copymode(out, draft)
        _write(file, _predictions(arguments), form)
    note(f"Replaced {out}" if existed else f"Wrote {out}")


def _predictions(arguments: Namespace) -> Iterator[dict[str, Any]]:
    predictor = calibrant.load(arguments.folder, arguments.model)
    if (certificate := predictor.manifest.thresholds) and not certificate.certified:
        note("warning: this export's threshold is uncertified, so no error bound is promised")
    # Under another name if the answer has a column of that one.
    kept = [f"given_{name}" if name.startswith((*_ANSWER, "text", "nearest")) else name for name in arguments.keep]
    reading = {name: getattr(arguments, name) for name in ("text", "keep", "encoding", "predicted", "score")}
    with warnings.catch_warnings(record=True, action="once", category=UserWarning) as heard:
        for example, cells, prediction in predict_file(predictor, arguments.file, say=note, **reading):
            texts = dict(zip(("text", "text_pair"), example, strict=False))
            yield dict(zip(kept, cells, strict=True)) | texts | asdict(prediction)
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

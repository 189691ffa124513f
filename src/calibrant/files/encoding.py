"""Which encoding a text file has."""

import codecs
from pathlib import Path

from calibrant.errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BLOCK = 2**20


def encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(4096)
    if head.startswith((b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise InputError(
            f"{path} is a workbook, Parquet or compressed file, not text; correct its extension, or save it as CSV"
        )
    declared = next((encoding for mark, encoding in _MARKS if head.startswith(mark)), None)
    if declared is None and head.count(0) > len(head) / 8:
        declared = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    line, had_accents = _first_fault(path, declared or "utf-8-sig")
    if line is None:
        return declared or "utf-8-sig"
    # Valid UTF-8 beyond ASCII before the fault means a mixed file, which Windows-1252 would garble.
    if declared is None and not had_accents and _first_fault(path, "cp1252")[0] is None:
        return "cp1252"
    raise InputError(f"{path}, line {line}: this is not valid {declared or 'UTF-8'} text; save the file as UTF-8")


def _first_fault(path: Path, encoding: str) -> tuple[int | None, bool]:
    """The first line that does not decode, and whether anything beyond ASCII decoded before it."""
    decoder, line, beyond_ascii = codecs.getincrementaldecoder(encoding)(), 1, False
    with path.open("rb") as file:
        while True:
            block = file.read(_BLOCK)
            try:
                text = decoder.decode(block, final=not block)
            except UnicodeDecodeError as error:
                good = error.object[: error.start]
                return line + good.count(b"\n"), beyond_ascii or not good.isascii()
            if not block:
                return None, beyond_ascii
            line, beyond_ascii = line + text.count("\n"), beyond_ascii or not text.isascii()

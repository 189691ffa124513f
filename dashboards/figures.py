"""A report's charts as PDF and PNG, and its tables as LaTeX and Markdown."""

import hashlib
import json
import logging
import re
from pathlib import Path

from calibrant.dashboards.blocks import Report
from calibrant.dashboards.charts import fitted_to
from calibrant.dashboards.markup import latex_table, markdown_table
from calibrant.dashboards.study import SWEEP
from calibrant.errors import InputError
from calibrant.hashing import key_of
from calibrant.storage.files import replacing_privately

# A paper has no room for a diagram of every noise level. A sweep's figure is drawn for each all the same.
_SHIFTS_DRAWN = ("test", "traffic")


def check_folder(folder: Path) -> None:
    """Refuses a folder that cannot be one, before any work is done for it."""
    if (found := next(path for path in (folder, *folder.parents) if path.exists())).is_file():
        raise InputError(f"{found} is a file; give --figures a folder")


def write_figures(folder: Path, report: Report, *sources: Path) -> int:
    """Returns the number of files. They replace only unedited ones of ours, and are no more readable than `sources`."""
    import vl_convert

    written: dict[str, bytes] = {}
    for block in report.blocks():
        for key, rows in block.groups().items():
            name = "_".join(map(_file_safe, (block.about.name, *key)))
            is_drawn = block.about.name.startswith(SWEEP) or rows[0].get("eval_set", "test") in _SHIFTS_DRAWN
            if block.kind == "chart" and is_drawn:
                spec = json.dumps(fitted_to(block.spec, rows) | {"data": {"values": rows}})
                written[f"{name}.pdf"] = vl_convert.vegalite_to_pdf(spec, allowed_base_urls=[])
                written[f"{name}.png"] = vl_convert.vegalite_to_png(spec, ppi=200, allowed_base_urls=[])
            elif block.kind == "table":
                columns = [column for column in block.columns if any(row.get(column) for row in rows)]
                lines = [columns, *([row.get(column, "") for column in columns] for row in rows)]
                notes = list(dict.fromkeys(note for row in rows for note in row.get("notes", ())))
                written[f"{name}.tex"] = latex_table(lines, notes).encode()
                written[f"{name}.md"] = markdown_table(lines, notes).encode()
    for name, content in written.items():
        if (path := folder / name).exists() and (old := path.read_bytes()) != content and not _is_signed(old, name):
            raise InputError(f"{path} is not as calibrant wrote it; remove it, or give --figures another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in written.items():
            with replacing_privately(folder / name, sources) as draft:
                draft.write_bytes(content + _signature(content, name))
    except OSError as error:
        raise InputError(f"cannot write {folder} ({error.strerror}); give --figures another place") from error
    suites = {_file_safe(key[0]) for block in report.blocks() for key in block.groups() if key}
    if outdated := [
        path.name for path in sorted(folder.iterdir()) if path.name not in written and _is_of(suites, path)
    ]:
        logging.getLogger("calibrant").warning(
            "warning: %d file(s) in %s still show an earlier run, since this one has no such table or figure; remove "
            "them, or use an empty folder: %s", len(outdated), folder, ", ".join(outdated),
        )  # fmt: skip
    return len(written)


def _is_of(suites: set[str], path: Path) -> bool:
    """Whether it is an unedited file of ours, about one of these suites."""
    is_named = any(f"_{suite}_" in f"{path.stem}_" for suite in suites)
    return is_named and path.is_file() and _is_signed(path.read_bytes(), path.name)


def _signature(content: bytes, name: str) -> bytes:
    """A last line that each format's readers pass over, by which a later call knows its own files."""
    comment = "\n<!-- calibrant {} -->\n" if name.endswith(".md") else "% calibrant {}\n"
    return comment.format(hashlib.sha256(content).hexdigest()[:16]).encode()


def _is_signed(content: bytes, name: str) -> bool:
    return content.endswith(_signature(content[: -len(_signature(b"", name))], name))


def _file_safe(name: str) -> str:
    """A name from a suite must not reach another folder, nor collide with one that looks like it."""
    safe = re.sub(r"[^A-Za-z0-9_-]+", "-", name)[:40]
    return safe if safe == name else f"{safe}-{key_of(name)[:6]}"

"""A report as one HTML file that needs no network."""

import json
import re
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any

from calibrant.dashboards.blocks import Block, Report
from calibrant.dashboards.charts import fitted_to
from calibrant.errors import InputError
from calibrant.storage.files import cache_file, replacing_privately, write_whole

_SCRIPTS = ("elements.js", "charts.js", "explorer.js", "blocks.js", "report.js")
_TITLE = b"<title>calibrant report</title>"


def write_page(path: Path, report: Report, *sources: Path) -> None:
    """It replaces only a report, and is no more readable than `sources`."""
    if path.exists() and path.stat().st_size and not (path.is_file() and _TITLE in path.read_bytes()[:1000]):
        raise InputError(f"{path} exists, and is not a report of calibrant's; remove it, or give --out another name")
    with replacing_privately(path, sources) as draft:
        draft.write_text(render_page(report), "utf-8")


def render_page(report: Report) -> str:
    pages = [
        vars(page) | {"sections": [vars(each) | {"blocks": list(map(_packed, each.blocks))} for each in page.sections]}
        for page in report.pages
    ]
    data = json.dumps({"store": report.store, "pages": pages}, separators=(",", ":"), allow_nan=False)
    # With no "<" left in it, nothing in the data can end its element. The script sets it only as text.
    parts = {
        "data": data.replace("<", "\\u003c"),
        "vega": _vega(),
        "style": _asset("report.css"),
        "script": "\n".join(map(_asset, _SCRIPTS)),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], _asset("report.html"))


def _packed(block: Block) -> dict[str, Any]:
    """Rows as lists under their filter values, which takes a fraction of the space of objects."""
    groups = []
    for key, rows in block.groups().items():
        spec = fitted_to(block.spec, rows) if block.spec else None
        fields = [name for name in dict.fromkeys(name for row in rows for name in row) if name not in block.about.by]
        values = [[_shortened(name, row.get(name)) for name in fields] for row in rows]
        groups.append({"key": key, "spec": spec, "fields": fields, "values": values})
    return vars(block.about) | {"kind": block.kind, "sql": block.sql, "columns": block.columns, "groups": groups}


def _shortened(name: str, value: Any) -> Any:
    """A threshold stays whole, since it tells one point from another and goes into a command."""
    return float(f"{value:.6g}") if isinstance(value, float) and name != "accept_at" else value


def _asset(name: str) -> str:
    return files("calibrant.dashboards").joinpath("assets", name).read_text("utf-8")


@cache
def _vega() -> str:
    """Bundling takes seconds, so the result is kept for later runs."""
    with suppress(OSError, RuntimeError):
        if not (kept := cache_file(f"vega-{version('vl-convert-python')}.js")).exists():
            write_whole(kept, _bundled_vega().encode())
        return kept.read_text("utf-8")
    return _bundled_vega()


def _bundled_vega() -> str:
    import vl_convert

    return vl_convert.javascript_bundle(None).replace("</script", "<\\/script")  # type: ignore[arg-type]

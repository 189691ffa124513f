"""A report as one HTML file that needs no network."""

import json
import os
import re
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any

from calibrant.dashboards.blocks import Block, Report
from calibrant.dashboards.charts import fitted_to
from calibrant.storage.files import replacing


def write_page(path: Path, report: Report) -> None:
    with replacing(path) as draft:
        draft.write_text(render_page(report), "utf-8")


def render_page(report: Report) -> str:
    sections = [{"title": section.title, "blocks": list(map(_packed, section.blocks))} for section in report.sections]
    data = json.dumps({"sections": sections, "choices": report.choices}, separators=(",", ":"), allow_nan=False)
    # With no "<" left in it, nothing in the data can end its element. The script sets it only as text.
    parts = {
        "data": data.replace("<", "\\u003c"),
        "vega": _vega(),
        "style": _asset("report.css"),
        "script": _asset("report.js"),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], _asset("report.html"))


def _packed(block: Block) -> dict[str, Any]:
    """Rows as lists under their filter values, which takes a fraction of the space of objects."""
    groups = []
    for key, group in block.groups().items():
        spec, rows = fitted_to(block.spec, group) if block.kind == "chart" else (None, group)
        fields = [name for name in dict.fromkeys(name for row in rows for name in row) if name not in block.by]
        values = [[float(f"{v:.6g}") if isinstance(v, float) else v for v in map(row.get, fields)] for row in rows]
        groups.append({"key": key, "spec": spec, "fields": fields, "values": values})
    return {name: value for name, value in vars(block).items() if name not in ("rows", "spec")} | {"groups": groups}


def _asset(name: str) -> str:
    return files("calibrant.dashboards").joinpath("assets", name).read_text("utf-8")


@cache
def _vega() -> str:
    """Bundling takes seconds, so the result is kept for later runs."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    # A scheduler's user may have no home, or none that it can write to.
    with suppress(OSError, RuntimeError):
        kept = home.expanduser() / "calibrant" / f"vega-{version('vl-convert-python')}.js"
        if not kept.exists():
            kept.parent.mkdir(parents=True, exist_ok=True)
            with replacing(kept) as draft:
                draft.write_text(_bundled_vega(), "utf-8")
        return kept.read_text("utf-8")
    return _bundled_vega()


def _bundled_vega() -> str:
    import vl_convert

    return vl_convert.javascript_bundle(None).replace("</script", "<\\/script")  # type: ignore[arg-type]

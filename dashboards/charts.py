"""Vega-Lite specifications, and the colours that methods keep throughout."""

import json
import zlib
from typing import Any

from calibrant.dashboards.blocks import Row

Spec = dict[str, Any]

# Okabe and Ito's colours, then Tol's: both were designed for colour-blind readers.
_COLOURS = {
    "uncalibrated": "#777777",
    "ts": "#E69F00",
    "dac": "#0072B2",
    "dac_plus": "#009E73",
    "ts_ece": "#D55E00",
    "ts_ece_traffic": "#CC79A7",
    "ts_dac": "#56B4E9",
    "density_ts": "#332288",
    "platt": "#999933",
    "isotonic": "#882255",
}
_SPARE = ("#44AA99", "#AA4499", "#CC6677", "#117733", "#DDCC77", "#88CCEE", "#661100")
_WIDTH, _HEIGHT, _PANEL = 420, 240, 170
_CONFIG = {
    "font": "sans-serif",
    "view": {"stroke": None},
    "axis": {"labelFontSize": 11, "titleFontSize": 12, "titleFontWeight": "normal", "gridColor": "#eeeeee"},
    "legend": {"orient": "bottom", "columns": 2, "direction": "vertical", "labelLimit": 220, "title": None},
    "header": {"labelFontSize": 12, "labelFontWeight": "bold", "labelLimit": 200, "title": None},
}
_BY_METHOD = {"field": "method", "type": "nominal"}


def fitted_to(spec: Spec, rows: list[Row]) -> tuple[Spec, list[Row]]:
    """Gives these rows' methods their colours, and dashes to the part of a series that colour does not show."""
    if "method" not in rows[0]:
        return spec, rows
    # An option in brackets does not make another method.
    families = [row["method"].partition("(")[0] for row in rows]
    rows = [
        row | {"method": family, "variant": row["series"].removeprefix(family).strip(" ()") or " plain"}
        for row, family in zip(rows, families, strict=True)
    ]
    methods = [name for name in dict.fromkeys([*_COLOURS, *sorted(families)]) if name in families]
    colours = [_COLOURS.get(name) or _SPARE[zlib.crc32(name.encode()) % len(_SPARE)] for name in methods]
    has_variants = len({row["variant"] for row in rows}) > 1

    def finish(part: Spec) -> Spec:
        if part.get("field") == "method":
            return part | {"scale": {"domain": methods, "range": colours}}
        if isinstance(part.get("strokeDash"), dict) and not has_variants:
            del part["strokeDash"]
        return part

    return json.loads(json.dumps(spec), object_hook=finish), rows


def share(field: str, title: str, **scale: Any) -> Spec:
    return {
        "field": field,
        "type": "quantitative",
        "title": title,
        "axis": {"format": "~%", "tickCount": 5},
        "scale": scale,
    }


def number(field: str, title: str, **axis: Any) -> Spec:
    return {"field": field, "type": "quantitative", "title": title, "axis": axis, "scale": {"zero": False}}


def lines(x: Spec, y: Spec, *, points: bool = False, panels: str | None = None, under: Spec | None = None) -> Spec:
    """A line for each series: the method's colour, dashed by its variant."""
    shared = {"x": x, "y": y, "color": _BY_METHOD, "detail": {"field": "series"}}
    dashes = {"field": "variant", "type": "nominal", "legend": {"symbolType": "stroke", "symbolSize": 400}}
    layers: list[Spec] = [{"mark": {"type": "line", "clip": True}, "encoding": shared | {"strokeDash": dashes}}]
    dots = {"type": "circle", "size": 40, "opacity": 1 if points else 0}
    layers.append({"mark": dots, "encoding": shared | {"tooltip": _tooltip("series", x, y)}})
    return _framed({"layer": [*([under] if under else []), *layers]}, panels)


def grey_line(x: Spec, y: Spec, detail: str) -> Spec:
    mark = {"type": "line", "color": "#dddddd", "strokeWidth": 7, "clip": True}
    return {"mark": mark, "encoding": {"x": x, "y": y | {"aggregate": "mean"}, "detail": {"field": detail}}}


def variants_of_dac(x: Spec, y: Spec, field: str, panels: str | None = None) -> Spec:
    """All in DAC's colour, so the shape tells them apart."""
    kind, colour = {"field": field, "type": "nominal"}, _COLOURS["dac"]
    dots = {"x": x, "y": y, "shape": kind, "tooltip": _tooltip(field, x, y)}
    layers = [
        {"mark": {"type": "line", "color": colour, "strokeWidth": 1}, "encoding": {"x": x, "y": y, "detail": kind}},
        {"mark": {"type": "point", "color": colour, "size": 70, "opacity": 1}, "encoding": dots},
    ]
    return _framed({"layer": layers}, panels)


def reliability() -> Spec:
    x = share("confidence", "Stated confidence", domain=[0, 1])
    y = share("accuracy", "Share right, or share of rows", domain=[0, 1])
    colour = _BY_METHOD | {"legend": None}
    histogram = {
        "x": x | {"field": "bin_low"},
        "x2": {"field": "bin_high"},
        "y": y | {"field": "share"},
        "y2": {"datum": 0},
    }
    diagonal = {"x": {"datum": 0}, "y": {"datum": 0}, "x2": {"datum": 1}, "y2": {"datum": 1}}
    tooltip = [*_tooltip("series", x, y | {"title": "Share right"}), {"field": "n", "title": "Rows"}]
    layers = [
        {"mark": {"type": "bar", "opacity": 0.25, "stroke": "white"}, "encoding": histogram | {"color": colour}},
        {"mark": {"type": "rule", "color": "#bbbbbb", "strokeDash": [4, 3]}, "encoding": diagonal},
        {"mark": {"type": "line", "point": True}, "encoding": {"x": x, "y": y, "color": colour, "tooltip": tooltip}},
    ]
    spec = _framed({"layer": layers}, "series", _PANEL, _PANEL)
    spec["facet"]["sort"] = {"field": "position", "op": "min"}
    return spec | {"columns": 4}


def front() -> Spec:
    x, y = share("ece", "ECE on calibration rows", zero=False), share("missed", "1 – PRAUC", zero=False)
    position = {"x": x, "y": y, "tooltip": [{"field": "phi", "title": "φ", "format": ".3g"}, *_tooltip("series", x, y)]}
    colour = {"condition": {"test": "datum.on_front", "value": _COLOURS["dac"]}, "value": "#cccccc"}
    ring = {"type": "point", "size": 220, "color": "black", "strokeWidth": 2, "opacity": 1}
    layers = [
        {"mark": {"type": "circle", "size": 18}, "encoding": position | {"color": colour}},
        {"transform": [{"filter": "datum.chosen"}], "mark": ring, "encoding": position},
    ]
    return _framed({"layer": layers}, "series") | {"resolve": {"scale": {"x": "independent", "y": "independent"}}}


def _framed(spec: Spec, panels: str | None, width: int = 260, height: int = 200) -> Spec:
    if panels is None:
        return spec | {"width": _WIDTH, "height": _HEIGHT, "config": _CONFIG}
    facet, inner = {"field": panels, "type": "nominal"}, spec | {"width": width, "height": height}
    axes = {"axis": {"x": "independent", "y": "independent"}, "scale": {"x": "independent"}}
    return {"facet": facet, "spec": inner, "columns": 3, "resolve": axes, "config": _CONFIG}


def _tooltip(name: str, *axes: Spec) -> list[Spec]:
    formats = [{"format": ".1%"} if axis["axis"].get("format") == "~%" else {} for axis in axes]
    shown = [{key: axis[key] for key in ("field", "type", "title")} for axis in axes]
    return [{"field": name}, *(axis | form for axis, form in zip(shown, formats, strict=True))]

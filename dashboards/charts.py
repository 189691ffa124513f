"""Vega-Lite specifications that compare methods, and the colours that methods keep throughout."""

import json
from itertools import cycle
from typing import Any

from calibrant.dashboards.blocks import Row

Spec = dict[str, Any]

# These stay apart under each kind of colour blindness, which a test simulates. Shapes say the same again.
COLOURS = {
    "uncalibrated": "#999999",
    "ts": "#E69F00",
    "dac": "#0072B2",
    "dac_plus": "#000000",
    "platt": "#882255",
    "isotonic": "#CC3311",
    "ts_dac": "#88CCEE",
    "ts_ece": "#DDCC77",
    "density_ts": "#332288",
    "ts_ece_traffic": "#785EF0",
}
_SPARE = ("#EE3377", "#661100", "#6699CC", "#117733", "#999933", "#44AA99")
_SHAPES = ("circle", "square", "triangle-up", "diamond", "cross", "triangle-down", "triangle-right", "triangle-left")
WIDTH, _HEIGHT, _PANEL = 420, 240, 170
_CONFIG = {
    "font": "sans-serif",
    "view": {"stroke": None},
    "axis": {"labelFontSize": 11, "titleFontSize": 12, "titleFontWeight": "normal", "gridColor": "#eeeeee"},
    "legend": {"orient": "bottom", "columns": 2, "direction": "vertical", "labelLimit": 220, "title": None},
    "header": {"labelFontSize": 12, "labelFontWeight": "bold", "labelLimit": 200, "title": None},
}
_BY_METHOD = {"field": "method", "type": "nominal"}
POINT = {"type": "point", "filled": True, "size": 50, "opacity": 1}


def fitted_to(spec: Spec, rows: list[Row]) -> tuple[Spec, list[Row]]:
    """Gives these rows' methods their colours and shapes, and dashes to the part of a series that those do not show."""
    if "method" not in rows[0]:
        return spec, rows
    # An option in brackets does not make another method.
    families = [row["method"].partition("(")[0] for row in rows]
    rows = [
        row | {"method": family, "variant": row["series"].removeprefix(family).strip(" ()") or " plain"}
        for row, family in zip(rows, families, strict=True)
    ]
    methods = [name for name in dict.fromkeys([*COLOURS, *sorted(families)]) if name in families]
    spare = cycle(_SPARE)
    colours = [COLOURS.get(name) or next(spare) for name in methods]
    places = [[*COLOURS, *methods].index(name) for name in methods]
    ranges = {"color": colours, "shape": [_SHAPES[place % len(_SHAPES)] for place in places]}
    has_variants = len({row["variant"] for row in rows}) > 1

    def finish(part: Spec) -> Spec:
        for channel, values in ranges.items():
            if isinstance(part.get(channel), dict) and part[channel].get("field") == "method":
                part[channel]["scale"] = {"domain": methods, "range": values}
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


def moment(field: str, title: str) -> Spec:
    return {"field": field, "type": "temporal", "title": title, "axis": {"tickCount": 3}, "scale": {"type": "utc"}}


def lines(x: Spec, y: Spec, *, marked_every: int = 1, panels: str | None = None, under: Spec | None = None) -> Spec:
    """A line for each series: the method's colour and shape, dashed by its variant."""
    shared = {"x": x, "y": y, "color": _BY_METHOD, "detail": {"field": "series"}}
    dashes = {"field": "variant", "type": "nominal", "legend": {"symbolType": "stroke", "symbolSize": 400}}
    line = {"mark": {"type": "line", "clip": True}, "encoding": shared | {"strokeDash": dashes}}
    # The unmarked points are there too, for the pointer to find.
    shown = {"condition": {"test": f"datum.place % {marked_every} == 0", "value": 1}, "value": 0}
    marks = {
        "transform": [{"window": [{"op": "row_number", "as": "place"}], "groupby": ["series"]}],
        "mark": POINT,
        "encoding": shared | {"shape": _BY_METHOD, "opacity": shown, "tooltip": tooltip_of("series", x, y)},
    }
    return framed({"layer": [*([under] if under else []), line, marks]}, panels)


def dots_by_shift() -> Spec:
    x = share("value", "Percent")
    rows: Spec = {
        "field": "rows_of",
        "type": "nominal",
        "title": None,
        "sort": None,
        "axis": {"labelLimit": 90, "grid": True},
    }
    shared = {
        "y": rows | {"axis": rows["axis"] | {"tickBand": "extent"}},
        "yOffset": {"field": "series"},
        "color": _BY_METHOD,
    }
    ends = [x | {"field": "low", "title": "From"}, x | {"field": "high", "title": "To"}]
    tooltip = [{"field": "rows_of", "title": "Rows"}, *tooltip_of("series", x, *ends)]
    layers = [
        {"mark": "rule", "encoding": shared | {"x": x | {"field": "low"}, "x2": {"field": "high"}}},
        {"mark": POINT, "encoding": shared | {"x": x, "shape": _BY_METHOD, "tooltip": tooltip}},
    ]
    spec = framed({"layer": layers}, "figure", WIDTH)
    spec["spec"]["height"] = {"step": 9, "for": "offset"}
    return spec


def grey_line(x: Spec, y: Spec, detail: str) -> Spec:
    mark = {"type": "line", "color": "#dddddd", "strokeWidth": 7, "clip": True}
    return {"mark": mark, "encoding": {"x": x, "y": y | {"aggregate": "mean"}, "detail": {"field": detail}}}


def variants_of_dac(x: Spec, y: Spec, field: str, panels: str | None = None) -> Spec:
    """All in DAC's colour, so the shape tells them apart."""
    kind, colour = {"field": field, "type": "nominal"}, COLOURS["dac"]
    dots = {"x": x, "y": y, "shape": kind, "tooltip": tooltip_of(field, x, y)}
    layers = [
        {"mark": {"type": "line", "color": colour, "strokeWidth": 1}, "encoding": {"x": x, "y": y, "detail": kind}},
        {"mark": {"type": "point", "color": colour, "size": 70, "opacity": 1}, "encoding": dots},
    ]
    return framed({"layer": layers}, panels)


def reliability() -> Spec:
    x = share("confidence", "Stated confidence", domain=[0, 1])
    y = share("accuracy", "Share right, or share of rows", domain=[0, 1])
    colour = _BY_METHOD | {"legend": None}
    histogram: Spec = {
        "x": x | {"field": "bin_low"},
        "x2": {"field": "bin_high"},
        "y": y | {"field": "share"},
        "y2": {"datum": 0},
    }
    diagonal = {"x": {"datum": 0}, "y": {"datum": 0}, "x2": {"datum": 1}, "y2": {"datum": 1}}
    rows = {"field": "n", "title": "Rows"}
    tooltip = [*tooltip_of("series", x, y | {"title": "Share right"}), rows]
    ends = [x | {"field": "bin_low", "title": "Confidence from"}, x | {"field": "bin_high", "title": "To"}]
    histogram["tooltip"] = [*tooltip_of("series", *ends, y | {"field": "share", "title": "Share of rows"}), rows]
    layers = [
        {"mark": {"type": "bar", "opacity": 0.25, "stroke": "white"}, "encoding": histogram | {"color": colour}},
        {"mark": {"type": "rule", "color": "#bbbbbb", "strokeDash": [4, 3]}, "encoding": diagonal},
        {"mark": "line", "encoding": {"x": x, "y": y, "color": colour}},
        {"mark": POINT, "encoding": {"x": x, "y": y, "color": colour, "tooltip": tooltip}},
    ]
    spec = framed({"layer": layers}, "series", _PANEL, _PANEL)
    spec["facet"]["sort"] = {"field": "position", "op": "min"}
    return spec | {"columns": 4}


def front() -> Spec:
    x, y = share("ece", "ECE on fitting rows", zero=False), share("missed", "1 – PRAUC", zero=False)
    position = {
        "x": x,
        "y": y,
        "tooltip": [{"field": "phi", "title": "φ", "format": ".3g"}, *tooltip_of("series", x, y)],
    }
    colour = {"condition": {"test": "datum.on_front", "value": COLOURS["dac"]}, "value": "#cccccc"}
    ring = {"type": "point", "size": 220, "color": "black", "strokeWidth": 2, "opacity": 1}
    layers = [
        {"mark": {"type": "circle", "size": 18}, "encoding": position | {"color": colour}},
        {"transform": [{"filter": "datum.chosen"}], "mark": ring, "encoding": position},
    ]
    return framed({"layer": layers}, "series") | {"resolve": {"scale": {"x": "independent", "y": "independent"}}}


def framed(spec: Spec, panels: str | None, width: int = 260, height: int = 200) -> Spec:
    if panels is None:
        return spec | {"width": WIDTH, "height": _HEIGHT, "config": _CONFIG}
    facet, inner = {"field": panels, "type": "nominal"}, spec | {"width": width, "height": height}
    axes = {"axis": {"x": "independent", "y": "independent"}, "scale": {"x": "independent"}}
    return {"facet": facet, "spec": inner, "columns": 3, "resolve": axes, "config": _CONFIG}


def tooltip_of(name: str, *axes: Spec) -> list[Spec]:
    formats = [{"format": ".1%"} if axis["axis"].get("format") == "~%" else {} for axis in axes]
    shown = [{key: axis[key] for key in ("field", "type", "title")} for axis in axes]
    return [{"field": name}, *(axis | form for axis, form in zip(shown, formats, strict=True))]

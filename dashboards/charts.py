"""Vega-Lite specifications of the charts, and the colours that methods keep throughout."""

import json
import math
from datetime import datetime
from itertools import cycle
from typing import Any

from calibrant.dashboards.blocks import Row

# A Vega-Lite specification, or a part of one.
Vega = dict[str, Any]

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
_DASHES = ([1, 0], [8, 4], [2, 2], [8, 3, 2, 3], [4, 2], [14, 4], [1, 5], [8, 2, 2, 2, 2, 2])
_TINTS = ["#dddddd", "#f5dcc0", "#c9e2f2", "#d5ebc8", "#ecd0e6", "#f3eeb0"]
_WIDTH, _HEIGHT, _PANEL = 420, 240, 170
_MOST_TICKS = 4
_CONFIG = {
    "font": "sans-serif",
    "view": {"stroke": None},
    "axis": {"labelFontSize": 11, "titleFontSize": 12, "titleFontWeight": "normal", "gridColor": "#eeeeee"}
    | {"labelSeparation": 6, "labelOverlap": "greedy"},
    "legend": {"orient": "bottom", "columns": 2, "direction": "vertical", "labelLimit": 0, "title": None},
    "header": {"labelFontSize": 12, "labelFontWeight": "bold", "labelLimit": 0, "title": None},
}
# A Vega expression that breaks a label into lines of some width, since a label that is cut may equal another.
_LINE = "(.{{1,{0}}})(?: |$)|(.{{1,{0}}},|.{{{0}}})"
_WRAPPED = rf"split(trim(replace(datum.value, regexp('{_LINE}', 'g'), '$1$2\n')), '\n')"
_LEGEND = {"labelExpr": _WRAPPED.format(34), "symbolLimit": 0}
_BY_SERIES = {"field": "series", "type": "nominal", "legend": _LEGEND | {"symbolStrokeWidth": 0}}
_POINT = {"type": "point", "filled": True, "size": 50, "opacity": 1}
_RING = {"type": "point", "color": "black", "strokeWidth": 2, "opacity": 1}


def fitted_to(spec: Vega, rows: list[Row]) -> Vega:
    """Gives each of these rows' series its look, and an axis of whole numbers a tick at each of their values."""
    looks = _looks(rows) if "series" in rows[0] else {}

    def finish(part: Vega) -> Vega:
        for channel in ("color", "shape", "strokeDash"):
            if looks and isinstance(part.get(channel), dict) and part[channel].get("field") == "series":
                scale = {"domain": [*looks], "range": [look[channel] for look in looks.values()]}
                part[channel].setdefault("scale", scale)
        if "field" in part and part.get("axis", {}).get("format") == "d":
            part["axis"]["values"] = sorted({row[part["field"]] for row in rows})
        if part.get("field") == "started" and "axis" in part and "period" in rows[0]:
            part["axis"] = _ticks_of_windows(rows)
        if part.get("field") == "on_front":
            kinds = sorted({row["on_front"] for row in rows}, reverse=True)
            part["scale"] = {"domain": kinds, "range": [COLOURS["dac"] if kind else "#cccccc" for kind in kinds]}
        return part

    fitted: Vega = json.loads(json.dumps(spec), object_hook=finish)
    return fitted


def _ticks_of_windows(rows: list[Row]) -> Vega:
    """At windows' starts and by their names, since Vega's own weeks start on Sunday, and know no time zone."""
    names = {int(datetime.fromisoformat(row["started"]).timestamp() * 1000): row["period"] for row in rows}
    ticks = sorted(names, reverse=True)[:: math.ceil(len(names) / _MOST_TICKS)][::-1]
    labels = json.dumps({str(tick): names[tick] for tick in ticks})
    return {"values": ticks, "labelExpr": f"({labels})[toString(time(datum.value))]", "labelFlush": True}


def _looks(rows: list[Row]) -> dict[str, Vega]:
    """By series. The colour is its method's. Each variant has other marks and dashes, and past eight a paler colour."""
    # An option in brackets does not make another method.
    methods = {row["series"]: str(row.get("method", row["series"])).partition("(")[0] for row in rows}
    variants = {series: series.removeprefix(method) for series, method in methods.items()}
    order = [*dict.fromkeys([*COLOURS, *sorted(methods.values())])]
    # Series that are no methods, such as classifiers, may have the methods' colours, which are furthest apart.
    spare = cycle(_SPARE if "method" in rows[0] else [COLOURS["dac"], COLOURS["ts"], *[*COLOURS.values()][4:], *_SPARE])
    colours = {method: COLOURS.get(method) or next(spare) for method in order}
    numbers = {variant: number for number, variant in enumerate(sorted({*variants.values()}))}
    looks = {}
    for series in sorted(methods, key=lambda series: (order.index(methods[series]), series)):
        method, (lap, number) = methods[series], divmod(numbers[variants[series]], len(_SHAPES))
        paler = (round(part + (255 - part) * 0.8 * lap / (lap + 1)) for part in bytes.fromhex(colours[method][1:]))
        shape = _SHAPES[(order.index(method) + number) % len(_SHAPES)]
        looks[series] = {"color": f"#{bytes(paler).hex()}", "shape": shape, "strokeDash": _DASHES[number]}
    return looks


def share(field: str, title: str, **scale: Any) -> Vega:
    """An axis in percent."""
    return number(field, title, format="~%", tickCount=5) | {"scale": scale}


def number(field: str, title: str, **axis: Any) -> Vega:
    return {"field": field, "type": "quantitative", "title": title, "axis": axis, "scale": {"zero": False}}


def moment(field: str, title: str) -> Vega:
    return {"field": field, "type": "temporal", "title": title, "axis": {"tickCount": 3}, "scale": {"type": "utc"}}


def lines(x: Vega, y: Vega, *, marked_every: int = 1, panels: str | None = None, under: Vega | None = None) -> Vega:
    """A line for each series."""
    shared = {"x": x, "y": y, "color": _BY_SERIES}
    line = _layer({"type": "line", "clip": True}, **shared, strokeDash=_BY_SERIES)
    # The unmarked points are there too, for the pointer to find.
    shown = {"condition": {"test": f"datum.place % {marked_every} == 0", "value": 1}, "value": 0}
    marks = _layer(_POINT, **shared, shape=_BY_SERIES, opacity=shown, tooltip=_tooltip("series", x, y))
    marks["transform"] = [{"window": [{"op": "row_number", "as": "place"}], "groupby": ["series"]}]
    return _chart([*([under] if under else []), line, marks], panels)


def history() -> Vega:
    """Each figure over a suite's runs, with a ring on those that did not complete."""
    x, y = moment("started", "Run started (UTC)"), share("value", "Percent", zero=False)
    x["axis"] = {"tickCount": 3, "labelExpr": "[utcFormat(datum.value, '%b %d'), utcFormat(datum.value, '%H:%M:%S')]"}
    line, marks = lines(x, y)["layer"]
    marks["encoding"]["tooltip"] = [*_tooltip("series", y), {"field": "when", "title": "Started"}, {"field": "status"}]
    spec = _chart([line, marks, _layer(_RING | {"size": 220}, "datum.status != 'completed'", x=x, y=y)], "figure")
    spec["resolve"]["scale"]["y"] = "independent"
    return spec


def pale_lines(x: Vega, y: Vega, field: str) -> Vega:
    """A layer to draw under `lines`, with one for each value of the field."""
    legend = _LEGEND | {"symbolType": "stroke", "symbolStrokeWidth": 7, "columns": 1}
    tint = {"field": field, "type": "nominal", "scale": {"range": _TINTS}, "legend": legend}
    return _layer({"type": "line", "strokeWidth": 7, "clip": True}, x=x, y=y | {"aggregate": "mean"}, stroke=tint)


def dots_by_shift() -> Vega:
    x, axis = share("value", "Percent"), {"labelExpr": _WRAPPED.format(14), "grid": True, "labelOverlap": False}
    y = {"field": "rows_of", "type": "nominal", "title": None, "sort": None, "axis": axis}
    shared: Vega = {"y": y, "yOffset": {"field": "series"}, "color": _BY_SERIES}
    tooltip = [{"field": "rows_of", "title": "Rows"}, *_tooltip("series", x, *_ends(x))]
    intervals = _layer("rule", **shared, x=x | {"field": "low"}, x2={"field": "high"})
    dots = _layer(_POINT, **shared, x=x, shape=_BY_SERIES, tooltip=tooltip)
    return _chart([intervals, dots], "figure", _WIDTH, {"step": 9, "for": "offset"})


def sweep(setting: str, is_crowded: bool, was_chosen: bool) -> Vega:
    """Each figure against a setting's values, which are evenly spaced, since they may be words or powers of ten."""
    axis = {"labelAngle": -40 * is_crowded, "labelLimit": 0, "labelOverlap": False}
    x = {"field": "setting_value", "type": "ordinal", "title": setting, "axis": axis}
    x["sort"] = {"field": "position", "op": "min"}
    y = share("mean", "Percent", zero=False)
    line, marks = lines(x, y)["layer"]
    spread = _layer("rule", "isValid(datum.low)", x=x, y=y | {"field": "low"}, y2={"field": "high"}, color=_BY_SERIES)
    rings = [_ring("datum.times_best", "Best on validation rows", x=x, y=y)] if was_chosen else []
    note = {"type": "text", "dy": -14, "fontSize": 9}
    short = _layer(note, "datum.seeds_note", x=x, y=y, text={"field": "seeds_note"})
    spec = _chart([spread, line, marks, *rings, short], "figure")
    spec["resolve"]["scale"]["y"] = "independent"
    return spec


def reliability() -> Vega:
    x = share("confidence", "Stated confidence", domain=[0, 1])
    y = share("accuracy", "Share right, or share of rows", domain=[0, 1])
    colour, rows = _BY_SERIES | {"legend": None}, {"field": "n", "title": "Rows"}
    bins: Vega = {"x": x | {"field": "bin_low"}, "x2": {"field": "bin_high"}, "y": y | {"field": "share"}}
    ends = [x | {"field": "bin_low", "title": "Confidence from"}, x | {"field": "bin_high", "title": "To"}]
    bins["tooltip"] = [*_tooltip("series", *ends, y | {"field": "share", "title": "Share of rows"}), rows]
    diagonal: Vega = {"x": {"datum": 0}, "y": {"datum": 0}, "x2": {"datum": 1}, "y2": {"datum": 1}}
    layers = [
        _layer({"type": "bar", "opacity": 0.25, "stroke": "white"}, **bins, y2={"datum": 0}, color=colour),
        _layer({"type": "rule", "color": "#bbbbbb", "strokeDash": [4, 3]}, **diagonal),
        _layer("line", x=x, y=y, color=colour),
        _layer(_POINT, x=x, y=y, color=colour, tooltip=[*_tooltip("series", x, y | {"title": "Share right"}), rows]),
    ]
    spec = _chart(layers, "series", _PANEL, _PANEL)
    spec["facet"]["sort"] = {"field": "position", "op": "min"}
    return spec | {"columns": 4}


def front() -> Vega:
    """The values of φ that DAC tried, with the Pareto front and the one that it chose."""
    x, y = share("ece", "ECE on fitting rows", zero=False), share("missed", "1 – PRAUC", zero=False)
    tooltip = [{"field": "phi", "title": "φ", "format": ".3g"}, *_tooltip("series", x, y)]
    legend = {"labelExpr": "datum.value ? 'On the front' : 'Other values of φ'"}
    colour = {"field": "on_front", "type": "nominal", "legend": legend}
    tried = _layer({"type": "circle", "size": 30, "opacity": 1}, x=x, y=y, tooltip=tooltip, color=colour)
    chosen = _ring("datum.chosen", "Chosen", x=x, y=y, tooltip=tooltip)
    return _chart([tried, chosen], "series") | {"resolve": {"scale": {"x": "independent", "y": "independent"}}}


def explorer() -> Vega:
    """For the points that the page's explorer of thresholds computes."""
    x, y = share("accepted", "Share accepted", domain=[0, 1]), share("error", "Errors among the accepted")
    tooltip = [*_tooltip("standing", x, y), {"field": "threshold", "title": "Accept from"}]
    label = {"type": "text", "align": "right", "dx": -10, "dy": -14}
    layers = [
        _layer({"type": "line", "color": "#777777", "strokeDash": [4, 3]}, x=x, y=y),
        _layer(_POINT | {"opacity": 0}, "datum.is_readable", x=x, y=y, tooltip=tooltip),
        _layer(_POINT | {"shape": "diamond", "size": 140, "color": COLOURS["dac"]}, "datum.promise", x=x, y=y),
        _layer(label, "datum.label", x=x, y=y, text={"field": "label"}),
        _layer(_RING | {"size": 320}, "datum.is_current", x=x, y=y),
    ]
    return _chart(layers)


def classifiers() -> Vega:
    """What each accepts against its error: measured as a line, and certified as marks."""
    x, y = share("error", "Errors among the accepted"), share("accepted", "Traffic accepted", domain=[0, 1])
    shared = {"x": x, "y": y, "color": _BY_SERIES}
    curve = {"type": "line", "strokeWidth": 1.5, "opacity": 0.6}
    tooltip = _tooltip("series", x | {"title": "Certified for errors of"}, y)
    measured = _tooltip("series", x | {"title": "Errors measured, with no promise"}, y)
    return _chart([
        _layer(curve, "!datum.certified", **shared, order={"field": "accepted"}),
        _layer(_POINT | {"opacity": 0}, "!datum.certified", x=x, y=y, tooltip=measured),
        _layer(_POINT | {"size": 90}, "datum.certified", **shared, shape=_BY_SERIES, tooltip=tooltip),
    ])  # fmt: skip


def estimates(order: list[str]) -> Vega:
    """A monitored export's figures over time, in panels of that order."""
    x, y, blue = moment("started", "Window"), share("value", "Percent", zero=False), COLOURS["dac"]
    colour, shape = (
        {"field": "status", "type": "nominal", "scale": {"domain": ["ok", "warning", "alarm"], "range": values}}
        for values in ([blue, COLOURS["ts"], COLOURS["platt"]], ["circle", "square", "triangle-up"])
    )
    band: Vega = {"x": x, "y": y | {"field": "low"}, "y2": {"field": "high"}}
    tooltip = [{"field": "period"}, *_tooltip("status", y | {"title": "Estimate"}, *_ends(y))]

    def where_known(field: str, mark: Vega, is_readable: bool = True) -> Vega:
        readout: Vega = {"tooltip": _tooltip("period", y | {"field": field, "title": field.title()})}
        shown = readout if is_readable else {}
        return _layer(mark | {"color": "black"}, f"isValid(datum.{field})", x=x, y=y | {"field": field}, **shown)

    layers = [
        _layer({"type": "area", "color": blue, "opacity": 0.15}, **band),
        # One window alone has no area and no line.
        _layer({"type": "rule", "color": blue, "opacity": 0.3}, **band),
        _layer({"type": "line", "color": blue, "strokeWidth": 1}, x=x, y=y),
        where_known("bound", {"type": "line", "interpolate": "step-after", "strokeDash": [5, 4]}, is_readable=False),
        where_known("bound", {"type": "tick", "orient": "horizontal", "size": 10}),
        _layer(_POINT | {"size": 90}, x=x, y=y, color=colour, shape=shape, tooltip=tooltip),
        where_known("measured", _POINT | {"shape": "cross", "size": 90}),
    ]
    spec = _chart(layers, "figure", _WIDTH, 160)
    spec["facet"]["sort"], spec["resolve"]["scale"] = order, {"y": "independent"}
    return spec | {"columns": 2}


def _layer(mark: Vega | str, where: str | None = None, /, **encoding: Any) -> Vega:
    """`where` is a Vega expression that picks its rows."""
    return {"mark": mark, "encoding": encoding} | ({"transform": [{"filter": where}]} if where else {})


def _ring(where: str, meaning: str, **encoding: Any) -> Vega:
    """Around some rows' marks, with its meaning in the legend."""
    legend = {"symbolType": "circle", "symbolFillColor": "transparent", "symbolSize": 120}
    stroke = {"datum": meaning, "type": "nominal", "scale": {"range": ["black"]}, "legend": legend}
    return _layer(_RING | {"size": 220}, where, **encoding, stroke=stroke)


def _chart(layers: list[Vega], panels: str | None = None, width: int = 260, height: int | Vega = 200) -> Vega:
    """With `panels`, there is one of that size for each value of that field."""
    if panels is None:
        return {"layer": layers, "width": _WIDTH, "height": _HEIGHT, "config": _CONFIG}
    facet = {"field": panels, "type": "nominal", "header": {"labelExpr": _WRAPPED.format(width // 7)}}
    inner = {"layer": layers, "width": width, "height": height}
    axes = {"axis": {"x": "independent", "y": "independent"}, "scale": {"x": "independent"}}
    return {"facet": facet, "spec": inner, "columns": 3, "resolve": axes, "config": _CONFIG}


def _ends(axis: Vega) -> list[Vega]:
    return [axis | {"field": "low", "title": "From"}, axis | {"field": "high", "title": "To"}]


def _tooltip(name: str, *axes: Vega) -> list[Vega]:
    formats = [{"format": ".1%"} if axis["axis"].get("format") == "~%" else {} for axis in axes]
    shown = [{key: axis[key] for key in ("field", "type", "title")} for axis in axes]
    return [{"field": name}, *(axis | form for axis, form in zip(shown, formats, strict=True))]

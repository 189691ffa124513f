"""Vega-Lite specifications for one classifier's decisions: its thresholds, and its monitored logs."""

from calibrant.dashboards.charts import COLOURS, POINT, WIDTH, Spec, framed, moment, share, tooltip_of


def explorer() -> Spec:
    """For the points that the page's explorer computes."""
    x, y = share("accepted", "Share accepted", domain=[0, 1]), share("error", "Errors among the accepted")
    position = {"x": x, "y": y}
    certified = {"transform": [{"filter": "datum.promise"}], "encoding": position}
    tooltip = [{"field": "accept_at", "title": "Accept from"}, *tooltip_of("standing", x, y)]
    ring = {"type": "point", "size": 320, "color": "black", "strokeWidth": 2, "opacity": 1}
    layers = [
        {"mark": {"type": "line", "color": "#777777", "strokeDash": [4, 3]}, "encoding": position},
        {"mark": POINT | {"opacity": 0}, "encoding": position | {"tooltip": tooltip}},
        certified | {"mark": POINT | {"shape": "diamond", "size": 140, "color": COLOURS["dac"]}},
        certified
        | {
            "mark": {"type": "text", "align": "right", "dx": -10, "dy": -14},
            "encoding": position | {"text": {"field": "promise"}},
        },
        {"transform": [{"filter": "datum.is_current"}], "mark": ring, "encoding": position},
    ]
    return framed({"layer": layers}, None)


def estimates(order: list[str]) -> Spec:
    """A monitored export's figures over time, in panels of that order."""
    x, y = moment("started", "Window's start (UTC)"), share("value", "Percent", zero=False)
    statuses: Spec = {"field": "status", "type": "nominal", "scale": {"domain": ["ok", "warning", "alarm"]}}
    colours, shapes = [COLOURS["dac"], COLOURS["ts"], COLOURS["platt"]], ["circle", "square", "triangle-up"]
    by_status = {
        channel: statuses | {"scale": statuses["scale"] | {"range": values}}
        for channel, values in (("color", colours), ("shape", shapes))
    }
    band = {"x": x, "y": y | {"field": "low"}, "y2": {"field": "high"}}
    ends = [y | {"field": "low", "title": "From"}, y | {"field": "high", "title": "To"}]
    tooltip = [{"field": "period"}, *tooltip_of("status", y | {"title": "Estimate"}, *ends)]
    bound, measured = y | {"field": "bound"}, y | {"field": "measured"}
    dashed = {"color": "black", "strokeDash": [5, 4]}
    layers = [
        {"mark": {"type": "area", "color": COLOURS["dac"], "opacity": 0.15}, "encoding": band},
        # One window alone has no area and no line.
        {"mark": {"type": "rule", "color": COLOURS["dac"], "opacity": 0.3}, "encoding": band},
        {"mark": {"type": "line", "color": COLOURS["dac"], "strokeWidth": 1}, "encoding": {"x": x, "y": y}},
        _where_valid("bound")
        | {"mark": {"type": "line", "interpolate": "step-after", **dashed}, "encoding": {"x": x, "y": bound}},
        _where_valid("bound")
        | {
            "mark": {"type": "tick", "color": "black", "orient": "horizontal", "size": 10},
            "encoding": {"x": x, "y": bound, "tooltip": tooltip_of("period", bound | {"title": "Bound"})},
        },
        {"mark": POINT | {"size": 90}, "encoding": {"x": x, "y": y, **by_status, "tooltip": tooltip}},
        _where_valid("measured")
        | {
            "mark": POINT | {"shape": "cross", "color": "black", "size": 90},
            "encoding": {"x": x, "y": measured, "tooltip": tooltip_of("period", measured | {"title": "Measured"})},
        },
    ]
    spec = framed({"layer": layers}, "figure", WIDTH, 160)
    spec["facet"]["sort"], spec["resolve"]["scale"] = order, {"y": "independent"}
    return spec | {"columns": 2}


def _where_valid(field: str) -> Spec:
    return {"transform": [{"filter": f"isValid(datum.{field})"}]}

"""The page on exports that `calibrant monitor` watches."""

from collections.abc import Callable, Iterator
from operator import itemgetter

from calibrant.dashboards import decision_charts
from calibrant.dashboards.blocks import (
    About,
    Block,
    Cells,
    Page,
    Paragraph,
    Row,
    Section,
    Source,
    percent,
    with_interval,
)
from calibrant.monitoring.windows import TOPIC_WORDS

_WINDOWS_SHOWN = 120
_PER_EXPORT = ("watched",)
_PER_WINDOW = ("watched", "period")
_FIGURES = {
    "accepted_error": "Errors among the accepted",
    "oos_rate": "Out of scope",
    "accuracy": "Accuracy",
    "accepted": "Accepted",
}
# A folder that is exported again goes on as the same classifier.
_WINDOWS = f"""(FROM (
    SELECT *, export || coalesce(', by ' || every || ' (' || timezone || ')', '') AS watched,
           if(every IS NULL, logs, "window") AS period, coalesce(starts_at, recorded_at) AS moment
    FROM monitor_windows QUALIFY row_number() OVER (PARTITION BY watched, period ORDER BY recorded_at DESC) = 1)
 QUALIFY row_number() OVER (PARTITION BY watched ORDER BY moment DESC) <= {_WINDOWS_SHOWN})"""
_STATUS = {"ok": "OK", "warning": "Warning", "alarm": "Alarm"}


def monitoring(source: Source) -> Page:
    """It has no choices, and so is left out, until something has been monitored."""
    choices = source.fetch(f"""SELECT watched, period FROM {_WINDOWS}
                               ORDER BY max(recorded_at) OVER (PARTITION BY watched) DESC, watched, moment DESC""")
    if not choices:
        return Page("Monitoring", [], [])
    reason = "reason" if source.with_texts else f"regexp_replace(reason, '{TOPIC_WORDS}', 'a topic', 'g') AS reason"
    status = f"SELECT watched, period, n, status, {reason} FROM {_WINDOWS}"
    sections = [
        Section("Status", [source.words(About("status", "", _PER_WINDOW), status, _status)]),
        Section("Over time", [_over_time(source), _windows(source, reason)]),
        Section("What changed", [_groups(source)]),
    ]
    return Page("Monitoring", choices, sections)


def _status(windows: list[Row]) -> Iterator[Paragraph]:
    (row,) = windows
    yield Paragraph(
        f"{_STATUS[row['status']]}: {row['period']}, with {row['n']:,} messages",
        "headline" if row["status"] == "ok" else "trouble",
    )
    for reason in (row["reason"] or "nothing suggests that traffic has changed").split("; "):
        yield Paragraph(f"{reason[0].upper()}{reason[1:]}.")


def _over_time(source: Source) -> Block:
    def figure(name: str) -> str:
        bound = "max_error" if name == "accepted_error" else "NULL"
        # The share accepted is counted, so labels have nothing to add.
        measured = "NULL" if name == "accepted" else f"measured_{name}"
        return f"{{'figure': '{_FIGURES[name]}', 'value': {name}, 'low': {name}_low, 'high': {name}_high, " + (
            f"'bound': {bound}, 'measured': {measured}}}"
        )

    figures = ",\n    ".join(map(figure, _FIGURES))
    sql = f"""FROM (SELECT watched, period, status, strftime(starts_at, '%Y-%m-%dT%H:%M:%SZ') AS started, unnest([
    {figures}], recursive := true)
FROM {_WINDOWS}) WHERE value IS NOT NULL AND started IS NOT NULL ORDER BY figure, started"""
    explanation = (
        "Estimates from unlabelled logs, with their 95% bands. None is certified. The dashed line is the error bound "
        "that the export promised. A cross is a figure that was measured on audit rows which came back with labels."
    )
    about = About(
        "estimates",
        "Estimates",
        _PER_EXPORT,
        explanation,
        "This needs windows with enough messages, from monitor --time COLUMN.",
    )
    return source.chart(about, sql, decision_charts.estimates(list(_FIGURES.values())))


def _windows(source: Source, reason: str) -> Block:
    figures = ", ".join(f"{name}, {name}_low, {name}_high" for name in _FIGURES)
    sql = f"SELECT watched, period, starts_at, n, status, {reason},\n  {figures}\nFROM {_WINDOWS} ORDER BY moment DESC"
    cells: Cells = {
        "Window": itemgetter("period"),
        "From (UTC)": lambda row: row["starts_at"] and f"{row['starts_at']:%Y-%m-%d %H:%M}".removesuffix(" 00:00"),
        "Status": lambda row: _STATUS[row["status"]],
        "Messages": itemgetter("n"),
    }
    cells |= {f"{title} %": _with_ends(name) for name, title in _FIGURES.items()} | {"Why": itemgetter("reason")}
    explanation = f"The last {_WINDOWS_SHOWN} at most, newest first. Brackets hold 95% intervals."
    return source.table(About("windows", "Windows and alarms", _PER_EXPORT, explanation), sql, cells)


def _groups(source: Source) -> Block:
    texts = ", topic, examples" if source.with_texts else ""
    sql = f"""SELECT watched, period, rank, share, growth, growth_low, growth_high, nearest_intent{texts}
FROM {_WINDOWS} JOIN monitor_groups USING (run_id, key) WHERE growth_low > 0 ORDER BY rank"""
    cells: Cells = {
        "Topic": lambda row: row.get("topic") or f"group {row['rank']}",
        "Growth, points": _with_ends("growth"),
    }
    cells |= {"Share of messages %": lambda row: percent(row["share"]), "Nearest intent": itemgetter("nearest_intent")}
    cells["Examples"] = lambda row: "\n".join(row.get("examples") or ())
    explanation = (
        "Similar messages that were not accepted, the fastest growing first. These are the intents to add next."
    )
    about = About(
        "groups",
        "Growing groups of messages",
        _PER_WINDOW,
        explanation,
        "No group has grown by more than chance in this window.",
    )
    return source.table(about, sql, cells)


def _with_ends(name: str) -> Callable[[Row], str]:
    return lambda row: with_interval(row[name], row[f"{name}_low"], row[f"{name}_high"])

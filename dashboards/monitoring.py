"""The page on exports that `calibrant monitor` has been run on."""

from collections.abc import Iterator

from calibrant.dashboards import charts
from calibrant.dashboards.blocks import About, Block, BlockMaker, Cells, Paragraph, Row, in_percent, with_ends
from calibrant.monitoring.verdicts import TOPIC_WORDS

_WINDOWS_SHOWN = 120
_PER_EXPORT = ("monitored",)
_PER_WINDOW = ("monitored", "period")
_FIGURES = {
    "accepted_error": "Errors among the accepted",
    "oos_rate": "Out of scope",
    "accuracy": "Accuracy",
    "accepted": "Accepted",
}
# A folder that is exported again goes on as the same classifier, and each source has its own series.
_WINDOWS = f"""(FROM (
    SELECT *, export || ' on ' || source || coalesce(', by ' || every || ' (' || timezone || ')', '') AS monitored,
           "window" AS period, coalesce(starts_at, recorded_at) AS moment
    FROM monitor_windows QUALIFY row_number() OVER (PARTITION BY monitored, period ORDER BY recorded_at DESC) = 1)
 QUALIFY row_number() OVER (PARTITION BY monitored ORDER BY moment DESC) <= {_WINDOWS_SHOWN})"""
MONITORED = f"""SELECT monitored, period FROM {_WINDOWS}
ORDER BY max(recorded_at) OVER (PARTITION BY monitored) DESC, monitored,
    -- A window that has just begun does not hide how things stand.
    status = 'unjudged' AND moment = max(moment) OVER (PARTITION BY monitored), moment DESC"""
_STATUS = {"ok": "OK", "unjudged": "Not judged", "warning": "Warning", "alarm": "Alarm"}


def status(make: BlockMaker) -> Iterator[Block]:
    sql = f"SELECT monitored, period, n, status, {_reason(make)} FROM {_WINDOWS}"
    yield make.words(About("status", "", _PER_WINDOW), sql, _status)


def over_time(make: BlockMaker) -> Iterator[Block]:
    yield from (_estimates(make), _windows(make))


def _reason(make: BlockMaker) -> str:
    return "reason" if make.with_texts else f"regexp_replace(reason, '{TOPIC_WORDS}', 'a topic', 'g') AS reason"


def _status(windows: list[Row]) -> Iterator[Paragraph]:
    (row,) = windows
    text = f"{_STATUS[row['status']]}: {row['period']}, with {row['n']:,} messages"
    yield Paragraph(text, "headline" if row["status"] == "ok" else "trouble")
    for reason in (row["reason"] or "nothing suggests that traffic has changed").split("; "):
        yield Paragraph(f"{reason[0].upper()}{reason[1:]}.")


def _estimates(make: BlockMaker) -> Block:
    def figure(name: str) -> str:
        bound = "max_error" if name == "accepted_error" else "NULL"
        # The share accepted is counted, so labels have nothing to add.
        measured = "NULL" if name == "accepted" else f"measured_{name}"
        estimate = f"'value': {name}, 'low': {name}_low, 'high': {name}_high"
        return f"{{'figure': '{_FIGURES[name]}', {estimate}, 'bound': {bound}, 'measured': {measured}}}"

    figures = ",\n    ".join(map(figure, _FIGURES))
    sql = f"""FROM (SELECT monitored, period, status, strftime(starts_at, '%Y-%m-%dT%H:%M:%SZ') AS started, unnest([
    {figures}], recursive := true)
FROM {_WINDOWS}) WHERE value IS NOT NULL AND status <> 'unjudged' AND started IS NOT NULL ORDER BY figure, started"""
    explanation = (
        "Estimates from unlabelled logs, with their 95% bands. None is certified. The dashed line is the error bound "
        "that the export promised. A cross is a figure that was measured on audit rows which came back with labels."
    )
    none = "This needs logs with times, and windows with enough messages."
    about = About("estimates", "Estimates", _PER_EXPORT, explanation, none)
    return make.chart(about, sql, charts.estimates(list(_FIGURES.values())))


def _windows(make: BlockMaker) -> Block:
    figures = ", ".join(f"{name}, {name}_low, {name}_high" for name in _FIGURES)
    sql = f"""SELECT monitored, period, starts_at, n, status, {_reason(make)},
    {figures}, pooled_accepted_error, pooled_accepted_error_low, pooled_accepted_error_high
FROM {_WINDOWS} ORDER BY moment DESC"""
    cells: Cells = {
        "Window": "period",
        "From (UTC)": lambda row: row["starts_at"] and f"{row['starts_at']:%Y-%m-%d %H:%M}".removesuffix(" 00:00"),
        "Status": lambda row: _STATUS[row["status"]],
        "Messages": "n",
    }
    cells |= {f"{title} %": with_ends(name) for name, title in _FIGURES.items()}
    cells |= {"Audited errors so far %": with_ends("pooled_accepted_error"), "Why": "reason"}
    explanation = f"The last {_WINDOWS_SHOWN} at most, newest first. Brackets hold 95% intervals."
    return make.table(About("windows", "Windows and alarms", _PER_EXPORT, explanation), sql, cells)


def groups(make: BlockMaker) -> Iterator[Block]:
    texts = ", topic, examples" if make.with_texts else ""
    sql = f"""SELECT monitored, period, rank, share, growth, growth_low, growth_high, nearest_intent{texts}
FROM {_WINDOWS} JOIN monitor_groups USING (run_id, key) WHERE growth_low > 0 ORDER BY rank"""
    cells: Cells = {
        "Topic": lambda row: row.get("topic") or f"group {row['rank']}",
        "Growth, points": with_ends("growth"),
        "Share of messages %": in_percent("share"),
        "Nearest intent": "nearest_intent",
        "Examples": lambda row: "\n".join(row.get("examples") or ()),
    }
    explanation = "Similar messages that are commoner than in the export's labelled rows, the clearest first."
    none = "No group was found. If this window was judged, none has grown by more than chance."
    yield make.table(About("groups", "Growing groups of messages", _PER_WINDOW, explanation, none), sql, cells)

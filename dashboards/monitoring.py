"""The page on exports that `calibrant monitor` has been run on."""

from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path
from typing import Literal

from calibrant.dashboards import charts
from calibrant.dashboards.blocks import About, Block, BlockMaker, Cells, Paragraph, Row, in_percent, percent, with_ends
from calibrant.monitoring.verdicts import OK, TOPIC_WORDS, Now, audit_in_words, pooled_audit

_WINDOWS_SHOWN = 120
_PER_EXPORT = ("monitored",)
_PER_WINDOW = ("monitored", "period")
_FIGURES = {
    "accepted_error": "Errors among the accepted",
    "oos_rate": "Out of scope",
    "accuracy": "Accuracy",
    "accepted": "Accepted",
}
# A folder that is exported again goes on as the same classifier, and each source has its own series. A series goes by
# its folders' own names, unless another has the same.
_NAMED = """(SELECT * EXCLUDE (own_names, paths, period),
       if(min(paths) OVER alike = max(paths) OVER alike, own_names, paths) || period AS monitored
    FROM (SELECT *, export || ' on ' || source AS paths, parse_filename(export) || ' on '
                     || if(starts_with(source, logs), parse_filename(logs) || source[length(logs) + 1:], source)
                     AS own_names,
                 coalesce(', by ' || every || if(timezone = 'UTC', '', ' (' || timezone || ')'), '') AS period
          FROM monitor_windows) WINDOW alike AS (PARTITION BY own_names))"""
_WINDOWS = f"""(FROM (
    SELECT *, "window" AS period, coalesce(starts_at, recorded_at) AS moment
    FROM {_NAMED} QUALIFY row_number() OVER (PARTITION BY monitored, period ORDER BY recorded_at DESC) = 1)
 QUALIFY row_number() OVER (PARTITION BY monitored ORDER BY moment DESC) <= {_WINDOWS_SHOWN})"""
MONITORED = f"""SELECT monitored, period FROM {_WINDOWS}
ORDER BY max(recorded_at) OVER (PARTITION BY monitored) DESC,
    bool_or(export <> export_id) OVER (PARTITION BY monitored) DESC, monitored,
    -- A window that has just begun does not hide how things stand.
    status = 'unjudged' AND moment = max(moment) OVER (PARTITION BY monitored), moment DESC"""
# Under each series, every export of its source, with what `Now` and `pooled_audit` read of its windows.
_EXPORTS = f"""SELECT monitored, e.*, windows FROM monitor_exports e JOIN (
    SELECT export_id, source, every, timezone, list(struct_pack(
        "window", starts_at, status, accuracy, pooled_labelled, pooled_accepted_error, pooled_accepted_error_low,
        pooled_accepted_error_high) ORDER BY starts_at, recorded_at) AS windows
    FROM monitor_windows GROUP BY ALL) w
  ON (w.export_id, w.source, w.timezone) = (e.export_id, e.source, e.timezone) AND w.every IS NOT DISTINCT FROM e.every
JOIN (SELECT DISTINCT monitored, source, every, timezone FROM {_NAMED}) m
  ON (m.source, m.timezone) = (e.source, e.timezone) AND m.every IS NOT DISTINCT FROM e.every
ORDER BY is_latest DESC, starts_at DESC, e.export_id"""
_pooled = with_ends("pooled_accepted_error")
_STATUS = {"ok": "OK", "unjudged": "Not judged", "warning": "Warning", "alarm": "Alarm"}


def live(make: BlockMaker) -> Iterator[Block]:
    yield make.words(About("live", "", _PER_EXPORT), _EXPORTS, _live)
    cells: Cells = {
        "Export": lambda row: Path(row["export"]).name if _has_folder(row) else "",
        "Id": "export_id",
        "From": "first_window",
        "To": lambda row: row["last_window"] + " (the latest)" * row["is_latest"],
        "Messages": lambda row: f"{row['n']:,}",
        "Last status": lambda row: _STATUS[Now.of(row["windows"]).status],
        "Bound %": in_percent("max_error"),
        "Audit labels": lambda row: (audit := pooled_audit(row["windows"])) and f"{audit['pooled_labelled']:,}",
        "Audited errors %": lambda row: (audit := pooled_audit(row["windows"])) and _pooled(dict(audit)),
    }
    explanation = "Each export's audit is pooled over its own windows. Brackets hold a 95% interval."
    yield make.table(About("exports", "Which export answered when", _PER_EXPORT, explanation), _EXPORTS, cells)


def _live(exports: list[Row]) -> Iterator[Paragraph]:
    latest = [row for row in exports if row["is_latest"]]
    for row in latest:
        now, name = Now.of(row["windows"]), Path(row["export"]).name
        style: Literal["headline", "trouble"] = "headline" if now.status == OK else "trouble"
        yield Paragraph(f"{name if _has_folder(row) else f'Export {name}'}: {now}.", style)
        yield Paragraph(_messages_of(row))
        if not _has_folder(row):
            yield Paragraph("No pass has had its folder, so nothing judges it. Give that folder to calibrant monitor.")
        if audit := pooled_audit(row["windows"]):
            bound = f" Its bound is {percent(row['max_error'])}%." if row["max_error"] else ""
            yield Paragraph(audit_in_words(audit) + bound)
        elif _has_folder(row):
            yield Paragraph("No audit has measured its errors yet. To draw one, add --to-label FOLDER to a pass.")
    if latest[1:] and all(row["served"] for row in latest):
        yield Paragraph(f"{len(latest)} exports served in the latest window, side by side or one after another.")


def _messages_of(row: Row) -> str:
    export = f"Export {row['export_id']}" + (f", in {row['export']}," if _has_folder(row) else "")
    when = " to ".join(dict.fromkeys([row["first_window"], row["last_window"]]))
    messages = f"{row['n']:,} messages of {row['source']}" + (f", in {when}" if row["starts_at"] else "")
    if row["served"]:
        return f"{export} served {messages}."
    # Results of release 0.2 do not say which kind of log they had.
    return f"{export} was judged on {messages}. Only a decision log shows which export really served them."


def _has_folder(row: Row) -> bool:
    return bool(row["export"] != row["export_id"])


def status(make: BlockMaker) -> Iterator[Block]:
    sql = f"SELECT monitored, period, n, status, {_reason(make)} FROM {_WINDOWS}"
    yield make.words(About("status", "", _PER_WINDOW), sql, _status)
    yield from _groups(make)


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
        "that the export promised. A cross is a figure that was measured on audit rows which came back with labels. "
        "Accuracy is over all messages, so one that is out of scope counts as wrong."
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
    cells |= {"Audited errors so far %": _pooled, "Why": "reason"}
    explanation = f"The last {_WINDOWS_SHOWN} at most, newest first. Brackets hold 95% intervals."
    return make.table(
        About("windows", "Windows and alarms", _PER_EXPORT, explanation), sql, cells, style=itemgetter("status")
    )


def _groups(make: BlockMaker) -> Iterator[Block]:
    texts = ", topic, examples" if make.with_texts else ""
    sql = f"""SELECT monitored, period, rank, share, growth, growth_low, growth_high, nearest_intent{texts}
FROM {_WINDOWS} JOIN monitor_groups USING (run_id, key) WHERE growth_low > 0 ORDER BY rank"""
    cells: Cells = {
        "Topic": lambda row: row.get("topic") or f"group {row['rank']}",
        "Growth, points": with_ends("growth"),
        "Share of messages %": in_percent("share"),
        "Nearest intent": "nearest_intent",
        "Examples": lambda row: "\n".join(f"“{' '.join(text.split())}”" for text in row.get("examples") or ()),
    }
    explanation = "Similar messages that are commoner than in the export's labelled rows, the clearest first."
    none = "No group was found. If this window was judged, none has grown by more than chance."
    yield make.table(About("groups", "Growing groups of messages", _PER_WINDOW, explanation, none), sql, cells)

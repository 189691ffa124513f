"""Timestamps as logs spell them, and calendar windows. Nothing depends on the machine's own time zone."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from typing import NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
from dateutil import parser

from calibrant.arrays import Integers
from calibrant.errors import InputError

# Each period, and how its windows are named.
PERIODS = {
    "hour": "%Y-%m-%d %H:00%z",
    "day": "%Y-%m-%d",
    "week": "%G-W%V",
    "month": "%Y-%m",
    "quarter": "%Y-Q{quarter}",
}
# Times are whole seconds since 1970, and this one stands for none.
NO_TIME = 0
_LAST_SECOND = 2**32 - 1
# Seconds, or thousandths, millionths or billionths of one.
_EPOCH = re.compile(r"(\d{10})(\d{3}){0,3}(\.\d*)?")
_NUMERIC_DATE = re.compile(r"(\d{1,4})[-/.](\d{1,2})[-/.](\d{1,4})(?!\d)[,T ]*(.*)")
# Every zone's hours start on a quarter of UTC's.
QUARTER_HOUR = 900
# The share of messages that may lie in windows which are too small, as on a public holiday.
_IN_SMALL_WINDOWS = 0.05


class Span(NamedTuple):
    """A calendar window: its start in UTC, its first and last second, and how many messages it has."""

    name: str
    starts_at: datetime | None
    first: int
    last: int
    size: int


def zone_named(name: str) -> ZoneInfo:
    """Raises InputError for an unknown one."""
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise InputError(f"unknown time zone {name!r}; give --timezone a name such as UTC or Europe/Paris") from error


def read_time(cell: str, zone: tzinfo, pattern: str | None = None) -> tuple[int, int]:
    """The time if days come before months, and if months do. One that is impossible is NO_TIME.

    A time without an offset is in `zone`. `pattern` is for `strptime`.
    """
    # 2026031310 is as likely a date with its hour as seconds since 1970.
    if pattern is None and len(cell) == 10 and cell.isdigit() and cell[0] == "2" and _seconds(cell, zone, "%Y%m%d%H"):
        return NO_TIME, NO_TIME
    if pattern is None and (epoch := _EPOCH.fullmatch(cell)):
        seconds = int(epoch[1]) if int(epoch[1]) <= _LAST_SECOND else NO_TIME
        return seconds, seconds
    if pattern is None and (numeric := _NUMERIC_DATE.fullmatch(cell)):
        first, second, third, clock = numeric.groups()
        # Parsers would take 10-30-05 for an offset, and 10.30 for a fraction.
        clock = re.sub(r"^(\d\d?)([-.])(\d\d)(?:\2(\d\d))?", lambda m: ":".join(filter(None, m.group(1, 3, 4))), clock)
        if len(first) == 4:
            cell = f"{first}-{second:0>2}-{third:0>2} {clock}"
        elif len(third) == 4:
            day_first, month_first = (f"{third}-{m:0>2}-{d:0>2} {clock}" for d, m in ((first, second), (second, first)))
            return _seconds(day_first, zone), _seconds(month_first, zone)
        else:
            # Any of three short numbers could be the year.
            return NO_TIME, NO_TIME
    seconds = _seconds(cell, zone, pattern)
    return seconds, seconds


def one_reading(day_first: Integers, month_first: Integers, where: object) -> Integers:
    """The one order of day and month that suits every row. Raises InputError if both do and differ, or neither."""
    blank = (day_first == NO_TIME) & (month_first == NO_TIME)
    possible = [times for times in (day_first, month_first) if ((times != NO_TIME) | blank).all()]
    if not possible:
        raise InputError(f"in {where}, some dates have the day first and others the month; spell them all alike")
    if not np.array_equal(possible[0], possible[-1]):
        raise InputError(
            f"in {where}, the dates could have the day or the month first; say which with --time-format, "
            'such as "%d/%m/%Y %H:%M"'
        )
    return possible[0]


def start_of(since: str, zone: str) -> int:
    """The time that `--since` gives. Raises InputError unless it is clear."""
    day_first, month_first = read_time(since.strip(), zone_named(zone))
    if len({day_first, month_first} - {NO_TIME}) != 1:
        raise InputError(f"`since` is {since!r}; give a date such as 2026-03-01, with its time if you like")
    return day_first or month_first


def spans(quarters: Mapping[int, int], every: str, zone: tzinfo) -> Iterator[Span]:
    """The windows that have a message, in order, from the number in each quarter of an hour. Weeks start on Monday."""
    starts: dict[str, tuple[datetime, list[int]]] = {}
    for seconds in sorted(quarters.keys() - {NO_TIME}):
        local = datetime.fromtimestamp(seconds, zone)
        name = local.strftime(PERIODS[every]).format(quarter=(local.month + 2) // 3)
        starts.setdefault(name, (local, []))[1].append(seconds)
    for name, (local, found) in starts.items():
        start, end = (_start(local, every, later).astimezone(UTC) for later in (0, 1))
        first, last = min(int(start.timestamp()), found[0]), max(int(end.timestamp()), found[-1] + QUARTER_HOUR) - 1
        yield Span(name, start.replace(tzinfo=None), first, last, sum(quarters[each] for each in found))


def _start(local: datetime, every: str, later: int) -> datetime:
    """Of the window that holds this time, or of the next."""
    if every == "hour":
        return local.replace(minute=0).astimezone(UTC) + timedelta(hours=later)
    midnight = local.replace(hour=0, minute=0, fold=0)
    if every in ("day", "week"):
        return midnight + timedelta(later if every == "day" else 7 * later - local.weekday())
    months = 3 if every == "quarter" else 1
    years, month = divmod((local.month - 1) // months * months + later * months, 12)
    return midnight.replace(year=local.year + years, month=month + 1, day=1)


def period_for(quarters: Mapping[int, int], fewest: int, zone: tzinfo) -> str:
    """The shortest period from a day on whose windows have `fewest` messages, or else that has the fewest windows."""
    windows = {}
    for every in list(PERIODS)[1:]:
        sizes = [span.size for span in spans(quarters, every, zone)]
        # The logs may begin and end in the middle of a window.
        whole = sizes[1:-1] or [max(sizes)]
        if sum(size for size in whole if size < fewest) <= _IN_SMALL_WINDOWS * sum(whole):
            return every
        windows[every] = len(sizes)
    return min(windows, key=windows.__getitem__)


def _seconds(text: str, zone: tzinfo, pattern: str | None = None) -> int:
    with suppress(ValueError, OverflowError, re.error):
        moment = datetime.strptime(text, pattern) if pattern else _parsed(text.strip())
        if 0 < (seconds := int(moment.replace(tzinfo=moment.tzinfo or zone).timestamp())) <= _LAST_SECOND:
            return seconds
    return NO_TIME


def _parsed(text: str) -> datetime:
    # Java, JavaScript and Go name the zone after its offset, and Kibana puts @ before the hour.
    text = re.sub(r"(?<=[+-]\d{4}) (\(.*\)|[A-Z]+)$|(?:(?<=[+-]\d\d:\d\d)|(?<=Z))\[.*\]$| @(?= )", "", text)
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    if re.match(r"\d{4}-\d\d-\d\d", text):
        # It raises for a 13th month, which dateutil would take for the day.
        datetime.fromisoformat(text[:10])
    # dateutil reads GMT+3 and CET+01:00 as hours behind, and cannot part a web server's year from its hour.
    text = re.sub(r"(?<=/\d{4}):|(?<![A-Za-z])(?![AP]M)[A-Z]{2,5}(?=[+-]\d\d?(:?\d\d)?$)", " ", text)
    moment: datetime = parser.parse(text, default=datetime.min, tzinfos=_stated_offset)
    if f"{moment.year:04}" not in text or (text.isdigit() and len(text) < 8):
        raise ValueError("no whole date")
    return moment


def _stated_offset(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise ValueError("a name such as CST or IST means several zones")
    return offset

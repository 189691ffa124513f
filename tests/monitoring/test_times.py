"""Timestamps as logs spell them, and the windows that they fall in."""

import time
from collections import Counter
from datetime import UTC, datetime
from itertools import pairwise
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from calibrant.errors import InputError
from calibrant.monitoring.times import NO_TIME, one_reading, period_for, read_time, spans

PARIS = ZoneInfo("Europe/Paris")


@pytest.mark.parametrize(
    "cell",
    [
        *("2026-03-13T10:30:00Z", "2026-03-13 11:30", "2026/3/13 11:30:00.250", "2026-03-13T05:30:00-05:00"),
        *("1773397800", "1773397800123", "1773397800.5", "20260313113000", "2026-03-13 10:30:00 UTC"),
        *("13/Mar/2026:03:30:00 -0700", "Fri, 13 Mar 2026 10:30:00 GMT", "March 13, 2026 1:30 PM GMT+3"),
        *("13.03.2026 11:30", "3/13/2026 11:30 AM"),
    ],
)
def test_times_as_logs_spell_them(cell):
    assert set(read_time(cell, PARIS)) - {NO_TIME} == {datetime(2026, 3, 13, 10, 30, tzinfo=UTC).timestamp()}


@pytest.mark.parametrize("cell", ["Mar 13 11:30:00", "26-03-13", "2026-13-03", "2026-03-13 10:30 CST", "46094", "soon"])
def test_a_time_that_would_take_a_guess_is_not_read(cell):
    assert read_time(cell, PARIS) == (NO_TIME, NO_TIME)


def test_one_order_of_day_and_month_holds_for_every_row():
    def days(*cells, pattern=None):
        times = one_reading(*np.array([read_time(cell, UTC, pattern) for cell in cells]).T, "logs")
        return [span.name for span in spans(Counter(times.tolist()), "day", UTC)]

    assert days("01-09-2018", "13-09-2018") == ["2018-09-01", "2018-09-13"]
    assert days("01-09-2018", "01-13-2018") == ["2018-01-09", "2018-01-13"]
    assert days("01-09-18", pattern="%d-%m-%y") == ["2018-09-01"]
    with pytest.raises(InputError, match="--time-format"):
        days("01-09-2018", "02-09-2018")
    with pytest.raises(InputError, match="all alike"):
        days("13-09-2018", "09-13-2018")


def test_windows_follow_the_stated_zone_and_not_the_machines(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "Asia/Tokyo")
        time.tzset()
        hours = read_time("2026-10-24 00:00", PARIS)[0] + 3600 * np.arange(73)[::-1]
        found = {every: list(spans(Counter(hours.tolist()), every, PARIS)) for every in ("hour", "day", "week")}
    time.tzset()
    assert [span.size for span in found["day"]] == [24, 25, 24] and len(found["hour"]) == 73
    for windows in found.values():
        assert all(early.last + 1 == late.first for early, late in pairwise(windows))
    assert [span.starts_at for span in found["week"]] == [datetime(2026, 10, 18, 22), datetime(2026, 10, 25, 23)]


@pytest.mark.parametrize(
    "cell",
    [
        "2026-03-13 10-30-00",
        "13.03.2026 10.30",
        "2026-03-13 10:30:00 +0000 UTC",
        "2026-03-13T11:30:00+01:00[Europe/Paris]",
        "Fri Mar 13 2026 11:30:00 GMT+0100 (Central European Standard Time)",
        "2026-03-13T10:30:00Z[UTC]",
        "2026-03-13 11:30:00 CET+01:00",
        "Mar 13, 2026 @ 10:30:00.123",
    ],
)
def test_times_as_programs_print_them(cell):
    assert read_time(cell, UTC)[0] == datetime(2026, 3, 13, 10, 30, tzinfo=UTC).timestamp()
    assert read_time("2026031310", UTC) == (NO_TIME, NO_TIME)


@pytest.mark.parametrize(
    ("a_day", "days", "period", "first"),
    [
        ([250], 28, "day", "2026-03-02"),
        ([400] * 5 + [100] * 2, 28, "week", "2026-W10"),
        ([50], 30, "week", "2026-W10"),
        ([10], 200, "month", "2026-03"),
        ([3], 400, "quarter", "2026-Q1"),
        ([20], 3, "week", "2026-W10"),
    ],
)
def test_the_default_period_is_the_shortest_with_enough_messages(a_day, days, period, first):
    start = read_time("2026-03-02 12:00", UTC)[0]
    quarters = {start + 86_400 * day: a_day[day % len(a_day)] for day in range(days)}
    assert period_for(quarters, 200, UTC) == period and next(spans(quarters, period, UTC)).name == first

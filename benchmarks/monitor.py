"""`python -m benchmarks.monitor`: the tables of docs/evidence/monitor.md. `alarms` or `scale` after it measures one.

The alarms are simulated on bots whose seeds, and whose new intents, played no part in the monitor's design.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from benchmarks import monitor_scale
from benchmarks.evidence import with_tables
from benchmarks.kept import FOLDER
from benchmarks.monitor_bots import Bot
from calibrant.arrays import Floats, Integers
from calibrant.dashboards.markup import markdown_table
from calibrant.monitoring.estimate import Estimate
from calibrant.monitoring.log_files import ENTRY
from calibrant.monitoring.topics import Said, Topic
from calibrant.monitoring.verdicts import ALARM, OK, WARNING
from calibrant.monitoring.windows import Examiner

# Each bot's data, its seed, and whether its labelled rows are a sample of its traffic.
BOTS = (
    ("Banking77", 1, True),
    ("Banking77", 3, False),
    ("CLINC150", 1, True),
    ("CLINC150", 3, False),
    ("curekart", 1, True),
    ("sofmattress", 1, True),
)
_SIZE, _UNCHANGED, _ARRIVALS, _NEW_SHARE, _BROKEN = 350, 100, 24, 0.12, 1.5
_OUT_OF_SCOPE_SHARES = (0.3, 0.45, 0.6, 0.75)
_TABLES = {
    "unchanged": ("Bound", "True error", "Warning", "Alarm", "Error of the estimate", "Interval held"),
    "topics": ("Intents", "In one window", "Within two", "Not `ok` within two", "Interval held"),
    "calm": ("From a new intent", "From more out of scope"),
}


class Judged(NamedTuple):
    """A window, with the truth about its accepted error."""

    rows: Integers
    status: str
    estimate: Estimate
    topics: list[Topic]
    error: float

    @property
    def held(self) -> bool:
        interval = self.estimate.accepted_error
        return interval is None or interval.low <= self.error <= interval.high


@dataclass
class Simulation:
    """Windows of a bot's traffic, judged by the code that judges logs."""

    bot: Bot
    seed: int

    @cached_property
    def _examiner(self) -> Examiner:
        return Examiner(self.bot.reference, self.bot.certificate)

    @cached_property
    def _generator(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    @cached_property
    def _said(self) -> list[Said]:
        bot, identities = self.bot, np.unique(np.char.lower(self.bot.texts), return_inverse=True)[1]
        columns = identities, bot.texts, bot.label, bot.label, bot.confidence, bot.accepted
        return list(map(Said, *(each.tolist() for each in columns)))

    def windows(self, shares: Floats, count: int) -> Iterator[Judged]:
        """One after another, after an unchanged one."""
        bot, before = self.bot, [self._said[row] for row in self._drawn(self.bot.usual)]
        for _ in range(count):
            rows, sample = self._drawn(shares), np.zeros(_SIZE, ENTRY)
            said = [self._said[row] for row in rows]
            for name in ("confidence", "in_scope", "accepted"):
                sample[name] = getattr(bot, name)[rows]
            sample["text"] = [each.identity for each in said]
            sample["odd_words"] = [bot.reference.spelling.odd_words(each.text) for each in said]
            seen, accepted = self._examiner.observe(sample, said, before), bot.accepted[rows]
            verdict, estimate = self._examiner.conclude(seen, accepted.mean())
            assert estimate
            wrong = (accepted & ~bot.correct[rows]).sum() / max(accepted.sum(), 1)
            yield Judged(rows, verdict.status, estimate, list(seen.topics), wrong)
            before = said

    def _drawn(self, shares: Floats) -> Integers:
        return self._generator.choice(len(shares), _SIZE, p=shares)

    def error_of(self, shares: Floats) -> float:
        return float(shares @ (self.bot.accepted & ~self.bot.correct) / (shares @ self.bot.accepted))

    def lines(self) -> dict[str, list[str]]:
        """Its line of each table."""
        bot, bound = self.bot, self.bot.certificate.max_error or 0
        quiet = list(self.windows(bot.usual, _UNCHANGED))
        statuses = Counter(window.status for window in quiet)
        misses = [
            abs(each.estimate.accepted_error.value - each.error) for each in quiet if each.estimate.accepted_error
        ]
        unchanged = [f"{bound:.0%}", f"{self.error_of(bot.usual):.1%}"]
        unchanged += [f"{statuses[status]} of {_UNCHANGED}" for status in (WARNING, ALARM)]
        unchanged += [f"{100 * np.mean(misses):.1f}", _count([window.held for window in quiet])]

        arrivals = [bot.new_intents[number % len(bot.new_intents)] for number in range(_ARRIVALS)]
        pairs = [list(self.windows((1 - _NEW_SHARE) * bot.usual + _NEW_SHARE * new, 2)) for new in arrivals]
        named = np.array([[_names(window, new) for window in pair] for pair, new in zip(pairs, arrivals, strict=True)])
        changed = [window for pair in pairs for window in pair]
        topics = [str(len(bot.new_intents)), _count(named[:, 0].tolist()), _count([bool(pair.any()) for pair in named])]
        topics += [_count([any(window.status != OK for window in pair) for pair in pairs])]
        topics += [_count([window.held for window in changed])]

        inside, outside = (bot.usual * rows / (bot.usual @ rows) for rows in (~bot.outside, bot.outside))
        mixes = [(1 - share) * inside + share * outside for share in _OUT_OF_SCOPE_SHARES]
        flooded = [
            window
            for mix in mixes
            if mix @ bot.outside > bot.usual @ bot.outside + 0.1
            for window in self.windows(mix, 10)
        ]
        broken = ([each for each in windows if each.error >= _BROKEN * bound] for windows in (changed, flooded))
        calm = [_count([window.status == OK for window in windows]) for windows in broken]
        return {"unchanged": unchanged, "topics": topics, "calm": calm}


def _names(window: Judged, new: Floats) -> bool:
    """Whether a topic raises the alarm, and most of its texts are the new intent's."""
    alarming = (topic for topic in window.topics if topic.is_certain and not topic.looks_known)
    return window.status == ALARM and any((new[window.rows[topic.members]] > 0).mean() > 0.5 for topic in alarming)


def _count(hits: list[bool]) -> str:
    return f"{sum(hits)} of {len(hits)}"


def alarm_tables(bots: Iterator[Bot]) -> dict[str, str]:
    """`bots` are those that BOTS describes."""
    tables = {name: [["Bot", "Labelled rows", *header]] for name, header in _TABLES.items()}
    for (data, seed, on_traffic), bot in zip(BOTS, bots, strict=True):
        for name, line in Simulation(bot, seed).lines().items():
            tables[name].append([data, "Traffic" if on_traffic else "Curated", *line])
            print(name, *tables[name][-1], sep=" | ", flush=True)
    return {name: markdown_table(lines) for name, lines in tables.items()}


def write(tables: dict[str, str]) -> None:
    page = FOLDER.parent / "monitor.md"
    page.write_text(with_tables(page.read_text("utf-8"), tables), "utf-8")


def main() -> None:
    parts = sys.argv[1:] or ["alarms", "scale"]
    if "alarms" in parts:
        write(alarm_tables(Bot.of(*each) for each in BOTS))
    if "scale" in parts:
        write({"scale": markdown_table(monitor_scale.lines())})


if __name__ == "__main__":
    main()

"""`python -m benchmarks.monitor`: the monitor on windows of test rows, beside two rivals, for docs/evidence/monitor.md.

It needs CLINC_OUTPUTS, an .npz of saved outputs, and in the store a run `near` on TRAFFIC_DIR's banking77-near.
Nothing is embedded: windows are drawn from rows that were scored once.
"""

import csv
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.monitor_windows import Bot, Rows, draw
from benchmarks.study import EVIDENCE, write_tables
from calibrant.dashboards.blocks import percent
from calibrant.dashboards.markup import markdown_table
from calibrant.distances._texts import words_in
from calibrant.monitoring.windows import ALARM

_SIZE, _RATES, _USUAL_RATE = 2000, (0.05, 0.22, 0.5), 0.22
_WINDOWS, _UNCHANGED_WINDOWS = 20, 100


def main() -> None:
    outputs = {"CLINC150": (os.environ["CLINC_OUTPUTS"], 0.03), "Banking77": ("near", 0.1)}
    errors = [["Dataset", "Out of scope", "Its share", "Accuracy", "Accepted error", "Mean confidence", "ATC", "Held"]]
    alarms = [["Dataset", "Certified for", "Unchanged", "Twice the bound", "Out of scope then"]]
    bots = {name: Bot.of(where, _USUAL_RATE, bound) for name, (where, bound) in outputs.items()}
    for name, bot in bots.items():
        errors += [[name, percent(rate), *mean_errors(bot, bot.test, rate)] for rate in _RATES]
        for each in (bot, Bot.of(outputs[name][0], _RATES[0], outputs[name][1])):
            alarms.append(
                [name, f"{each.bound:.0%} errors at {each.rate:.0%} out of scope", *alarm_counts(each, each.test)]
            )
    with (Path(os.environ["TRAFFIC_DIR"]) / "banking77-near" / "test.csv").open(encoding="utf-8") as file:
        topic_of = {_words(row["text"]): row["topic"] for row in csv.DictReader(file)}
    with (Path(os.environ["TRAFFIC_DIR"]) / "banking77-near" / "validation.csv").open(encoding="utf-8") as file:
        topic_of |= {_words(row["text"]): row["topic"] for row in csv.DictReader(file)}
    near = bots["Banking77"]
    tables = {
        "errors": errors,
        "alarms": alarms,
        "typos": [["Noise", "Error of accuracy", "Alarms"], *typos(near)],
        "topics": [["Window", "Among the first three", "Warning or alarm"], *new_topics(near, near.test, topic_of)],
    }
    write_tables(EVIDENCE / "monitor.md", {name: markdown_table(lines) for name, lines in tables.items()})


def mean_errors(bot: Bot, rows: Rows, rate: float) -> list[str]:
    """Mean absolute errors, ours and then the rivals' of accuracy, and how often our intervals held the truth."""
    known, found, held = bot.reference, [], []
    # Garg et al.'s threshold: as many reference rows lie above it as are right, at the certified share out of scope.
    weights = np.where(known.outside, bot.rate / known.outside.sum(), (1 - bot.rate) / (~known.outside).sum())
    threshold = np.quantile(
        known.readings.confidence, 1 - weights @ known.correct, weights=weights, method="inverted_cdf"
    )
    for seed in range(_WINDOWS):
        window = draw(rows, _SIZE, rate, seed)
        estimate, confidence = bot.mixture.estimate(window.readings), window.readings.confidence
        ours = estimate.oos_rate, estimate.accuracy, estimate.accepted_error
        truths = window.outside.mean(), window.correct.mean(), bot.accepted_error(window)
        pairs = [(figure, truth) for figure, truth in zip(ours, truths, strict=True) if figure]
        rivals = confidence.mean(), (confidence > threshold).mean()
        found.append([*(figure.value - truth for figure, truth in pairs), *(each - truths[1] for each in rivals)])
        held += [figure.low <= truth <= figure.high for figure, truth in pairs]
    return [*map(percent, np.abs(found).mean(0).tolist()), f"{np.mean(held):.0%}"]


def alarm_counts(bot: Bot, rows: Rows) -> list[str]:
    """At the certified share out of scope, and at the share that doubles the bound."""
    unchanged = [bot.judge(draw(rows, _SIZE, bot.rate, seed))[0] for seed in range(_UNCHANGED_WINDOWS)]
    rates = np.arange(bot.rate, 0.99, 0.01).tolist()
    rate = next(each for each in rates if bot.accepted_error(draw(rows, 50_000, each, 0)) >= 2 * bot.bound)
    doubled = [bot.judge(draw(rows, _SIZE, rate, seed))[0] for seed in range(_WINDOWS)]
    counts = (f"{sum(each.status == ALARM for each in found)} of {len(found)}" for found in (unchanged, doubled))
    return [*counts, f"{rate:.0%}"]


def typos(bot: Bot) -> Iterator[list[str]]:
    """Half of a window's messages are noisy copies of in-scope rows."""
    for name, noisy in bot.noisy.items():
        errors, alarms = [], 0
        for seed in range(_WINDOWS):
            window = draw(bot.test, _SIZE // 2, 2 * _USUAL_RATE, seed) + draw(noisy, _SIZE // 2, 0, seed)
            verdict, estimate, _ = bot.judge(window)
            errors.append(abs(estimate.accuracy.value - window.correct.mean()))
            alarms += verdict.status == ALARM
        yield [name, percent(float(np.mean(errors))), f"{alarms} of {_WINDOWS}"]


def new_topics(bot: Bot, rows: Rows, topic_of: Mapping[str, str]) -> Iterator[list[str]]:
    """Each unwanted intent in turn is taken out of the reference rows, and made 5% of a window.

    It is found if it is most of one of the first three groups.
    """
    tested, known = (np.array([topic_of.get(_words(text), "") for text in each.texts]) for each in (rows, bot.held_out))
    topics = sorted(set(tested) - {""})
    for size in (_SIZE, 800):
        found = flagged = 0
        for seed, topic in enumerate(topics):
            unaware = replace(bot, held_out=bot.held_out.take(np.flatnonzero(known != topic)))
            own = draw(rows.take(np.flatnonzero(tested == topic)), size // 20, 1, seed)
            window = own + draw(rows.take(np.flatnonzero(tested != topic)), size - size // 20, _USUAL_RATE, seed)
            verdict, _, groups = unaware.judge(window)
            found += any((members < size // 20).mean() > 0.5 for members in groups[:3])
            flagged += "a topic" in verdict.reason
        yield [f"{size:,}", f"{found} of {len(topics)}", f"{flagged} of {len(topics)}"]


def _words(text: str) -> str:
    return " ".join(words_in(text))


if __name__ == "__main__":
    main()

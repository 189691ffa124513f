"""Writes logs/: four weeks of the vendor's answers to travel messages. In the third, cruises come up."""

import csv
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

_FIRST_DAY, _WEEKS, _MESSAGES_A_WEEK = datetime(2026, 3, 2), 4, 600
_NEW_TOPIC, _NEW_FROM_WEEK, _NEW_SHARE = ("cruise", "ship"), 2, 0.15


def main() -> None:
    here, generator = Path(__file__).parent, np.random.default_rng(0)
    with (here / "answers.csv").open(encoding="utf-8") as file:
        answers = [(row["text"], row["predicted"], row["score"]) for row in csv.DictReader(file)]
    is_new = np.array([not set(text.lower().strip("?").split()).isdisjoint(_NEW_TOPIC) for text, *_ in answers])
    (here / "logs").mkdir(exist_ok=True)
    for week in range(_WEEKS):
        share, start = _NEW_SHARE * (week >= _NEW_FROM_WEEK), _FIRST_DAY + timedelta(weeks=week)
        chances = np.where(is_new, share / is_new.sum(), (1 - share) / (~is_new).sum())
        rows = generator.choice(len(answers), _MESSAGES_A_WEEK, p=chances)
        minutes = np.sort(generator.integers(7 * 24 * 60, size=_MESSAGES_A_WEEK)).tolist()
        times = (f"{start + timedelta(minutes=each):%Y-%m-%d %H:%M}" for each in minutes)
        with (here / "logs" / f"{start:%Y-%m-%d}.csv").open("w", encoding="utf-8", newline="") as file:
            lines = [(time, *answers[row]) for time, row in zip(times, rows, strict=True)]
            csv.writer(file, lineterminator="\n").writerows([("time", "text", "predicted", "score"), *lines])


if __name__ == "__main__":
    main()

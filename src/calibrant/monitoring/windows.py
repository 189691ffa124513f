"""An export with its reference rows, and what it makes of each window of logs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np

import calibrant.deploy.runtime.manifest as layout
from calibrant.arrays import Integers
from calibrant.deploy.export.reference_rows import ReferenceRows
from calibrant.deploy.runtime.predictor import Predictor
from calibrant.errors import InputError
from calibrant.hashing import file_digest
from calibrant.monitoring.curves import Interval
from calibrant.monitoring.estimate import Estimate, WindowEstimator
from calibrant.monitoring.logs import Logs
from calibrant.monitoring.topics import Topic, growing_topics
from calibrant.monitoring.verdict import FEWEST_MESSAGES, Promise, Verdict, judge

# Of a window's messages that are not accepted, so many are grouped.
MOST_GROUPED = 1000
# The texts of so many windows are held at once.
_WINDOWS_A_READ = 50
_EXAMPLES, _LONGEST_EXAMPLE = 3, 300


@dataclass(frozen=True)
class AuditFigures:
    """Figures from the labelled rows of a window's random sample."""

    labelled: int
    oos_rate: Interval
    accuracy: Interval
    accepted_error: Interval | None


@dataclass(frozen=True)
class Window:
    """`rows` are positions in the logs. `starts_at` is in UTC, and None for logs without times."""

    name: str
    starts_at: datetime | None
    rows: Integers
    measured: AuditFigures | None = None


@dataclass(frozen=True)
class Group:
    """A topic, with its `rows` in the logs, the most typical first."""

    topic: Topic
    rows: Integers
    nearest_intent: str
    examples: tuple[str, ...]


@dataclass(frozen=True)
class Assessment:
    """A window that is too small has no estimate and no groups."""

    window: Window
    verdict: Verdict
    estimate: Estimate | None = None
    groups: tuple[Group, ...] = ()


class MonitoredExport:
    """An exported folder, ready to judge windows. Raises InputError if it has no reference rows."""

    def __init__(self, folder: Path, model: str | Path | None = None) -> None:
        # A pass that finds nothing new needs no model.
        self.predictor = Predictor(folder, model, load_models=False)
        if layout.REFERENCE_ROWS not in self.predictor.manifest.sha256:
            raise InputError(
                f"{folder} has no reference rows, as an earlier calibrant wrote it or its run had too few labels; "
                "write it again with `calibrant export RUN --out NEW_FOLDER`"
            )
        self.folder, self.identity = folder, file_digest(folder / layout.MANIFEST)[:24]
        self.reference = ReferenceRows.load(folder / layout.REFERENCE_ROWS)
        certificate = self.predictor.manifest.thresholds
        self.accept_at = certificate.accept_at if certificate else None
        bound = certificate.max_error if certificate else None
        self.promise = Promise(bound, certificate.oos_rate) if certificate and bound else None
        self.estimator = WindowEstimator(self.reference, self.accept_at)

    def limits(self) -> Iterator[str]:
        """In words, what this export does not let the monitor see."""
        if self.promise is None:
            yield "This export promises no error bound, so only a change in the traffic can raise an alarm."
        if not self.estimator.knows_scope:
            yield "This export has too few out-of-scope rows to estimate their share; label some, and export again."
        if not self.reference.had_texts:
            yield "This export's rows had no texts, so groups are ranked by size and raise no alarm."

    def assess(self, logs: Logs, windows: Sequence[Window], with_texts: bool = True) -> Iterator[Assessment]:
        """Without texts, no word of any message is in the results."""
        accepted = self.estimator.accepts(logs.scores.readings)
        for start in range(0, len(windows), _WINDOWS_A_READ):
            batch = windows[start : start + _WINDOWS_A_READ]
            samples = [logs.sample(each.rows[~accepted[each.rows]], MOST_GROUPED) for each in batch]
            messages = logs.messages(np.concatenate(samples))
            for window, sample in zip(batch, samples, strict=True):
                measured = window.measured.accepted_error if window.measured else None
                if len(window.rows) < FEWEST_MESSAGES:
                    yield Assessment(window, judge(None, [], self.promise, measured))
                    continue
                estimate = self.estimator.estimate(logs.scores.readings.take(window.rows))
                texts = [" ".join(messages[row].example) for row in sample.tolist()]
                topics = topics_of(self.reference, self.estimator, estimate, texts, 1 - accepted[window.rows].mean())
                groups = tuple(_group(topic, logs, sample, texts, with_texts) for topic in topics)
                compared = [group.topic for group in groups] if self.reference.had_texts else []
                yield Assessment(window, judge(estimate, compared, self.promise, measured), estimate, groups)


def topics_of(
    reference: ReferenceRows, estimator: WindowEstimator, estimate: Estimate, texts: Sequence[str], share: float
) -> list[Topic]:
    """The growing topics among `texts`, a random sample of the `share` of a window that was not accepted."""
    expected = estimator.weights(estimate) * ~estimator.accepts(reference.readings)
    return growing_topics(texts, float(share) / len(texts), reference, expected) if texts else []


def _group(topic: Topic, logs: Logs, sample: Integers, texts: Sequence[str], with_texts: bool) -> Group:
    rows = sample[topic.members]
    if not with_texts:
        return Group(Topic((), topic.members, topic.share, topic.growth), rows, logs.usual_intent(rows), ())
    distinct = list(dict.fromkeys(texts[member][:_LONGEST_EXAMPLE] for member in topic.members))
    # Spread over its more typical half, since the very first are often one message reworded.
    examples = distinct[:: max(len(distinct) // (2 * _EXAMPLES), 1)][:_EXAMPLES]
    return Group(topic, rows, logs.usual_intent(rows), tuple(examples))

"""Windows of logs: what was served in each, and what an export makes of it."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

import calibrant.deploy.runtime.manifest as layout
from calibrant.certificate import Certificate
from calibrant.deploy.export.reference_rows import WORD_IN_DOUBT, MarkCounts, Readings, ReferenceRows
from calibrant.deploy.runtime.predictor import Predictor
from calibrant.deploy.runtime.spelling import plain_words
from calibrant.errors import InputError
from calibrant.monitoring.audit import AuditFigures
from calibrant.monitoring.estimate import Estimate, Interval, TrafficMixture
from calibrant.monitoring.log_files import DAMAGED, ENTRY, MESSAGE, NO_NAME, Entries, name_hash
from calibrant.monitoring.logs import Logs, Message, key_number, lowest_keys
from calibrant.monitoring.times import Span
from calibrant.monitoring.topics import Said, Topic, growing_topics
from calibrant.monitoring.verdicts import FEWEST_MESSAGES, Observed, Promise, Verdict, judge

# Of a window's messages, so many give its estimates, and so many of those are read again for their texts.
_MOST_ESTIMATED, _MOST_READ = 5000, 1000
# The texts of so many windows are held at once.
_WINDOWS_A_READ = 32
# Topics get most of the picked rows, since a new intent is learnt from them. They come from the latest few windows.
_AUDITED, _PICKED, _PICKED_FROM_TOPICS, _WINDOWS_PICKED_FROM = 500, 200, 150, 3


@dataclass(frozen=True)
class Window:
    """What one export served in a span of time. All of this is counted, and none of it estimated."""

    export_id: str
    span: Span
    # None if the export has no thresholds.
    accepted: Interval | None
    unreadable: int
    unknown_labels: Mapping[str, int]
    # Equal for the same messages and answers, in whatever order and files.
    digest: tuple[int, int]
    # The span just before it, whose messages may help to show a topic.
    before: Span | None = None
    measured: AuditFigures | None = None
    pooled: AuditFigures | None = None
    # Messages for which the classifier could not be asked. No estimate counts them.
    down: int = 0

    @classmethod
    def of(cls, logs: Logs, export_id: str, span: Span, before: Span | None) -> "Window":
        accepted = decided = unreadable = digest = down = 0
        unknown = Counter[int]()
        for entries in _served(logs, export_id, span):
            messages = entries[entries["kind"] == MESSAGE]
            accepted, decided = accepted + int(messages["accepted"].sum()), decided + int(messages["decided"].sum())
            unreadable += int((entries["kind"] == DAMAGED).sum())
            down += int(messages["down"].sum())
            digest += int(((messages["text"] ^ messages["label"]).astype(np.int64) + messages["time"]).sum())
            unknown.update(messages["unknown"][messages["unknown"] != NO_NAME].tolist())
        share = Interval.counted(accepted, span.size) if decided else None
        labels = Counter[str]()
        for name, count in unknown.items():
            labels[logs.names.get(name, "?")] += count
        return cls(export_id, span, share, unreadable, labels, (digest, accepted), before, down=down)


def _served(logs: Logs, export_id: str, span: Span) -> Iterator[Entries]:
    return (entries[entries["export"] == name_hash(export_id)] for entries in logs.scan(span.first, span.last))


def _sample(logs: Logs, export_id: str, span: Span) -> Entries:
    found = np.empty(0, ENTRY)
    for entries in _served(logs, export_id, span):
        found = lowest_keys(found, entries[(entries["kind"] == MESSAGE) & ~entries["down"]], _MOST_ESTIMATED)
    return found


@dataclass(frozen=True)
class Assessment:
    """A window that could not be judged has no estimate and no topics."""

    window: Window
    verdict: Verdict
    estimate: Estimate | None = None
    topics: tuple[Topic, ...] = ()


class Examiner:
    """Judges messages by an export's reference rows and its certificate."""

    def __init__(self, reference: ReferenceRows, certificate: Certificate | None) -> None:
        self.reference, self.accept_at = reference, certificate.accept_at if certificate else None
        bound = certificate.max_error if certificate else None
        self.promise = Promise(bound, certificate.oos_rate) if certificate and bound else None
        self.is_on_traffic = bool(certificate and certificate.on_traffic)
        self.mixture = TrafficMixture(reference, self.accept_at)

    @cached_property
    def _scopeless(self) -> TrafficMixture:
        """For logs that lack the chance of being in scope, whether or not the export gives one."""
        readings = replace(self.reference.readings, in_scope=np.full(len(self.reference.outside), np.nan))
        is_same = np.isnan(self.reference.readings.in_scope).all()
        return self.mixture if is_same else TrafficMixture(replace(self.reference, readings=readings), self.accept_at)

    def observe(self, sample: Entries, said: Sequence[Said], before: Sequence[Said]) -> Observed:
        """`said` are the first of the `sample`, and `before` those of the window before."""
        readings = Readings(sample["confidence"], sample["in_scope"], sample["odd_words"])
        mixture = self._scopeless if np.isnan(readings.in_scope).all() else self.mixture
        estimate = mixture.estimate(readings, sample["accepted"], sample["text"])
        rate = estimate.oos_rate.value if estimate.oos_rate else None
        if rate is not None and not self.reference.marks.is_traffic:
            # Only texts are then counted, and those that are out of scope tend to repeat less.
            rate = mixture.oos_rate_of(readings.take(np.unique(sample["text"], return_index=True)[1]))
        return Observed(len(sample), estimate, topics=growing_topics(said, before, self.reference.marks, rate))

    def conclude(self, seen: Observed, accepted: float) -> tuple[Verdict, Estimate | None]:
        """The estimate is widened by whatever casts doubt on it."""
        return judge(seen, self.promise), seen.estimate and seen.estimate.doubting(seen.unlike_reference, accepted)


class MonitoredExport:
    """An exported folder, ready to judge windows. Raises InputError if it has no reference rows."""

    def __init__(self, folder: Path, model: str | Path | None = None) -> None:
        # Only a table of messages that has not been scored before needs the model.
        self.predictor = Predictor(folder, model, load_models=False)
        if layout.REFERENCE_ROWS not in self.predictor.manifest.sha256:
            raise InputError(
                f"{folder} has no reference rows, as an earlier calibrant wrote it or its run had too few labels; "
                "write it again with `calibrant export RUN --out NEW_FOLDER`"
            )
        self.folder, self.identity, certificate = folder, self.predictor.id, self.predictor.manifest.thresholds
        accept_at = certificate.accept_at if certificate else None
        self.reference = ReferenceRows.load(folder / layout.REFERENCE_ROWS, accept_at)
        if layout.TOPICS in self.predictor.manifest.sha256:
            topics = json.loads((folder / layout.TOPICS).read_text("utf-8"))
            self.reference = replace(self.reference, marks=MarkCounts.from_json(topics))
        self.examiner = Examiner(self.reference, certificate)

    def limits(self) -> Iterator[str]:
        """In words, what this export does not let the monitor see."""
        if self.examiner.promise is None:
            yield "This export promises no error bound, so only a change in the traffic can raise an alarm."
        if not self.examiner.mixture.knows_scope:
            yield "This export has too few out-of-scope rows to estimate their share; label some, and export again."
        if self.examiner.promise and not self.examiner.is_on_traffic:
            yield "This export's bound counts each text once, so only an audit shows a frequent message that is wrong."
        if (kinds := self.reference.marks.kinds.tolist()) in ([], [WORD_IN_DOUBT]):
            yield "An earlier calibrant wrote this export, so fewer new topics can be found; export it again."
        elif WORD_IN_DOUBT not in kinds:
            yield "This export's rows had no texts, so a new topic shows only in the labels that it gets."

    def assess(self, logs: Logs, windows: Sequence[Window], with_texts: bool = True) -> Iterator[Assessment]:
        """Without texts, no word of any message is in the results."""
        for start in range(0, len(windows), _WINDOWS_A_READ):
            batch = windows[start : start + _WINDOWS_A_READ]
            judged = [window for window in batch if not self._why_unjudged(window)]
            wanted = {span for window in judged for span in (window.span, window.before) if span}
            samples = {span: _sample(logs, self.identity, span) for span in wanted}
            said = _said(logs, samples)
            for window in batch:
                seen = Observed(window.span.size, why_unjudged=self._why_unjudged(window))
                if not seen.why_unjudged:
                    before = said[window.before] if window.before else []
                    seen = self.examiner.observe(samples[window.span], said[window.span], before)
                yield self._assessment(window, seen, with_texts)

    def _assessment(self, window: Window, seen: Observed, with_texts: bool) -> Assessment:
        topics = tuple(topic if with_texts else replace(topic, words=(), examples=()) for topic in seen.topics)
        measured, pooled = (each.accepted_error if each else None for each in (window.measured, window.pooled))
        seen = replace(seen, size=window.span.size, topics=topics, unreadable=window.unreadable, down=window.down)
        if window.export_id != self.identity:
            return Assessment(window, judge(seen, None))
        seen = replace(seen, unknown_labels=window.unknown_labels, measured=measured, pooled=pooled)
        if table := self.predictor.manifest.table:
            seen = replace(seen, usually_unknown=table.invented)
        return Assessment(
            window, *self.examiner.conclude(seen, window.accepted.value if window.accepted else 1), topics
        )

    def _why_unjudged(self, window: Window) -> str:
        if window.export_id != self.identity:
            return f"the export {window.export_id} served it, and only that export's folder can judge it"
        is_small = window.span.size - window.down < FEWEST_MESSAGES
        return f"too few messages to judge, where {FEWEST_MESSAGES} are needed" * is_small

    def rows_to_label(
        self, logs: Logs, windows: Sequence[Window], labelled: Collection[str]
    ) -> tuple[list[Message], list[tuple[Message, str]]]:
        """A plain random sample of the messages that it served, and others that would teach most, each with why."""
        taken = np.array([key_number(key) for key in labelled], np.uint64)

        def is_open(entries: Entries) -> np.ndarray:
            return np.asarray((entries["export"] == name_hash(self.identity)) & ~np.isin(entries["key"], taken))

        picked, reasons, by_word = [np.empty(0, ENTRY)], list[str](), dict[str, str]()
        for latest in self.assess(
            logs, [window for window in windows if not self._why_unjudged(window)][: -_WINDOWS_PICKED_FROM - 1 : -1]
        ):
            sample = _sample(logs, self.identity, latest.window.span)
            for topic in latest.topics:
                picked.append(sample[topic.members])
                reasons += [f"growing topic: {', '.join(topic.words)}"] * len(picked[-1])
                by_word = dict.fromkeys(topic.words[:1], reasons[-1]) | by_word
        others = logs.sample(100 * _PICKED, is_open)
        # A topic was found in a few hundred messages. Its most telling word finds more of it among the rest.
        for row, text in enumerate(logs.texts(others[:_MOST_ESTIMATED]) if by_word else ()):
            if word := next((word for word in plain_words(text) if word in by_word), None):
                picked.append(others[row : row + 1])
                reasons.append(by_word[word])
        # An audit of all the messages of a short log would leave none from which to learn a new topic.
        audited = others[: min(_AUDITED, len(others) - len(others) // 3) if reasons else _AUDITED]
        doubt = np.abs(others["confidence"] - (self.examiner.accept_at or 0.5))
        entries = np.concatenate([*picked, others[np.argsort(doubt, kind="stable")]])
        firsts = np.sort(np.unique(entries["text"], return_index=True)[1])
        rows = firsts[is_open(entries[firsts]) & ~np.isin(entries["text"][firsts], audited["text"])]
        rows = np.r_[rows[rows < len(reasons)][:_PICKED_FROM_TOPICS], rows[rows >= len(reasons)]][:_PICKED]
        messages = logs.messages(np.concatenate([audited, entries[rows]]))
        if not all(message.answer.example for message in messages):
            raise InputError("these logs have messages without texts, which nobody can label; log the texts too")
        whys = [reasons[row] if row < len(reasons) else "near the threshold" for row in rows]
        return messages[: len(audited)], list(zip(messages[len(audited) :], whys, strict=True))


def _said(logs: Logs, samples: Mapping[Span, Entries]) -> dict[Span, list[Said]]:
    """The first of each sample with their texts, from one reading of the files."""
    firsts = {span: sample[:_MOST_READ] for span, sample in samples.items()}
    texts = iter(logs.texts(np.concatenate([np.empty(0, ENTRY), *firsts.values()])))
    return {
        span: [
            Said(identity, next(texts), logs.names.get(label, ""), logs.names.get(nearest or label, ""), *answer)
            for identity, label, nearest, *answer in each[
                ["text", "label", "nearest", "confidence", "accepted"]
            ].tolist()
        ]
        for span, each in firsts.items()
    }

"""A calibrator's certificates, from rows that informed neither its fit nor its choice."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from calibrant.arrays import Booleans, Floats
from calibrant.calibration.intents import IntentRows, IntentStanding, standings
from calibrant.calibration.levels import may_be_line, table_of
from calibrant.calibration.objections import contradiction, objection
from calibrant.calibration.partition import FIT_SHARE, TRAFFIC_FIT_SHARE, Partition, group_numbers
from calibrant.calibration.rules import LabelledEvidence, with_accepting, with_counts, with_effect, with_rejecting
from calibrant.calibration.spec import Spec
from calibrant.calibrators import TopLabelCalibrator
from calibrant.calibrators._base import Sample
from calibrant.certificate import Certificate, Evidence, IntentBound
from calibrant.data.labels import match_label
from calibrant.errors import InputError, unknown_name
from calibrant.outputs.source import OUT_OF_SCOPE_SET, TEST, UNLABELLED_SET, Role, RowSet
from calibrant.signals import REFERENCE, Signal

# The thresholds whose decisions are counted for the report. Confident models crowd just below 1.
_THRESHOLDS_TRIED = (*(step / 100 for step in range(100)), 0.995, 0.999, 1.0)
_OPTIONS_RATE = 0.95
# With too few rows to measure a rate, the labels that are at least this likely are offered.
_UNPROMISED_OPTION_AT = 0.1
_CHANCES_AT_ONCE = 2**20


class _Menu(NamedTuple):
    """The most options that one row can be offered, likeliest first."""

    chances: Floats
    is_right: Booleans
    of_right_label: float


@dataclass(frozen=True)
class Certifier:
    """Certifies a `method` that was fitted on the partition's fitting rows alone."""

    method: TopLabelCalibrator
    signals: tuple[Signal, ...]
    partition: Partition

    def certificate(self, spec: Spec) -> Certificate:
        """For the spec's `max_error`, or for its own `accept_at`. `advice` says why if none can be given."""
        asked = self._asked(spec)
        if spec.max_error is None:
            return self._completed(asked)
        if reason := objection(self.partition, spec):
            return replace(asked, advice=reason)
        if spec.picked or (spec.picked is None and may_be_line(spec.max_error)):
            passed_over = []
            for line in self._lines(asked, spec):
                if line.max_error == round(spec.max_error, 6):
                    return self._completed(line)
                passed_over.append(f"{line.max_error:g}")
            if spec.picked:
                raise InputError(
                    f"{spec.max_error:g} is no line of the table; with --picked, give one of {', '.join(passed_over)}"
                )
        for intent in (each for each in asked.intents if each.max_error > spec.max_error):
            raise InputError(
                f"the bound of {intent.label}, {intent.max_error:g}, is looser than the overall {spec.max_error:g}, "
                "which covers it too; state the loosest bound overall, and the stricter ones by intent"
            )
        rows, shares = (self._proposing, self._testing), self.partition.source.sampling.validation_shares
        found = with_accepting(asked, *rows, 1 - spec.confidence, oos_rate=spec.oos_rate, shares=shares)
        return self._completed(found)

    def table(self, spec: Spec) -> Iterator[Certificate]:
        """A certificate for each of several errors, which all hold at once. Or only one, to say why there are none."""
        asked = self._asked(replace(spec, max_error=None, accept_at=None))
        if reason := objection(self.partition, spec):
            return iter([replace(asked, advice=reason)])
        return map(self._completed, self._lines(asked, spec))

    def _lines(self, asked: Certificate, spec: Spec) -> Iterator[Certificate]:
        shares = self.partition.source.sampling.validation_shares
        return table_of(asked, self._proposing, self._testing, oos_rate=spec.oos_rate, shares=shares)

    def _asked(self, spec: Spec) -> Certificate:
        """All that is known before any row is tested."""
        source, test = self.partition.source, self.test
        on_traffic = source.sampling.is_traffic
        oos_rate = spec.oos_rate or 0.0
        # The rows' own share stands in only where they are the traffic, or where nothing is promised.
        if spec.oos_rate is None and test and (on_traffic or spec.accept_at is not None):
            oos_rate = float(test.outside.mean())
        return Certificate(
            certified=False,
            accept_at=spec.accept_at,
            reject_below=0.0,
            max_error=spec.max_error,
            oos_rate=oos_rate,
            confidence=spec.confidence,
            max_reject=spec.max_reject,
            on_traffic=on_traffic,
            checks_scope=(on_traffic or REFERENCE in source.columns) and self.certifying.evidence.in_scope is not None,
            checks_reading="unreadable" in source.columns,
            vouched=spec.vouch,
            intents=intent_bounds(spec.max_error_by_intent, source.classes.names, source.classes.refusals),
            max_options=spec.max_options,
        )

    def _completed(self, certificate: Certificate) -> Certificate:
        """From its thresholds to accept, unless the test rows contradict those."""
        source, test, on_traffic = self.partition.source, self.test, certificate.on_traffic
        if certificate.certified and test and not on_traffic and (reason := contradiction(certificate, test)):
            intents = tuple(replace(each, accept_at=None) for each in certificate.intents)
            certificate = replace(certificate, certified=False, accept_at=None, intents=intents, advice=reason)
        share = (1 - (TRAFFIC_FIT_SHARE if on_traffic else FIT_SHARE)) * source.sampling.validation_shares[0]
        certificate = with_rejecting(certificate, self.certifying, share)
        certificate = with_counts(self._with_options(certificate), self.certifying)
        return with_effect(certificate, test) if test else certificate

    def decision_counts(self, certificates: Sequence[Certificate]) -> Iterator[dict[str, object]]:
        """What the certified thresholds, and any other, decide for the rows on which a certificate is measured."""
        # The certificates share one rule for rejecting, except that each stops it at its own `accept_at`.
        rule, rows = max(certificates, key=lambda each: each.reject_below), self.test
        if rows is None or rule.reject_bound is None:
            return
        right = rows.wrong == 0
        kinds = {"n_right": right, "n_wrong": ~right & ~rows.outside, "n_out_of_scope": rows.outside}
        certified = (each.accept_at for each in certificates if each.accept_at is not None)
        for accept_at in sorted({*_THRESHOLDS_TRIED, *certified}):
            decisions = replace(rule, accept_at=accept_at).decide(rows.evidence)
            for decision in ("accept", "clarify", "reject"):
                counts = {name: int(((decisions == decision) & members).sum()) for name, members in kinds.items()}
                yield {"accept_at": accept_at, "decision": decision, **counts}

    def intent_standings(self, certificates: Sequence[Certificate], oos_rate: float | None) -> list[IntentStanding]:
        """Under the strictest of these that is certified. `oos_rate` is the one that was stated, if any."""
        if not (certified := [each for each in certificates if each.certified]):
            return []
        source, strictest = self.partition.source, min(certified, key=lambda each: each.max_error or 0)
        test, shares = None if strictest.on_traffic else self.test, source.sampling.validation_shares
        rows = IntentRows(self._proposing, self._testing, self._certifying_sample.labels, test, oos_rate, shares)
        return list(standings(strictest, len(certificates), source.classes, rows))

    @cached_property
    def certifying(self) -> LabelledEvidence:
        return self._judged(self.method, self.partition.by_set(self.partition.certifying))

    @cached_property
    def test(self) -> LabelledEvidence | None:
        """The rows on which a certificate's effect is measured. A sample of traffic has only its certifying rows."""
        source = self.partition.source
        if source.sampling.is_traffic:
            return self.certifying
        sets = [rows for rows in map(source.named, (TEST, OUT_OF_SCOPE_SET)) if rows]
        return self._judged(self.method, [(rows, np.ones(len(rows.labels), bool)) for rows in sets]) if sets else None

    @cached_property
    def _proposing(self) -> LabelledEvidence:
        return self._judged(self.method.forgetting_own_rows(), self.partition.by_set(self.partition.proposing))

    @cached_property
    def _testing(self) -> LabelledEvidence:
        """The certifying rows as the thresholds are tested on them.

        A table's answer is a refusal unless some row has it as its true label. So where only certifying rows make a
        label a class, its right answers are bound to be there. They are left out, and its wrong ones count.
        """
        source, rows, sample = self.partition.source, self.certifying, self._certifying_sample
        has_refusals = np.isin(sample.logits.argmax(1), source.classes.refusals).any()
        if not (source.sampling.came_with_answers and has_refusals) or "probabilities" in source.columns:
            return rows
        known = [self.partition.labels[self.partition.fitting], *(each.labels for each in source.having(Role.TRAIN))]
        is_own_witness = sample.correct & ~np.isin(sample.labels, np.concatenate(known))
        confidence = np.where(is_own_witness, 0.0, rows.evidence.confidence)
        return replace(rows, evidence=replace(rows.evidence, confidence=confidence))

    @cached_property
    def _certifying_sample(self) -> Sample:
        return self.partition.sample(self.partition.certifying, self.signals)

    def _judged(self, method: TopLabelCalibrator, parts: Sequence[tuple[RowSet, Booleans]]) -> LabelledEvidence:
        source = self.partition.source
        sample = Sample.of(*(source.sample(rows, self.signals).where(mask) for rows, mask in parts))
        unreadable = np.concatenate([source.unreadable(rows)[mask] for rows, mask in parts])
        outside = np.concatenate([(rows.labels[mask] < 0) & (rows.name != UNLABELLED_SET) for rows, mask in parts])
        evidence = Evidence.of(method, sample.logits, sample.distances, unreadable)
        return LabelledEvidence(evidence, ~sample.correct, sample.labels >= 0, outside, group_numbers(parts))

    def _with_options(self, certificate: Certificate) -> Certificate:
        """Split conformal prediction on the in-scope rows that would get options, and its rate under `max_options`."""
        rows, certificate = self.certifying, replace(certificate, option_at=_UNPROMISED_OPTION_AT)
        asked = np.flatnonzero(rows.inside & certificate.gets_options(rows.evidence)).tolist()
        if (rank := math.ceil(round((len(asked) + 1) * _OPTIONS_RATE, 9))) > len(asked):
            return certificate
        menus = self._menus(asked, certificate.max_options)
        option_at = float(sorted(menu.of_right_label for menu in menus)[-rank]) or _UNPROMISED_OPTION_AT
        certificate = replace(certificate, option_at=option_at)
        held = [menu.is_right[certificate.options(menu.chances)].any() for menu in menus]
        return replace(certificate, options_rate=float(np.mean(held)))

    def _menus(self, rows: list[int], most: int | None) -> list[_Menu]:
        """Of these certifying rows. The lines of a table share them, and no row keeps a chance for every class."""
        sample, known = self._certifying_sample, self._known_menus.setdefault(most, {})
        new, step = [row for row in rows if row not in known], _CHANCES_AT_ONCE // sample.logits.shape[1] + 1
        for part in (new[start : start + step] for start in range(0, len(new), step)):
            chances = self.method.label_chances(sample.logits[part], sample.distances[part])
            for row, label, its in zip(part, sample.labels[part], chances, strict=True):
                likeliest = np.argsort(-its, kind="stable")[:most]
                known[row] = _Menu(its[likeliest], likeliest == label, its[label])
        return [known[row] for row in rows]

    @cached_property
    def _known_menus(self) -> dict[int | None, dict[int, _Menu]]:
        return {}


def intent_bounds(
    errors: Mapping[str, float], labels: Sequence[str], refusals: Collection[int]
) -> tuple[IntentBound, ...]:
    """From the names that the owner typed. `refusals` are the columns of `labels` that are never accepted."""
    bounds: dict[int, IntentBound] = {}
    for name, error in errors.items():
        if (column := match_label(name, labels)) is None or column in refusals:
            raise unknown_name("intent", name, [label for at, label in enumerate(labels) if at not in refusals])
        bounds[column] = IntentBound(labels[column], column, error)
    return tuple(bounds[column] for column in sorted(bounds))

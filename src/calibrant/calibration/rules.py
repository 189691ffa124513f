"""From labelled evidence to a certificate, wherever the rows come from. Each function fills in one part of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy

from calibrant.arrays import Booleans, Floats, Integers
from calibrant.calibration.accepting import Scores, accept_threshold, could_pass, growth_needed, just_below
from calibrant.calibration.bound import Risk, typical_group
from calibrant.certificate import NO_ANSWER, PROBABLY_IN_SCOPE, Certificate, Evidence, IntentBound

# Rows are rejected in the order of one number. It is least for a refusal, then comes the chance of being in scope,
# shifted below 0, for a row that is probably out of scope, and then the confidence of the others.
_REFUSAL, _SCOPE_SHIFT = -2.0, -1.0
# Of the risk, where bounds by intent share it with the bound on all other labels.
_FOR_INTENTS = 0.5
# The most times their rows that are advised. A rare intent may need very many.
_MOST_GROWTH, _MOST_GROWTH_FOR_INTENT = 20, 1000


@dataclass(frozen=True)
class LabelledEvidence:
    """Messages with their outcomes. One whose label was left blank is wrong, and neither `inside` nor `outside`."""

    evidence: Evidence
    # Whether the classifier's label is wrong, as it always is out of scope. Rows that only propose may give a chance.
    wrong: Booleans | Floats
    inside: Booleans
    outside: Booleans
    # Equal for the rows of one user or conversation, and never negative. None for rows that were drawn one by one.
    groups: Integers | None = None

    @classmethod
    def unlabelled(cls, evidence: Evidence, groups: Integers | None = None) -> Self:
        """Rows to propose thresholds from, each as likely to be wrong as its confidence says."""
        everything = np.ones(len(evidence.confidence), bool)
        return cls(evidence, 1 - evidence.confidence, everything, ~everything, groups)

    def weights(self, oos_rate: float) -> Floats:
        """They sum to 1, of which the out-of-scope rows have that share."""
        return np.where(self.outside, oos_rate / max(self.outside.sum(), 1), (1 - oos_rate) / (~self.outside).sum())

    def scores(self, oos_rate: float | None) -> Scores:
        """With a stated `oos_rate`, the out-of-scope rows are set apart to be weighted to it."""
        apart = self.outside & (oos_rate is not None)
        return Scores(self.evidence.acceptance_score, np.asarray(self.wrong, np.float64), apart, self.groups)


def limits_of(
    asked: Certificate, risk: float, oos_rate: float = 0.0, tried: Sequence[bool] | None = None
) -> list[Risk]:
    """The bound of each of `asked.intents` and then that of all other labels, which divide the `risk` between them.

    One that is not `tried` leaves its part to the others.
    """
    assert asked.max_error is not None
    *intents, others = tried or [True] * (len(asked.intents) + 1)
    weights = [*(each * _FOR_INTENTS / max(sum(intents), 1) for each in intents), others * (1 - _FOR_INTENTS)]
    errors = [*(min(each.max_error, asked.max_error) for each in asked.intents), asked.max_error]
    return [
        Risk(error, oos_rate, 1 - risk * weight / (sum(weights) or 1))
        for error, weight in zip(errors, weights, strict=True)
    ]


def with_accepting(
    asked: Certificate,
    proposing: LabelledEvidence,
    certifying: LabelledEvidence,
    risk: float,
    *,
    oos_rate: float | None = None,
    floor: float = 0.0,
    shares: tuple[float, float] = (1.0, 1.0),
) -> Certificate:
    """The thresholds for the `max_error` and the `intents` of `asked`. The chance that any of them is false is `risk`.

    Each bounded intent is certified on its own rows, and all other labels together on theirs. No part may pass the
    overall error, so the whole does not. If the other labels are not certified, nothing is, and `advice` says why.

    Args:
        proposing: Rows from which the thresholds to test are taken. They must be independent of `certifying`.
        certifying: A random sample that has informed nothing else.
        oos_rate: The share to which the out-of-scope rows are weighted. None if they are drawn as the traffic is.
        floor: The least acceptance score that `certifying` was drawn from. No threshold is below it.
        shares: Of the in-scope and the out-of-scope rows that the owner adds, the shares that arrive here.
    """
    assert asked.max_error is not None
    proposed, tested = proposing.scores(oos_rate), certifying.scores(oos_rate)
    unbounded = tuple(IntentBound(each.label, each.column, each.max_error) for each in asked.intents)
    asked = replace(asked, certified=False, accept_at=None, intents=unbounded, advice=None, labels_needed=None)
    if not tested.sizes[0]:
        return replace(asked, advice="no in-scope row is left to certify on; label messages that are new")
    if oos_rate and not tested.sizes[1]:
        return replace(asked, advice="there are no out-of-scope rows to certify on; label about 200 to 500")

    rate, smoothed = oos_rate or 0.0, proposed.smoothed()
    parts = list(zip(_parts(unbounded, proposing.evidence), _parts(unbounded, certifying.evidence), strict=True))
    # An intent with too few rows to pass gets no risk. Only the proposing rows may tell.
    tried = [
        could_pass(proposed.only(rows), tested.sizes, Risk(limit.max_error, rate, 1 - risk * _FOR_INTENTS))
        for (rows, _), limit in zip(parts[:-1], limits_of(asked, risk), strict=False)
    ]
    has_others = not any(tried) or bool(proposed.only(parts[-1][0]).values.any())
    thresholds = [
        accept_threshold(smoothed.only(first), tested.only(second), limit, floor) if limit.confidence < 1 else None
        for (first, second), limit in zip(parts, limits_of(asked, risk, rate, [*tried, has_others]), strict=True)
    ]

    def rows_lacking(part: int, most: int) -> list[int]:
        """In scope and out of it, for this bound if it were stated beforehand. Empty if no such number will do."""
        (first, second), limit = parts[part], limits_of(asked, 1 - asked.confidence, rate)[part]
        if not (growth := growth_needed(proposed.only(first), tested.only(second), limit, most)):
            return []
        return list(map(in_tens, np.add(proposed.sizes, tested.sizes) * np.subtract(growth, 1) / shares))

    accept_at = NO_ANSWER if any(thresholds) and not has_others else thresholds[-1]
    if accept_at is not None:
        intents = (
            replace(
                intent,
                accept_at=at,
                labels_needed=None if at else sum(rows_lacking(n, _MOST_GROWTH_FOR_INTENT)) or None,
            )
            for n, (intent, at) in enumerate(zip(unbounded, thresholds, strict=False))
        )
        return replace(asked, certified=True, accept_at=accept_at, intents=tuple(intents))
    lacking = rows_lacking(-1 if has_others else tried.index(True), _MOST_GROWTH)
    has_blanks = bool((~certifying.inside & ~certifying.outside).any())
    advice = _advice(lacking, asked.on_traffic, oos_rate is not None, has_blanks)
    return replace(asked, advice=advice, labels_needed=sum(lacking) or None)


def _parts(intents: Sequence[IntentBound], evidence: Evidence) -> list[Booleans]:
    """The rows of each intent, and then all the others."""
    own = [evidence.answered_with(intent) for intent in intents]
    return [*own, ~np.any([np.zeros(len(evidence.confidence), bool), *own], axis=0)]


def _advice(lacking: list[int], on_traffic: bool, by_scope: bool, has_blanks: bool) -> str:
    if not lacking:
        advice = f"no threshold comes near that error, even with {_MOST_GROWTH} times the rows; allow more errors or "
        remedy = 'label the blank rows, which count as wrong (--out-of-scope "" says that no label fits them)'
        return advice + (remedy if has_blanks else "improve the model")
    kinds = "in-scope " if by_scope else "", "out-of-scope "
    listed = "and ".join(f"{n} more {kind}" for n, kind in zip(lacking, kinds, strict=True) if n)
    which = "drawn at random" if on_traffic else "with new texts"
    return f"too few rows to certify; add about {listed}labelled rows, {which}, to your data"


def with_rejecting(certificate: Certificate, certifying: LabelledEvidence, share: float = 1.0) -> Certificate:
    """Rejects as much as keeps `max_reject`: refusals first, then by the chance of scope, then by confidence.

    Of the in-scope rows that the owner adds, `share` arrive in `certifying`.
    """
    evidence, inside, risk = certifying.evidence, certifying.inside, 1 - certificate.confidence
    rank = evidence.confidence
    if certificate.checks_scope and evidence.in_scope is not None:
        rank = np.where(evidence.in_scope < PROBABLY_IN_SCOPE, evidence.in_scope + _SCOPE_SHIFT, rank)
    ranks = np.sort(np.where(evidence.confidence == 0, _REFUSAL, rank)[inside])
    # So few rows are rejected that they cannot show how they cluster. Each group is taken to act as one.
    group = 1.0 if certifying.groups is None else typical_group(np.bincount(certifying.groups, inside))
    # The limit is an order statistic. These are the bounds on the share rejected with 0, 1, 2... rows below it.
    rows, below = len(ranks), np.arange(len(ranks))
    bounds = scipy.special.betaincinv(below / group + 1, (rows - below) / group, 1 - risk)
    allowed = int((bounds <= certificate.max_reject).sum())
    limit, advice = float(ranks[allowed - 1]) if allowed else _REFUSAL, certificate.advice
    if not allowed and certificate.max_reject and advice is None:
        lacking = in_tens((group * math.log(risk) / math.log1p(-certificate.max_reject) - rows) / share)
        advice = (
            f"nothing is rejected, since {rows} in-scope rows cannot promise to reject at most "
            f"{certificate.max_reject:.1%} of such messages; add about {lacking} labelled in-scope rows to your "
            "data, or raise --max-reject"
        )
    return replace(
        certificate,
        advice=advice,
        rejects_refusals=limit > _REFUSAL,
        checks_scope=certificate.checks_scope and limit > _SCOPE_SHIFT,
        out_of_scope_below=PROBABLY_IN_SCOPE if limit >= 0 else just_below(max(limit - _SCOPE_SHIFT, 0)),
        reject_below=min(just_below(max(limit, 0)), certificate.accept_at or 1.0),
        reject_bound=float(bounds[allowed - 1]) if limit > _REFUSAL else 0.0,
    )


def with_counts(certificate: Certificate, certifying: LabelledEvidence) -> Certificate:
    """Adds what the thresholds do to the rows that certified them."""
    evidence, groups = certifying.evidence, certifying.groups
    accepted = certificate.decide(evidence) == "accept"

    def counts(rows: Booleans) -> dict[str, Any]:
        return {"n_accepted": int(rows.sum()), "n_wrong": int(certifying.wrong[rows].sum())}

    return replace(
        certificate,
        n_certifying=len(accepted),
        n_unreadable=int(evidence.unreadable.sum()),
        n_groups=None if groups is None else len(np.unique(groups)),
        intents=tuple(replace(each, **counts(accepted & evidence.answered_with(each))) for each in certificate.intents),
        **counts(accepted),
    )


def with_effect(certificate: Certificate, test: LabelledEvidence) -> Certificate:
    """Adds what the thresholds do to these rows, at the certificate's share out of scope and at their own."""
    outside, rate = test.outside, certificate.oos_rate or 0.0
    if not test.inside.any() or (rate and not outside.any()):
        return certificate
    decisions = certificate.decide(test.evidence)
    weights = test.weights(rate)
    accepted, clarified, rejected = (float(weights @ (decisions == each)) for each in ("accept", "clarify", "reject"))
    mistaken = (decisions == "accept") * test.wrong
    error = float(weights @ mistaken / accepted) if accepted else None
    # On traffic these are the certifying rows themselves, which are no check of the bound.
    can_check = error is not None and certificate.certified and not certificate.on_traffic
    return replace(
        certificate,
        test_error=error,
        test_accepted=accepted,
        test_clarified=clarified,
        test_rejected=rejected,
        test_rejected_in_scope=float((decisions[test.inside] == "reject").mean()),
        held_on_test=(error or 0) <= (certificate.max_error or 0) if can_check else None,
        observed_oos_rate=float(outside.mean()),
        observed_error=float(mistaken.sum() / (decisions == "accept").sum()) if accepted else None,
    )


def in_tens(rows: float) -> int:
    return math.ceil(rows / 10) * 10

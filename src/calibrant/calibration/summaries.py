"""Certificates, choices and comparisons in words, for commands and the report alike."""

from collections.abc import Iterator

from calibrant.calibration.calibrate import Calibration
from calibrant.calibration.candidates import Candidate, ModelOutputs
from calibrant.calibration.choice import Choice
from calibrant.calibration.comparison import Comparison
from calibrant.calibration.levels import ERROR_LEVELS, next_useful
from calibrant.certificate import ANY_ANSWER, NO_ANSWER, Certificate, IntentBound
from calibrant.data.tables.labelled import calibration_warning

# The figures that a comparison shows, by evaluation set and metric.
HEADLINE_FIGURES = {
    ("test", "ece"): "ECE",
    ("test", "brier_top"): "top-label Brier",
    ("noise_mean", "ece"): "noise ECE",
    ("out_of_scope", "auroc"): "AUROC",
    ("traffic", "ece"): "traffic ECE",
    ("traffic", "brier"): "traffic Brier",
}
# Beyond this, the test rows are no picture of the stated traffic.
_DIFFERENT_SHARE = 0.05
_IF_BEFOREHAND = "If you settled on it before you saw any figure, --no-picked gives it the whole risk."


def no_threshold(certificate: Certificate) -> str:
    bound = f" for {certificate.max_error:.1%} errors" if certificate.max_error else ""
    shares_risk = certificate.picked and certificate.labels_needed
    way_out = f" That error is a line of the table. {_IF_BEFOREHAND}" if shares_risk else ""
    return f"No threshold is certified{bound}: {certificate.advice}.{way_out}"


def threshold_in_words(accept_at: float, digits: int = 6) -> str:
    return {ANY_ANSWER: "any answer", NO_ANSWER: "no answer"}.get(accept_at, f"{accept_at:.{digits}f}")


def _accepting(accept_at: float) -> str:
    words = threshold_in_words(accept_at)
    return words if accept_at in (ANY_ANSWER, NO_ANSWER) else f"at a confidence of {words} or more"


def described(certificate: Certificate) -> Iterator[str]:
    """The rule, what is promised of it, and what it did, a sentence each. `accept_at` must be set."""
    c, sure = certificate, f"{certificate.confidence * 100:g}% confidence"
    reasons = {
        f"below {c.reject_below:.6f}": c.reject_below > 0,
        f"if its chance of being in scope is under {c.out_of_scope_below:.3g}": c.checks_scope,
        "if its confidence is 0": c.rejects_refusals and not c.reject_below,
    }
    rejecting = " or ".join(reason for reason, applies in reasons.items() if applies)
    rejecting = rejecting and f", reject a message {rejecting}"
    assert c.accept_at is not None
    but = f", except for {', '.join(each.label for each in c.intents)}" if c.intents else ""
    yield f"Accept {_accepting(c.accept_at)}{but}{rejecting}, and clarify otherwise."
    if c.certified:
        is_as_sampled = c.on_traffic and c.oos_rate in (None, c.observed_oos_rate)
        traffic = (
            "for traffic like the sample" if is_as_sampled else f"if {c.oos_rate:.1%} of the traffic is out of scope"
        )
        what = "accepted messages" if c.on_traffic else "the accepted distinct texts"
        yield f"With {sure}, at most {c.max_error or 0:.1%} of {what} are wrong or out of scope, {traffic}."
        yield (
            "The bound counts every message, with its repeats."
            if c.on_traffic
            else "The bound counts each text once, however often it is sent. A sample of traffic certifies messages."
        )
        yield from (_of_intent(each, c) for each in c.intents)
        if c.n_groups is not None:
            yield f"The bounds allow for dependence within each of {c.n_groups:,} groups, and so are approximate."
        if c.rounds:
            yield f"Of the labelled messages, {c.n_accepted:,} are accepted and {c.n_wrong:,} of those are wrong."
            yield f"It accepts {c.test_accepted or 0:.1%} of the logs. Nothing is promised of rejections or options."
            return
        yield (
            f"The error is a line of the table, whose lines share the risk so that any may be picked. {_IF_BEFOREHAND}"
            if c.picked
            else "The error is taken as stated beforehand. One that was picked from the table needs --picked."
        )
        if c.vouched:
            yield "The rows' owner vouched for them."
    else:
        yield "This threshold is your own and is uncertified: no error bound is promised."
    if c.reject_bound:
        together = f" Both bounds hold together with {(2 * c.confidence - 1) * 100:g}%." if c.certified else ""
        yield f"With {sure}, at most {c.reject_bound:.1%} of in-scope messages are rejected.{together}"
    if c.option_at is not None:
        most = f", at most {c.max_options}," if c.max_options else ""
        yield (
            f"The options offered to an in-scope message{most} held the right label {c.options_rate:.0%} of the time."
            if c.options_rate is not None
            else "Too few in-scope certifying rows were clarified to tell how often the options hold the right label."
        )
    yield from _effect(c)


def _of_intent(intent: IntentBound, certificate: Certificate) -> str:
    if intent.accept_at is not None:
        return (
            f"Accept {intent.label}: {_accepting(intent.accept_at)}. At most {intent.max_error:.1%} of those are "
            "wrong or out of scope, which holds together with the overall bound."
        )
    which = "drawn at random" if certificate.on_traffic else "with new texts"
    which = "in further rounds" if certificate.rounds else which
    remedy = (
        f"About {intent.labels_needed:,} more labelled rows, {which}, would change that."
        if intent.labels_needed
        else "The rows so far suggest no number of labels that would change that."
    )
    return f"Never accept {intent.label}, since {intent.max_error:.1%} errors are not certified for it. {remedy}"


def next_error_notes(calibration: Calibration, certificate: Certificate) -> Iterator[str]:
    """A line if the table has a looser error that accepts much more than the `certificate` of this calibration."""
    if not 0 < (certificate.max_error or 0) < ERROR_LEVELS[-1]:
        return
    if line := next_useful(certificate, calibration.certifier.table(calibration.spec)):
        share = "some" if line.test_accepted is None else f"{line.test_accepted:.1%}"
        yield (
            f"With {line.max_error or 0:.0%} errors, {share} of the traffic would be accepted. That is a line of the "
            f"table: --max-error {line.max_error:g} --picked."
        )


def _effect(c: Certificate) -> Iterator[str]:
    if c.test_accepted is None:
        return
    yield (
        f"On {'all the certifying rows' if c.on_traffic else 'test traffic'}: {c.test_accepted:.1%} accepted, "
        f"{c.test_clarified or 0:.1%} clarified, {c.test_rejected or 0:.1%} rejected "
        f"({c.test_rejected_in_scope or 0:.1%} of in-scope messages)."
    )
    if c.test_error is not None:
        held = {True: ", so the bound held", False: ", which is over the bound, but by no more than chance", None: ""}
        yield f"Errors among the accepted: {c.test_error:.1%}{held[c.held_on_test]}."
    if c.observed_error is not None and abs((c.observed_oos_rate or 0) - (c.oos_rate or 0)) > _DIFFERENT_SHARE:
        yield (
            f"Those figures are weighted to the stated {c.oos_rate:.1%} out of scope. Of the rows themselves, "
            f"{c.observed_oos_rate or 0:.1%} are out of scope and {c.observed_error:.1%} of the accepted are wrong."
        )


def method_notes(candidates: ModelOutputs, candidate: Candidate, calibration: Calibration) -> Iterator[str]:
    """Warnings about a fit, and a line if the run found another method clearly better."""
    yield from candidates.warnings
    if candidates.reason_to_wait:
        yield f"warning: {candidates.name} is not ready to ship. {candidates.reason_to_wait}"
    yield from (f"warning: {note}" for note in calibration.method.notes_)
    choice = candidates.stored_choice
    if (standing := choice.standings.get(candidate.series)) and standing.clearly_behind:
        yield f"{choice.best} was clearly better than {candidate.series} on validation rows; --method best takes it."


def comparison_notes(candidates: ModelOutputs, comparison: Comparison, choice: Choice[str]) -> Iterator[str]:
    yield from candidates.warnings
    by_reason: dict[str, list[str]] = {}
    for method, _, reason in (each.partition(": ") for each in comparison.left_out):
        by_reason.setdefault(reason, []).append(method)
    remarks = [
        f"left out {first}: {reason}" + (f" (and so {', '.join(dict.fromkeys(others))})" if others else "")
        for reason, (first, *others) in by_reason.items()
    ]
    remarks += [f"{series}: {note}" for series, each in comparison.calibrations.items() for note in each.method.notes_]
    for partition in [each.partition for each in comparison.calibrations.values()][:1]:
        remarks.insert(0, calibration_warning(int((partition.usable & (partition.labels >= 0)).sum())) or "")
    yield from (f"warning: {remark}" for remark in remarks if remark)
    worse: dict[object, list[str]] = {}
    for row in comparison.rows():
        name = HEADLINE_FIGURES.get((str(row["eval_set"]), str(row["metric"])))
        if name and row["versus_uncalibrated"] == "worse":
            worse.setdefault(row["series"], []).append(name)
    yield from (f"{series} is worse than no calibration in {', '.join(names)}." for series, names in worse.items())
    among = "of the run's methods, " if candidates.cells else ""
    if choice.best:
        yield f"Use {choice.best}: {among}it has the lowest top-label Brier score on held-out validation rows."

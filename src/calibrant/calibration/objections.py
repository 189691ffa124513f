"""Whether rows can carry a certificate. A run, `thresholds` and `export` all come through here."""

from dataclasses import replace

import numpy as np

from calibrant.calibration.bound import Risk, p_value_of_excess
from calibrant.calibration.partition import Partition, group_numbers
from calibrant.calibration.rules import LabelledEvidence
from calibrant.calibration.spec import Spec
from calibrant.certificate import ANY_ANSWER, Certificate
from calibrant.outputs.columns import FOLD, NO_FOLD

_CLEAR_CONTRADICTION = 0.01
# Real messages that match a training phrase repeat. If most texts that were sent once match, the sample trained it.
_MOST_COPIED_SHARE, _FEWEST_TO_TELL = 0.5, 20
# Real repeats leave at most about half of the texts with a multiple of any one count.
_MULTIPLIED_SHARE = 0.9
_STRAY_SHARE = 0.005
_VOUCH = "add --vouch (`vouch: true` in a suite)"


def objection(partition: Partition, spec: Spec) -> str | None:
    """Why nothing may be certified, with the remedy."""
    if spec.oos_rate is None and not partition.source.sampling.is_traffic:
        return (
            "the share of your traffic that is out of scope is not stated; give --oos-rate (`oos_rate` in a suite, "
            "and 0 if there is none), or a labelled sample of traffic"
        )
    if partition.source.sampling.lost_its_blanks:
        return "the sample's rows with a blank label were dropped, and may be its errors; run the suite again"
    if FOLD in partition.source.columns:
        everything = partition.by_set(np.ones_like(partition.usable))
        learnt = np.concatenate([rows.read(FOLD) for rows, _ in everything]) != NO_FOLD
        if (learnt & partition.certifying).any():
            return "the combination learnt from some of the rows that would now certify; run the suite again"
    groups = group_numbers(partition.by_set(np.ones_like(partition.usable)))
    if groups is not None and (count := groups.max() + 1) < _FEWEST_TO_TELL:
        return (
            f"the sample has only {count} group(s); --group names the column by which it was drawn, such as a user or "
            "a conversation, and needs a hundred or more of them"
        )
    return None if spec.vouch else _doubt(partition)


def contradiction(certificate: Certificate, test: LabelledEvidence) -> str | None:
    """Why thresholds that passed are refused all the same, if the test rows clearly break one of their bounds."""
    accepted, rate = certificate.decide(test.evidence) == "accept", certificate.oos_rate or 0.0
    bounds = [("the bound", accepted, certificate.max_error or 0.0)]
    bounds += [
        (f"the bound of {each.label}", accepted & test.evidence.answered_with(each), each.max_error)
        for each in certificate.intents
    ]
    for name, rows, max_error in bounds:
        counts = test.scores(rate).only(rows).counts(ANY_ANSWER, max_error)
        if p_value_of_excess(counts, Risk(max_error, rate)) <= _CLEAR_CONTRADICTION:
            return (
                f"the test rows clearly contradict {name}, with {counts.error(rate):.1%} errors among the "
                "accepted; draw the validation and the test rows alike, from what the model will meet"
            )
    return None


def _doubt(partition: Partition) -> str | None:
    """What looks wrong with the rows, but only their owner can know."""
    source, sampling = partition.source, partition.source.sampling
    if sampling.may_have_trained:
        return (
            "the model was trained elsewhere, perhaps on these very rows; give its training rows as `train` and new "
            f"ones as `test` or --traffic, or if it has seen none of these, {_VOUCH}"
        )
    if not sampling.is_traffic:
        return None
    if sampling.came_with_answers:
        table = source.as_given()
        rows = replace(partition, source=table).sample(np.ones_like(partition.usable), ())
        right = rows.correct[~np.isin(rows.logits.argmax(1), table.classes.refusals)]
        if min(right.sum(), (~right).sum()) <= _STRAY_SHARE * len(right):
            lacking = "wrong" if right.sum() > len(right) / 2 else "right"
            return (
                f"the table has almost no {lacking} answer, so it looks like half of a sample; give a folder with just "
                f"the successes and the errors, or if it is whole, {_VOUCH}"
            )
    inside = partition.labels >= 0
    text_numbers = partition.draw_rank[inside]
    times_sent = np.bincount(text_numbers)
    usual = int(np.bincount(times_sent[times_sent > 0]).argmax())
    if usual > 1 and len(times_sent) >= _FEWEST_TO_TELL and np.mean(times_sent % usual == 0) > _MULTIPLIED_SHARE:
        return (
            f"nearly every text is in the sample {usual} times or a multiple of that, as in copied files or with a row "
            f"for each annotator; give each message once, or if they were sent so often, {_VOUCH}"
        )
    copied = partition.trained_on[inside][times_sent[text_numbers] == 1]
    if len(copied) >= _FEWEST_TO_TELL and copied.mean() > _MOST_COPIED_SHARE:
        return (
            f"{copied.mean():.0%} of the texts that the sample has once are training texts, as if the model had been "
            f"trained on the sample; label new messages, or if it was not, {_VOUCH}"
        )
    return None

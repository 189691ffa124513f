"""Labels that are drawn only where they count: the plan, the rounds, and how often their certificates are false."""

from dataclasses import replace

import numpy as np
import pytest

from calibrant.calibration.aiming import Aim, Messages, risk_of_round
from calibrant.certificate import Certificate, IntentBound

ASKED = Certificate(False, None, 0.0, max_error=0.1, on_traffic=True)
BY_INTENT = replace(ASKED, intents=(IntentBound("cancel", 0, 0.05),))


class Traffic:
    """Texts that repeat by Zipf's law. None is surer than `least_error`, whatever its confidence says."""

    def __init__(self, seed, least_error=0.0, texts=4000, steepness=0.7):
        self.generator = generator = np.random.default_rng(seed)
        self.shares = (weights := np.arange(1.0, texts + 1) ** -steepness) / weights.sum()
        confidence, predicted = generator.beta(3, 0.7, texts), generator.choice(3, texts, p=[0.15, 0.45, 0.4])
        # The label "cancel" has half the bound, and so half the least error.
        wrong = generator.random(texts) < np.maximum(1 - confidence, np.where(predicted, 1, 0.5) * least_error)
        nothing = np.zeros(texts, bool)
        self.texts = Messages(confidence, nothing, predicted, np.arange(texts), nothing, wrong * 1.0)

    def logs(self, units, most_in_unit=1):
        """A user sends one text again and again, which is the strongest dependence there is."""
        sizes = self.generator.integers(1, most_in_unit + 1, units)
        texts = self.generator.choice(len(self.shares), units, p=self.shares)
        return replace(
            self.texts.take(texts.repeat(sizes)), unit=self.generator.integers(2**60, size=units).repeat(sizes)
        )

    def aim(self, asked, rows, most_in_unit=1):
        planning = self.logs(1000 // most_in_unit, most_in_unit)
        return Aim.of(asked, replace(planning, wrong=1 - planning.confidence), most_in_unit > 1, rows)

    def rounds(self, aim, count):
        logs, rounds = self.logs(16_000), []
        for _ in range(count):
            rounds.append(logs.take(aim.draw(logs, rounds)[0]))
        return rounds

    def accepted(self, certificate):
        """Each text's share of the traffic, and 0 if it is not accepted."""
        return self.shares * (certificate.decide(self.texts.evidence) == "accept")

    def breaks(self, certificate):
        accepted = self.accepted(certificate)
        return accepted @ self.texts.wrong > certificate.max_error * accepted.sum()


def test_the_rounds_risks_add_up_to_the_whole():
    assert sum(risk_of_round(number, 0.95) for number in range(1, 40)) == pytest.approx(0.05)


def test_rounds_double_and_hold_only_new_messages_that_could_be_accepted():
    traffic = Traffic(0, steepness=0.2)
    aim = traffic.aim(ASKED, 300)
    rounds = traffic.rounds(aim, 3)
    drawn = Messages.joined(rounds)
    assert list(map(len, rounds)) == [300, 600, 1200] == [aim.rows_of_round(number) for number in (1, 2, 3)]
    assert len(set(drawn.unit)) == len(drawn) and drawn.confidence.min() >= aim.strata[0].floor > 0.5
    first, second, third = (aim.certificate(rounds[:count]) for count in (1, 2, 3))
    assert (first.accept_at or 1) >= second.accept_at >= third.accept_at >= third.aimed_from == aim.strata[0].floor
    assert (first.accept_at or 1) > third.accept_at and (third.rounds, third.n_certifying) == (3, 2100)


def test_a_bad_later_round_takes_nothing_away():
    traffic = Traffic(0)
    first, second = traffic.rounds(aim := traffic.aim(ASKED, 500), 2)
    spoilt = replace(second, wrong=np.ones(len(second)))
    assert aim.certificate([first, spoilt]).accept_at == aim.certificate([first]).accept_at is not None


def test_the_rows_that_it_asks_for_accept_about_what_it_foretells():
    gaps = []
    for traffic in (Traffic(seed, steepness=0.2) for seed in range(6)):
        aim = traffic.aim(ASKED, None)
        gaps.append(traffic.accepted(aim.certificate(traffic.rounds(aim, 1))).sum() - sum(aim.forecast([])))
    assert abs(np.median(gaps)) < 0.05 and 100 <= aim.rows_of_round(1) <= 1000


def test_a_rare_intent_gets_rows_of_its_own_and_too_few_are_counted():
    traffic = Traffic(0, steepness=0.2)
    aim = traffic.aim(BY_INTENT, None)
    (drawn,) = traffic.rounds(aim, 1)
    assert (drawn.predicted == 0).mean() > 0.4 and aim.strata[0].floor > aim.strata[1].floor
    assert aim.certificate([drawn]).intents[0].accept_at >= aim.strata[0].floor

    aim = replace(aim, strata=(aim.strata[0]._replace(size=40), aim.strata[1]))
    (drawn,) = traffic.rounds(aim, 1)
    found = aim.certificate([replace(drawn, wrong=drawn.wrong * (drawn.predicted > 0))])
    assert found.certified and found.intents[0].accept_at is None
    assert found.intents[0].labels_needed >= aim.rows_of_round(2)
    assert not traffic.accepted(found)[traffic.texts.predicted == 0].any()


def test_an_intent_that_is_out_of_reach_leaves_the_other_labels_their_rows():
    hopeless = replace(ASKED, intents=(IntentBound("cancel", 0, 0.0001),))
    needs, few, many = (
        [stratum.size for stratum in Traffic(0, steepness=0.2).aim(hopeless, rows).strata] for rows in (None, 600, 2000)
    )
    assert needs[0] == 2000 and few == [300, 300] and many == [2000 - needs[1], needs[1]]


def test_groups_are_drawn_whole():
    traffic = Traffic(0)
    aim, logs = traffic.aim(ASKED, 500, 6), traffic.logs(2000, 6)
    drawn, is_full = aim.draw(logs)
    assert is_full and 430 < drawn.sum() < 570 and not set(logs.unit[drawn]) & set(logs.unit[~drawn])
    assert aim.certificate([logs.take(drawn)]).n_groups == aim.strata[0].size


def test_a_trained_text_counts_only_if_it_is_wrong():
    traffic = Traffic(0)
    (drawn,) = traffic.rounds(aim := traffic.aim(ASKED, 500), 1)
    assert not aim.certificate([replace(drawn, learnt=drawn.wrong == 0)]).certified
    assert aim.certificate([replace(drawn, learnt=drawn.wrong == 1)]) == aim.certificate([drawn])


@pytest.mark.slow
def test_two_rounds_fail_no_more_often_than_the_risk_allows(monkeypatch):
    """The true error lies close to the bound, on either side, at every threshold. The second round is always taken."""
    # Advice on how many labels to buy takes most of the time, and sets no threshold.
    monkeypatch.setattr(Aim, "_need", lambda *_: 500)
    monkeypatch.setattr(Aim, "_lacking", lambda *_: None)
    monkeypatch.setattr("calibrant.calibration.rules.growth_needed", lambda *_: None)
    certified = failed = 0
    for seed in range(400):
        traffic = Traffic(seed, least_error=(0.06, 0.08, 0.1, 0.105)[seed % 4])
        aim = traffic.aim(ASKED, 500)
        found = aim.certificate(traffic.rounds(aim, 2))
        certified, failed = certified + found.certified, failed + (found.certified and traffic.breaks(found))
    print(f"{certified} certified, and {failed} failed")
    assert failed <= 30 and certified >= 100

"""Simulated chatbots: a frozen head with a certificate, and the traffic from which its windows are drawn."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from benchmarks.monitor_data import NO_INTENT, Messages, messages_of
from calibrant.arrays import Booleans, Floats, Integers
from calibrant.calibration.calibrate import Calibration, calibrate
from calibrant.calibration.spec import Spec
from calibrant.certificate import Certificate, Evidence
from calibrant.classes import Classes
from calibrant.deploy.export.reference_rows import ReferenceRows, reference_rows_of
from calibrant.outputs.source import OutputSource, Role, RowSet, Sampling
from calibrant.signals import REFERENCE

HINT3 = ("curekart", "sofmattress")
_TRAINED = {"Banking77": 28, "CLINC150": 60}
_NEW_INTENTS, _PHRASES, _LABELLED, _OUT_OF_SCOPE = 24, 40, 1500, 0.15
# The texts that are ever sent, in scope and out of it, and of a new intent.
_TEXTS, _TEXTS_OF_NEW = 1500, 100
_HINT3_LABELLED, _HINT3_FEWEST_NEW = 1000, 20
# An owner states the lowest of these that can be certified.
_BOUNDS = (0.05, 0.1, 0.15, 0.2, 0.3)


@dataclass(frozen=True)
class Bot:
    """The arrays have a value for each of the dataset's messages. `usual` is its share of unchanged traffic."""

    reference: ReferenceRows
    certificate: Certificate
    texts: NDArray[np.str_]
    outside: Booleans
    correct: Booleans
    label: NDArray[np.str_]
    confidence: Floats
    in_scope: Floats
    accepted: Booleans
    usual: Floats
    # For each intent that neither the head nor the labelled rows have, its messages' shares of its traffic.
    new_intents: list[Floats]

    @classmethod
    def of(cls, name: str, seed: int, on_traffic: bool = True) -> Self:
        """Even seeds, on which the monitor was designed, have other new intents than odd ones.

        Its labelled rows are a sample of its traffic, or else distinct texts that the traffic does not have.
        """
        from calibrant.models.training.linear import fit_head

        messages, generator = messages_of(name), np.random.default_rng(seed)
        trained, phrases, new = (_hint3_intents if name in HINT3 else _intents)(name, messages, seed, generator)
        numbers = np.array([trained.index(each) if each in trained else -1 for each in messages.intents])
        usual = ~phrases & ~messages.is_phrase & ~np.isin(messages.intents, new)
        if name == "CLINC150":
            usual &= (numbers >= 0) | (messages.intents == NO_INTENT)

        def shares(rows: Booleans, texts: int) -> Floats:
            """HINT3's messages are real, and repeat as they do. The others repeat by Zipf's law."""
            ranks = 1 + generator.permutation(rows.sum())
            weights = np.ones(rows.sum()) if name in HINT3 else (ranks <= texts) / ranks
            found = np.zeros(len(rows))
            found[rows] = weights / weights.sum()
            return found

        kinds = (usual & (numbers >= 0), 1 - _OUT_OF_SCOPE), (usual & (numbers < 0), _OUT_OF_SCOPE)
        if not on_traffic:
            picked = [generator.choice(np.flatnonzero(rows), round(_LABELLED * part), False) for rows, part in kinds]
            labelled = np.concatenate(picked)
            for rows, _ in kinds:
                rows[labelled] = False
        traffic = shares(usual, 0) if name in HINT3 else sum(part * shares(rows, _TEXTS) for rows, part in kinds)
        if on_traffic:
            labelled = generator.choice(len(numbers), _HINT3_LABELLED if name in HINT3 else _LABELLED, p=traffic)

        head, _ = fit_head(messages.embeddings[phrases], numbers[phrases], len(trained))
        columns = dict.fromkeys(("embeddings", "mean_embeddings", REFERENCE), messages.embeddings)
        columns |= {"logits": messages.embeddings @ head.weight.T + head.bias, "texts": messages.texts.astype(object)}

        def rows_of(title: str, role: Role, rows: Integers | Booleans) -> RowSet:
            return RowSet(
                title, role, numbers[rows], {key: values[rows] for key, values in columns.items()}.__getitem__
            )

        sets = [rows_of("validation", Role.FIT, labelled), rows_of("train", Role.TRAIN, phrases)]
        known = frozenset(columns)
        source = OutputSource(Classes.in_order(tuple(trained)), sets, known, known, Sampling(is_traffic=on_traffic))
        calibration = _certified(source, None if on_traffic else _OUT_OF_SCOPE)
        arrivals = [shares((messages.intents == each) & ~messages.is_phrase, _TEXTS_OF_NEW) for each in new]
        sent = np.asarray(np.vstack([traffic, *arrivals]).any(0))
        sample = source.sample(rows_of("sent", Role.EVALUATE, sent), calibration.signals)
        evidence = Evidence.of(calibration.calibrator, sample.logits, sample.distances, np.zeros(len(sample), bool))
        reference, certificate = reference_rows_of(calibration), calibration.certificate
        assert reference and certificate and evidence.in_scope is not None
        return cls(
            reference=reference,
            certificate=certificate,
            texts=messages.texts[sent],
            outside=sample.labels < 0,
            correct=sample.correct,
            label=np.array(trained)[sample.logits.argmax(1)],
            confidence=evidence.confidence,
            in_scope=evidence.in_scope,
            accepted=certificate.decide(evidence) == "accept",
            usual=np.asarray(traffic)[sent],
            new_intents=[each[sent] for each in arrivals],
        )


def _certified(source: OutputSource, oos_rate: float | None) -> Calibration:
    fitted = calibrate(source, Spec(oos_rate=oos_rate, max_error=_BOUNDS[0]))
    for bound in _BOUNDS:
        calibration = replace(fitted, spec=replace(fitted.spec, max_error=bound))
        if calibration.certificate and calibration.certificate.certified:
            return calibration
    raise RuntimeError("no bound can be certified")


def _intents(
    name: str, messages: Messages, seed: int, generator: np.random.Generator
) -> tuple[list[str], Booleans, list[str]]:
    """The intents to train on, their training rows, and the new intents."""
    intents = np.setdiff1d(messages.intents, [NO_INTENT])
    new = generator.choice(intents[seed % 2 :: 2], _NEW_INTENTS, False).tolist()
    trained = generator.choice(np.setdiff1d(intents, new), _TRAINED[name], False).tolist()
    rows = [generator.choice(np.flatnonzero(messages.intents == each), _PHRASES, False) for each in trained]
    return trained, np.isin(np.arange(len(messages.texts)), rows), new


def _hint3_intents(
    name: str, messages: Messages, seed: int, generator: np.random.Generator
) -> tuple[list[str], Booleans, list[str]]:
    """Few of its intents have the messages to become new ones, so half of those that do are left out."""
    intents, counts = np.unique(messages.intents[~messages.is_phrase], return_counts=True)
    new = intents[(counts >= _HINT3_FEWEST_NEW) & (intents != NO_INTENT)][seed % 2 :: 2].tolist()
    trained = np.setdiff1d(messages.intents[messages.is_phrase], new).tolist()
    return trained, messages.is_phrase & np.isin(messages.intents, trained), new

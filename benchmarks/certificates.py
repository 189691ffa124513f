"""How much of the traffic that hindsight accepts a certificate accepts: the table of docs/evidence/certificates.md.

A table's cross-fitted `dac_plus` confidences stand for all the traffic, and each certificate draws its rows from them.
"""

import argparse
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from benchmarks.evidence import with_tables
from benchmarks.kept import FOLDER
from benchmarks.study import DATA, beside_store, run
from calibrant.arrays import Booleans, Floats
from calibrant.calibration.aiming import Aim, Messages
from calibrant.calibration.levels import table_of
from calibrant.calibration.rules import LabelledEvidence, with_accepting
from calibrant.certificate import Certificate, Evidence
from calibrant.dashboards.markup import markdown_table
from calibrant.storage.results.database import connect, query
from calibrant.storage.store import Store

_PAGE = FOLDER.parent / "certificates.md"
_ROWS_DRAWN, _RISK = 500, 0.05
# Unlabelled logs of 10,000 messages, divided as `certify` divides them.
_PLANNING_ROWS, _LOGGED_ROWS = 2000, 8000
# By suite and model: the table of answers, which has train.csv beside it, and its label for out of scope.
_TABLES = {
    "curekart/dialogflow": ("traffic/hint3/curekart/predictions-dialogflow.csv", "NO_NODES_DETECTED"),
    "sofmattress/dialogflow": ("traffic/hint3/sofmattress/predictions-dialogflow.csv", "NO_NODES_DETECTED"),
    "banking77/qwen": ("llm-answers/banking77-qwen3-30b/answers.csv", "oos"),
}
_ANSWERS = """SELECT traffic_confidence, correct FROM featured_cells JOIN stored.predictions USING (cell)
WHERE (suite, model, method) = (?, ?, 'dac_plus') AND eval_set IN ('test', 'out_of_scope') ORDER BY ALL DESC"""


@dataclass(frozen=True)
class Traffic:
    """All the messages that there are, from the most confident down."""

    confidence: Floats
    wrong: Booleans

    @classmethod
    def stored(cls, name: str) -> Self:
        with connect(Store().open()) as connection:
            if not (rows := query(connection, _ANSWERS, *name.partition("/")[::2])):
                raise SystemExit(f"the store has no dac_plus for {name}; give SUITE/MODEL of a run on a traffic sample")
        return cls(np.array([row["traffic_confidence"] for row in rows]), ~np.array([row["correct"] for row in rows]))

    def drawn(self, generator: np.random.Generator, count: int = _ROWS_DRAWN) -> LabelledEvidence:
        rows, none = generator.integers(len(self.wrong), size=count), np.zeros(count, bool)
        return LabelledEvidence(Evidence(self.confidence[rows], None, none), self.wrong[rows], ~none, none)

    def logged(self, generator: np.random.Generator, count: int) -> Messages:
        rows, none = generator.integers(len(self.wrong), size=count), np.zeros(count, bool)
        return Messages(self.confidence[rows], none, none * 0, np.arange(count), none, self.wrong[rows] * 1.0)

    def accepted(self, certificate: Certificate) -> Booleans:
        evidence = Evidence(self.confidence, None, np.zeros(len(self.wrong), bool))
        return np.asarray(certificate.decide(evidence) == "accept")

    def by_hindsight(self, max_error: float) -> float:
        """The largest share that any threshold accepts within the error."""
        counts = np.arange(1, len(self.wrong) + 1)
        can_end = (self.confidence > 0) & (np.diff(self.confidence, append=0) < 0)
        return float(counts[can_end & (self.wrong.cumsum() <= max_error * counts)].max(initial=0) / len(counts))


def stated(traffic: Traffic, asked: Certificate, generator: np.random.Generator) -> Certificate:
    return with_accepting(asked, traffic.drawn(generator), traffic.drawn(generator), _RISK)


def picked(traffic: Traffic, asked: Certificate, generator: np.random.Generator) -> Certificate:
    lines = table_of(asked, traffic.drawn(generator), traffic.drawn(generator))
    return next(line for line in lines if line.max_error == asked.max_error)


def aimed(traffic: Traffic, asked: Certificate, generator: np.random.Generator) -> Certificate:
    """The first round of `certify`, which sees no label but those that it draws."""
    planning = traffic.logged(generator, _PLANNING_ROWS)
    aim = Aim.of(asked, replace(planning, wrong=1 - planning.confidence), rows=_ROWS_DRAWN)
    logs = traffic.logged(generator, _LOGGED_ROWS)
    return aim.certificate([logs.take(aim.draw(logs)[0])])


class Way(NamedTuple):
    """A line of the table: how a certificate comes about, and how many are drawn."""

    max_error: float
    certify: Callable[[Traffic, Certificate, np.random.Generator], Certificate]
    draws: int = 200


WAYS = {
    "10% errors, stated beforehand": Way(0.1, stated),
    "10% errors, picked from the table": Way(0.1, picked, draws=60),
    "10% errors, aimed labels": Way(0.1, aimed),
    "5% errors, stated beforehand": Way(0.05, stated),
    "5% errors, aimed labels": Way(0.05, aimed),
}


def table(sources: Mapping[str, Traffic]) -> str:
    lines = [["", *sources]]
    for title, way in WAYS.items():
        lines.append([title, *(_measured(traffic, way) for traffic in sources.values())])
    for error in sorted({way.max_error for way in WAYS.values()}, reverse=True):
        shares = (f"{each.by_hindsight(error):.1%}" for each in sources.values())
        lines.append([f"Of all traffic, hindsight accepts at {error:.0%}", *shares])
    return markdown_table(lines)


def _measured(traffic: Traffic, way: Way) -> str:
    """The mean with its standard error, and how many of the draws broke their bound."""
    if not (best := traffic.by_hindsight(way.max_error)):
        return "out of reach"
    asked = Certificate(False, None, 0.0, max_error=way.max_error, on_traffic=True)
    found = [traffic.accepted(way.certify(traffic, asked, np.random.default_rng(seed))) for seed in range(way.draws)]
    parts = np.array([100 * accepted.mean() / best for accepted in found])
    broken = sum(traffic.wrong[accepted].sum() > way.max_error * accepted.sum() for accepted in found)
    return f"{parts.mean():.0f} ± {parts.std() / np.sqrt(way.draws):.0f}% ({broken} of {way.draws} failed)"


def _run(name: str) -> None:
    (suite, model), (answers, outside) = name.split("/"), _TABLES[name]
    dataset = {"name": suite, "train": (DATA / answers).with_name("train.csv"), "out_of_scope": outside}
    content = {"datasets": [dataset], "models": [{"name": model, "predictions": DATA / answers}], "methods": "dac_plus"}
    (file := beside_store(f"{suite}.yaml")).write_text(json.dumps(content, default=str), "utf-8")
    run(file)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.certificates", description=__doc__)
    parser.add_argument("others", metavar="SUITE/MODEL", nargs="*", help="only print the table, for these stored runs")
    parser.add_argument("--stored", action="store_true", help="take the store's latest runs as they are")
    arguments = parser.parse_args()
    for name in () if arguments.others or arguments.stored else _TABLES:
        _run(name)
    print(found := table({name: Traffic.stored(name) for name in arguments.others or _TABLES}))
    if not arguments.others:
        _PAGE.write_text(with_tables(_PAGE.read_text("utf-8"), {"certificates": found}), "utf-8")


if __name__ == "__main__":
    main()

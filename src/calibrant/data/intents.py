"""Intent datasets, which come with out-of-scope rows."""

import csv
from collections.abc import Collection, Sequence
from importlib.resources import files

import numpy as np

from calibrant.data.corpus import Corpus
from calibrant.data.hub import HubDataset, Reader
from calibrant.data.rows import Rows, concatenate
from calibrant.hashing import seed_of

CLINC = HubDataset("clinc/clinc_oos", "plus", ("text",), "intent")
BANKING77 = HubDataset("legacy-datasets/banking77", "default", ("text",), "label")
_HELD_OUT_INTENTS = 15


def clinc(reader: Reader) -> Corpus:
    train, validation, test = (reader.rows(CLINC, split) for split in ("train", "validation", "test"))
    return divide_by_scope(reader.label_names(CLINC, "train"), {"oos"}, train, validation, test, "sst2")


def banking77(reader: Reader) -> Corpus:
    names = reader.label_names(BANKING77, "train")
    train, test = reader.rows(BANKING77, "train"), reader.rows(BANKING77, "test")
    if reader.train_is_seen:
        # Such a model knows all the intents too, so none is out of its scope.
        return Corpus(names, train, *test.split(0.5, reader.seed), default_ood_source="clinc")
    generator = np.random.default_rng(seed_of(reader.seed, "held-out intents"))
    held_out = {names[i] for i in generator.permutation(len(names))[:_HELD_OUT_INTENTS]}
    return divide_by_scope(names, held_out, *train.split(0.85, reader.seed), test)


def travel(reader: Reader) -> Corpus:
    lines = files("calibrant.data").joinpath("travel/messages.tsv").read_text("utf-8").splitlines()
    records = list(csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))
    names = sorted({record["intent"] for record in records})
    rows = Rows([(r["text"],) for r in records], np.array([names.index(r["intent"]) for r in records]))
    train, rest = rows.split(0.5, reader.seed)
    return divide_by_scope(names, {"out_of_scope"}, train, *rest.split(0.4, reader.seed))


def divide_by_scope(
    names: Sequence[str],
    out_of_scope: Collection[str],
    train: Rows,
    validation: Rows,
    test: Rows,
    default_ood_source: str = "own",
) -> Corpus:
    """Takes the out-of-scope classes out of each split, and numbers the remaining ones from 0."""
    kept = np.array([name not in out_of_scope for name in names])
    renumbered = np.cumsum(kept) - 1

    def inside(rows: Rows) -> Rows:
        rows = rows.where(kept[rows.labels])
        return Rows(rows.examples, renumbered[rows.labels])

    def outside(rows: Rows) -> Rows:
        return rows.where(~kept[rows.labels]).out_of_scope()

    return Corpus(
        tuple(name for name in names if name not in out_of_scope),
        inside(train),
        inside(validation),
        inside(test),
        out_of_scope_test=outside(test),
        out_of_scope_own=concatenate([outside(train), outside(validation)]),
        default_ood_source=default_ood_source,
        out_of_scope_labels=tuple(name for name in names if name and name in out_of_scope),
    )

"""The built-in datasets: intents, sentiment and topics, and sentence pairs with a second domain."""

import csv
from dataclasses import replace
from importlib.resources import files

import numpy as np

from calibrant.data.corpus import Corpus, Rows, divide_by_scope
from calibrant.data.hub import HubDataset, Reader
from calibrant.errors import InputError
from calibrant.hashing import seed_of

CLINC = HubDataset("clinc/clinc_oos", "plus", ("text",), "intent")
BANKING77 = HubDataset("legacy-datasets/banking77", "default", ("text",), "label")
_HELD_OUT_INTENTS = 15

SST2 = HubDataset("stanfordnlp/sst2", "default", ("sentence",), "label")
IMDB = HubDataset("stanfordnlp/imdb", "plain_text", ("text",), "label")
NEWSGROUPS = HubDataset("SetFit/20_newsgroups", "default", ("text",), "label")
_SENTIMENTS = ("negative", "positive")

SNLI = HubDataset("stanfordnlp/snli", "plain_text", ("premise", "hypothesis"), "label")
MNLI = HubDataset("nyu-mll/glue", "mnli", ("premise", "hypothesis"), "label")
QQP = HubDataset("nyu-mll/glue", "qqp", ("question1", "question2"), "label")
TWITTER_PPDB = HubDataset("mteb/twitterurlcorpus-pairclassification", "default", ("sent1", "sent2"), "labels")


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
    return replace(divide_by_scope(names, held_out, *train.split(0.85, reader.seed), test), is_cut_from_train=True)


def travel(reader: Reader) -> Corpus:
    lines = files("calibrant.data").joinpath("travel/messages.tsv").read_text("utf-8").splitlines()
    records = list(csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))
    names = sorted({record["intent"] for record in records})
    rows = Rows([(r["text"],) for r in records], np.array([names.index(r["intent"]) for r in records]))
    train, rest = rows.split(0.5, reader.seed)
    return divide_by_scope(names, {"out_of_scope"}, train, *rest.split(0.4, reader.seed))


def sst2(reader: Reader) -> Corpus:
    train, validation = reader.rows(SST2, "train"), reader.rows(SST2, "validation")
    if not reader.train_is_seen:
        train, test = train.split(0.8, reader.seed)
    elif reader.has(SST2, "test_labelled"):
        test = reader.rows(SST2, "test_labelled")
    else:
        validation, test = validation.split(0.5, reader.seed)
    return Corpus(_SENTIMENTS, train, validation, test, default_ood_source="clinc")


def imdb(reader: Reader) -> Corpus:
    return Corpus(
        _SENTIMENTS,
        reader.rows(IMDB, "train"),
        *reader.rows(IMDB, "test").split(0.33, reader.seed),
        out_of_scope_test=sst2(replace(reader, train_is_seen=False)).test.out_of_scope(),
        default_ood_source="clinc",
    )


def newsgroups(reader: Reader) -> Corpus:
    table = reader.open(replace(NEWSGROUPS, texts=("label_text",)), "train").with_format("arrow")[:]
    names = dict(zip(table["label"].to_pylist(), table["label_text"].to_pylist(), strict=True))
    return Corpus(
        tuple(names.get(label, str(label)) for label in range(max(names) + 1)),
        reader.rows(NEWSGROUPS, "train"),
        *reader.rows(NEWSGROUPS, "test").split(0.5, reader.seed),
        default_ood_source="sst2",
    )


def snli(reader: Reader) -> Corpus:
    return Corpus(
        ("entailment", "neutral", "contradiction"),
        reader.rows(SNLI, "train"),
        *reader.rows(SNLI, "validation").split(0.5, reader.seed),
        shifts={"mnli": lambda: reader.rows(MNLI, "validation_matched").split(0.5, reader.seed)[1]},
        default_ood_source="qqp",
    )


def qqp(reader: Reader) -> Corpus:
    return Corpus(
        ("not_duplicate", "duplicate"),
        reader.rows(QQP, "train"),
        *reader.rows(QQP, "validation").split(0.5, reader.seed),
        shifts={"twitterppdb": lambda: _twitter_ppdb(reader)},
        optional_shifts=frozenset({"twitterppdb"}),
        default_ood_source="snli",
    )


def _twitter_ppdb(reader: Reader) -> Rows:
    """Takes one row per pair, or rows of three lists: both shapes are in circulation."""
    table = reader.open(TWITTER_PPDB, "test").with_format("arrow")[:]
    columns = [table[name].to_pylist() for name in (*TWITTER_PPDB.texts, TWITTER_PPDB.label)]
    if columns[0] and isinstance(columns[0][0], list):
        columns = [[cell for row in column for cell in row] for column in columns]
    first, second, labels = columns
    if not len(first) == len(second) == len(labels) or not set(labels) <= {0, 1}:
        raise InputError(
            "TwitterPPDB needs a sent1, a sent2 and a label of 0 or 1 for each pair; from the authors' "
            "votes out of six, write 1 for four or more, 0 for two or fewer, and drop the rest"
        )
    return Rows([(a or "", b or "") for a, b in zip(first, second, strict=True)], np.array(labels, np.int64))

"""Sentence-pair datasets, each with a second domain that shares its labels."""

import numpy as np

from calibrant.data.corpus import Corpus
from calibrant.data.hub import HubDataset, Reader
from calibrant.data.rows import Rows
from calibrant.errors import InputError

SNLI = HubDataset("stanfordnlp/snli", "plain_text", ("premise", "hypothesis"), "label")
MNLI = HubDataset("nyu-mll/glue", "mnli", ("premise", "hypothesis"), "label")
QQP = HubDataset("nyu-mll/glue", "qqp", ("question1", "question2"), "label")
TWITTER_PPDB = HubDataset("mteb/twitterurlcorpus-pairclassification", "default", ("sent1", "sent2"), "labels")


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

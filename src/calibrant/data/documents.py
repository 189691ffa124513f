"""Sentiment and topic datasets."""

from dataclasses import replace

from calibrant.data.corpus import Corpus
from calibrant.data.hub import HubDataset, Reader

SST2 = HubDataset("stanfordnlp/sst2", "default", ("sentence",), "label")
IMDB = HubDataset("stanfordnlp/imdb", "plain_text", ("text",), "label")
NEWSGROUPS = HubDataset("SetFit/20_newsgroups", "default", ("text",), "label")
_SENTIMENTS = ("negative", "positive")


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

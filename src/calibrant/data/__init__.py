"""Datasets. A declaration is a function from a `Reader` to a `Corpus`."""

from collections.abc import Callable

from calibrant.data.corpus import Corpus
from calibrant.data.hub import HubDataset, Reader
from calibrant.data.rows import Rows
from calibrant.registry import Registry

__all__ = ["Corpus", "HubDataset", "Reader", "Rows"]

DATASETS: Registry[Callable[[Reader], Corpus]] = Registry(
    "dataset",
    "calibrant.datasets",
    {
        "20news": "calibrant.data.documents:newsgroups",
        "banking77": "calibrant.data.intents:banking77",
        "clinc": "calibrant.data.intents:clinc",
        "imdb": "calibrant.data.documents:imdb",
        "qqp": "calibrant.data.pairs:qqp",
        "snli": "calibrant.data.pairs:snli",
        "sst2": "calibrant.data.documents:sst2",
        "travel": "calibrant.data.intents:travel",
    },
)

"""Datasets. A declaration is a function from a `Reader` to a `Corpus`."""

from collections.abc import Callable

from calibrant.catalogue import Registry
from calibrant.data.corpus import Corpus, Rows
from calibrant.data.hub import HubDataset, Reader
from calibrant.plugins import checks

__all__ = ["Corpus", "HubDataset", "Reader", "Rows"]

DATASETS: Registry[Callable[[Reader], Corpus]] = Registry(
    "dataset",
    "calibrant.datasets",
    checks.function_of("reader"),
    {
        "20news": "calibrant.data.builtin:newsgroups",
        "banking77": "calibrant.data.builtin:banking77",
        "clinc": "calibrant.data.builtin:clinc",
        "imdb": "calibrant.data.builtin:imdb",
        "qqp": "calibrant.data.builtin:qqp",
        "snli": "calibrant.data.builtin:snli",
        "sst2": "calibrant.data.builtin:sst2",
        "travel": "calibrant.data.builtin:travel",
    },
)

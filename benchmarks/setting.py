"""What every stage of the speed benchmark is given."""

from dataclasses import dataclass
from pathlib import Path

from calibrant.data import DATASETS, Corpus, Reader

BERT = "google-bert/bert-base-uncased"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TINY = "google/bert_uncased_L-2_H-128_A-2"


@dataclass(frozen=True)
class Setting:
    quick: bool
    mirror: Path | None
    scratch: Path

    @property
    def model(self) -> str:
        return MINILM if self.quick else BERT

    def corpus(self, name: str) -> Corpus:
        """With every public training row in `train`."""
        return DATASETS.get(name)(Reader(self.mirror, train_is_seen=True))

"""Sets of texts as artifacts."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from calibrant.arrays import Integers
from calibrant.data.corpus import Rows
from calibrant.storage.artifacts import Artifacts, Ref

TEXTS_FILE = "rows.parquet"


@dataclass(frozen=True)
class TextSet:
    """`key` covers texts and labels. `text_key` covers the texts, so new labels need no new embeddings."""

    key: str
    text_key: str
    size: int

    @classmethod
    def of(cls, rows: Rows) -> "TextSet":
        return cls(rows.key, rows.text_key, len(rows))

    @property
    def ref(self) -> Ref:
        return Ref("texts", self.key)

    def read(self, artifacts: Artifacts) -> Rows:
        table = pq.read_table(artifacts.path(self.ref) / TEXTS_FILE)
        pairs = zip(table["text"].to_pylist(), table["text_pair"].to_pylist(), strict=True)
        return Rows([(a,) if b is None else (a, b) for a, b in pairs], table["label"].to_numpy())

    def labels(self, artifacts: Artifacts) -> Integers:
        return np.array(pq.read_table(artifacts.path(self.ref) / TEXTS_FILE, columns=["label"])["label"])

    def groups(self, artifacts: Artifacts) -> Integers | None:
        with pq.ParquetFile(artifacts.path(self.ref) / TEXTS_FILE) as file:
            return np.array(file.read(["group"])["group"]) if "group" in file.schema_arrow.names else None


def write_rows(rows: Rows, folder: Path) -> None:
    columns = {
        "text": pa.array([example[0] for example in rows.examples], pa.large_string()),
        "text_pair": pa.array([e[1] if len(e) > 1 else None for e in rows.examples], pa.large_string()),
        "label": pa.array(rows.labels, pa.int64()),
    }
    columns |= {} if rows.groups is None else {"group": pa.array(rows.groups, pa.int64())}
    pq.write_table(pa.table(columns), folder / TEXTS_FILE, compression="zstd")

"""The public messages on which the monitor is measured, embedded once by MiniLM and kept beside the store."""

from dataclasses import dataclass

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from benchmarks.study import DATA, beside_store, read_table
from calibrant.arrays import Booleans, Floats
from calibrant.text import same_text

ENCODER, NO_INTENT = "sentence-transformers/all-MiniLM-L6-v2", "none"
_HUB = {"Banking77": ("legacy-datasets/banking77/default", "label"), "CLINC150": ("clinc/clinc_oos/plus", "intent")}
_CLINC_OUT_OF_SCOPE = 42


@dataclass(frozen=True)
class Messages:
    texts: NDArray[np.str_]
    intents: NDArray[np.str_]
    # HINT3's training phrases, which are no traffic.
    is_phrase: Booleans
    embeddings: Floats


def messages_of(name: str) -> Messages:
    """Of Banking77, CLINC150, or one of HINT3's bots."""
    if not (kept := beside_store(f"monitor-{name}.npz")).exists():
        from sentence_transformers import SentenceTransformer

        texts, intents, is_phrase = zip(*(_of_hub(name) if name in _HUB else _of_hint3(name)), strict=True)
        embeddings = SentenceTransformer(ENCODER, device="cpu").encode(list(texts), batch_size=128)
        np.savez(kept, texts=texts, intents=intents, is_phrase=is_phrase, embeddings=embeddings)
    with np.load(kept) as saved:
        return Messages(**saved)


def _of_hub(name: str) -> list[tuple[str, str, bool]]:
    folder, column = _HUB[name]
    rows = [
        row for path in sorted((DATA / "data" / folder).glob("*.parquet")) for row in pq.read_table(path).to_pylist()
    ]
    none = _CLINC_OUT_OF_SCOPE if name == "CLINC150" else None
    distinct = {same_text(row["text"]): row for row in rows}.values()
    return [(row["text"], NO_INTENT if row[column] == none else str(row[column]), False) for row in distinct]


def _of_hint3(name: str) -> list[tuple[str, str, bool]]:
    return [
        (row["sentence"], row["label"].replace("NO_NODES_DETECTED", NO_INTENT), part == "train")
        for part in ("train", "traffic")
        for row in read_table(DATA / "traffic" / "hint3" / name / f"{part}.csv")
    ]

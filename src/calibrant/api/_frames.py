"""What the API's functions take and give."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pandas import DataFrame

Location = str | Path


def resolved(given: Location) -> Path:
    return Path(given).expanduser().resolve()


def frame_of(rows: Sequence[Mapping[str, object]], notes: Iterable[str]) -> "DataFrame":
    import pyarrow

    frame = pyarrow.Table.from_pylist(rows).to_pandas(integer_object_nulls=True)
    frame.attrs["notes"] = list(notes)
    return frame

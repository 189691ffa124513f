"""What was served, as JSON Lines. docs/deploy.md describes the fields.

The file is opened for each batch, which goes out in one appending write. So threads and processes need no lock, a fork
inherits nothing, a kill loses no buffer, and a rotated file is replaced at the next batch.
"""

import json
import logging
import math
import os
import threading
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mmh3
import numpy as np

from calibrant.deploy.runtime.spelling import Spelling
from calibrant.errors import one_line
from calibrant.models.formats import Example
from calibrant.text import same_text

if TYPE_CHECKING:
    from calibrant.deploy.runtime.predictor import Prediction

FORMAT, FILE_NAME = 1, "decisions.jsonl"
_OF_PREDICTION = ("export", "label", "confidence", "in_scope", "decision", "certified", "options", "unreadable")
_TEXTS = ("text", "text_pair")
# Every other field of a line is the caller's.
FIELDS = frozenset(
    ("log_format", "id", "time", *_OF_PREDICTION, "distance", "nearest_label", "odd_words", "text_hash", *_TEXTS)
) | {"predicted", "score", "probabilities", "down"}
_DEEPEST = 8
_logger = logging.getLogger("calibrant")


class DecisionLog:
    """A predictor's `log`. It never raises: `unlogged` counts the answers that it lost, and `problem` says why.

    `problem` is None while the log is being written.
    """

    def __init__(self, place: Path, with_texts: bool, spelling: Spelling | None) -> None:
        self.path = place if place.suffix == ".jsonl" else place / FILE_NAME
        self.with_texts, self._spelling = with_texts, spelling
        self.problem: str | None = None
        # By thread, so that counting needs no lock for a fork to inherit.
        self._unlogged: dict[int, int] = {}
        # A wrong path should show before the first message does.
        self._append([])

    @property
    def unlogged(self) -> int:
        """How many answers were given and not logged."""
        return sum(self._unlogged.copy().values())

    def record(
        self,
        predictions: Sequence["Prediction"],
        examples: Sequence[Example],
        given: Sequence[Mapping[str, object]],
        ids: Sequence[object] | None,
        keep: Sequence[Mapping[str, object]] | None,
    ) -> None:
        """A line for each prediction. `examples` is empty for outputs without texts; `given` is a vendor's answers."""
        time = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")

        def line(row: int) -> bytes:
            own_id = None if ids is None else _plain(ids[row])
            entry = {"log_format": FORMAT, "id": new_id() if own_id in (None, "") else str(own_id), "time": time}
            entry |= self._fields(predictions[row], examples[row] if examples else ())
            entry |= _plain(given[row]) if given else {}
            for name, value in keep[row].items() if keep else ():
                entry[f"given_{name}" if name in FIELDS else str(name)] = _plain(value)
            # In ASCII, so that no cut falls inside a character, and no reader sees a line's end in a text.
            return json.dumps(entry, separators=(",", ":")).encode() + b"\n"

        self._append(map(line, range(len(predictions))), len(predictions))

    def _fields(self, prediction: "Prediction", example: Example) -> dict[str, object]:
        fields = {name: getattr(prediction, name) for name in _OF_PREDICTION}
        fields |= {"down": prediction.down} if prediction.down else {}
        fields["distance"] = _plain(prediction.distance)
        fields["nearest_label"] = prediction.nearest[0].label if prediction.nearest else None
        fields["odd_words"] = self._spelling.odd_words(" ".join(example)) if self._spelling and example else None
        # Long enough to tell repeats, and too short to single out a number that was guessed.
        digest = mmh3.hash(f"{prediction.export}\t{same_text(*example)}", signed=False)
        fields["text_hash"] = f"{digest:08x}" if example else None
        return fields | dict(zip(_TEXTS, example if self.with_texts else (), strict=False))

    def _append(self, lines: Iterable[bytes], count: int = 0) -> None:
        written = 0
        try:
            written = _append_lines(self.path, list(lines))
            problem = None if written == count else "the disk or the file is full"
        except Exception as error:  # Not even a value of the caller's that cannot be printed may fail an answer.
            problem = one_line(error) if isinstance(error, OSError) else type(error).__name__
        if written < count:
            thread = threading.get_ident()
            self._unlogged[thread] = self._unlogged.get(thread, 0) + count - written
        before, self.problem = self.problem, problem
        # Not a warning, which a filter could turn into an error.
        if problem and not before:
            _logger.error("cannot write the decision log %s (%s); answers go on, unlogged", self.path, problem)
        elif before and not problem:
            _logger.warning("the decision log %s is written again; %d answer(s) are missing", self.path, self.unlogged)


def new_id() -> str:
    """For a message that came without one."""
    return uuid.uuid4().hex


def _append_lines(path: Path, lines: list[bytes]) -> int:
    """Returns how many of the lines are now whole in the file."""
    # A second time if logrotate compressed and removed the file while it was open.
    for _ in range(2):
        with _opened(path) as file:
            content = b"".join(lines)
            size = os.write(file, content)
            whole, start = content.count(b"\n", 0, size), os.lseek(file, 0, os.SEEK_CUR) - size
            # A kill or a full disk left part of a line, which has now spoilt our first. Looking before the write
            # would take a lock. Nothing is read if logrotate has just truncated the file.
            if whole and start > 0 and os.pread(file, 1, start - 1) not in (b"\n", b""):
                repeated = size == len(content) and os.write(file, lines[0]) == len(lines[0])
                whole -= not repeated
            if os.fstat(file).st_nlink:
                break
    return whole


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    flags = os.O_RDWR | os.O_APPEND | os.O_CREAT
    try:
        file = os.open(path, flags, 0o600)
    except FileNotFoundError:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        file = os.open(path, flags, 0o600)
    try:
        yield file
    finally:
        os.close(file)


def _plain(value: Any, depth: int = 0) -> Any:
    """As strict JSON can hold it. One message's endless nesting must not cost the others of its batch their lines."""
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if depth > _DEEPEST:
        return None
    if isinstance(value, Mapping):
        return {str(name): _plain(each, depth + 1) for name, each in value.items()}
    return [_plain(each, depth + 1) for each in value] if isinstance(value, list | tuple) else str(value)

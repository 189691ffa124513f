"""The replies of LLMs. They were paid for, so each is written as it arrives, and nothing removes them.

`replies/<key>.jsonl` has those of one model and prompt: a line each, with a checksum and its text's hash.
"""

import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from filelock import FileLock

from calibrant.hashing import key_of
from calibrant.llm.endpoint import Endpoint, Llm, Server
from calibrant.llm.prompt import Prompt, Reply, Token
from calibrant.models.formats import Example
from calibrant.storage.files import replacing, write_whole

FOLDER = "replies"


def text_key(example: Example) -> str:
    return key_of(*example)


@dataclass(frozen=True)
class Replies:
    """Those of the store in the folder `root`. A `key` names a model and a prompt."""

    root: Path

    def answers(self, llm: Llm, examples: Iterable[Example]) -> Iterator[tuple[Example, Reply]]:
        """For each example that has one, the oldest reply that `llm` gave as it was measured."""
        unanswered = {text_key(example): example for example in examples}
        for line in _lines(self._path(llm.key)):
            if (found := _checked(line)) and found[0] in unanswered:
                fields = json.loads(found[1])
                reply = Reply(**fields | {"tokens": [Token(*token) for token in fields["tokens"]]})
                if not llm.change_in(reply):
                    yield unanswered.pop(found[0]), reply

    @contextmanager
    def keeping(self, llm: Llm) -> Iterator[Callable[[Example, Reply], None]]:
        """As `adding`. The last replies before the asking stops may be another model's, and are kept as that one's."""
        strays = list[tuple[Example, Reply]]()
        try:
            with self.adding(llm.key) as add:
                yield (
                    lambda example, reply: (
                        add(example, reply) if reply.model == llm.server.model else strays.append((example, reply))
                    )
                )
        finally:
            for example, reply in strays:
                with self.adding(replace(llm, server=replace(llm.server, model=reply.model)).key) as add:
                    add(example, reply)

    @contextmanager
    def adding(self, key: str) -> Iterator[Callable[[Example, Reply], None]]:
        """Gives a function that any thread may call. Another writer waits, and then finds what this one added."""
        one_at_a_time = threading.Lock()
        with self._appending(key) as append:

            def add(example: Example, reply: Reply) -> None:
                text, fields = text_key(example), json.dumps(asdict(reply), separators=(",", ":"))
                with one_at_a_time:
                    append(f'["{key_of(text, fields)}","{text}",{fields}]\n'.encode())

            yield add

    def damaged(self) -> list[Path]:
        """The files with a line that is not as it was written. A last line that a kill cut short is no damage."""
        files = sorted((self.root / FOLDER).glob("*.jsonl"))
        return [path for path in files if any(line.endswith(b"\n") and not _checked(line) for line in _lines(path))]

    def take(self, other: "Replies") -> None:
        """Adds the other store's replies to the texts that this one lacks."""
        for path in sorted((other.root / FOLDER).glob("*.jsonl")):
            with self._appending(path.stem) as append:
                known = {found[0] for line in _lines(self._path(path.stem)) if (found := _checked(line))}
                append(b"".join(line for line in _lines(path) if (found := _checked(line)) and found[0] not in known))
        for path in (other.root / FOLDER).glob("server-*.json"):
            if not (mine := self._made_folder() / path.name).exists():
                write_whole(mine, path.read_bytes())

    def server(self, endpoint: Endpoint, prompt: Prompt, wants_logprobs: bool) -> "NoteOfServer":
        name = key_of(endpoint.url, endpoint.id, prompt.fingerprint, wants_logprobs)
        return NoteOfServer(self.root / FOLDER / f"server-{name}.json")

    @contextmanager
    def _appending(self, key: str) -> Iterator[Callable[[bytes], None]]:
        self._made_folder()
        (self.root / "work").mkdir(exist_ok=True)
        with FileLock(self.root / "work" / f"replies-{key}.lock"):
            if not all(map(_checked, _lines(path := self._path(key)))):
                with replacing(path) as draft, draft.open("wb") as mended:
                    mended.writelines(line for line in _lines(path) if _checked(line))
            with path.open("ab") as file:

                def append(lines: bytes) -> None:
                    file.write(lines)
                    file.flush()
                    os.fsync(file.fileno())

                yield append

    def _made_folder(self) -> Path:
        (self.root / FOLDER).mkdir(exist_ok=True)
        return self.root / FOLDER

    def _path(self, key: str) -> Path:
        return self.root / FOLDER / f"{key}.jsonl"


@dataclass(frozen=True)
class NoteOfServer:
    """What an endpoint was last found to be, so that a rerun finds its replies without a request."""

    path: Path

    def read(self, listed_models: str | None) -> Server | None:
        """None if there is no note, or if the server now lists other models than it did."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            note = json.loads(self.path.read_bytes())
            if listed_models in (None, note["listed_models"]):
                return Server(**note["server"])
        return None

    def write(self, server: Server, listed_models: str | None) -> None:
        self.path.parent.mkdir(exist_ok=True)
        write_whole(self.path, json.dumps({"server": asdict(server), "listed_models": listed_models}).encode())

    def forget(self) -> None:
        self.path.unlink(missing_ok=True)


def _lines(path: Path) -> Iterator[bytes]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        yield from file


def _checked(line: bytes) -> tuple[str, str] | None:
    """A whole line's text key, and its reply as JSON."""
    with suppress(ValueError):
        checksum, text, fields = line.decode("ascii").removeprefix("[").removesuffix("]\n").split(",", 2)
        if line.endswith(b"\n") and checksum == f'"{key_of(text[1:-1], fields)}"':
            return text[1:-1], fields
    return None

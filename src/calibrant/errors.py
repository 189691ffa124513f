"""Errors and problems, which reach the user as one line."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

# The command's exit codes. A comparison that could not be made, or that the rows cannot settle, is UNSETTLED.
FAILED, BAD_INPUT, UNSETTLED, INTERRUPTED, TERMINATED = 1, 2, 3, 130, 143


class InputError(ValueError):
    """Bad input. The message is one line with the cause and the remedy; the command exits 2."""


class UnavailableError(InputError):
    """A dataset or model cannot be had, from the Hub or from a mirror."""


class RunError(RuntimeError):
    """The input was fine, but the work could not be done. The command exits 1."""


@dataclass(frozen=True)
class Problem:
    """Something to know about a run. It is a row of the view `problems`."""

    kind: Literal["failed", "regression", "unsettled", "skipped", "warning", "dropped"]
    subject: str
    message: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.subject}: {self.message}"


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    choices = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1)
    remedy = f"did you mean '{nearest[0]}'?" if nearest else f"use one of: {', '.join(choices)}"
    return InputError(f"unknown {kind} {name!r}; {remedy}")


def without_secrets(text: str) -> str:
    """Drops the user and password from any URL in the text."""
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def one_line(error: BaseException, limit: int = 200) -> str:
    """A library's message, cut to fit inside one of ours."""
    text = without_secrets(" ".join(str(error).split())) or type(error).__name__
    return text if len(text) <= limit else text[: limit - 3] + "..."


def describe_failure(error: Exception) -> str:
    # By text, because Arrow, safetensors and SQLite each wrap the system's error in their own.
    if any(words in str(error) for words in ("No space left", "Disk quota exceeded", "disk is full")):
        return "the disk is full; free some space (see `calibrant store clean`) and run again"
    message = one_line(error, 400)
    return message if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {message}"

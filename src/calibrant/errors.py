"""Errors and problems, which reach the user as one line."""

import difflib
import re
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

# The command's exit codes. A comparison that could not be made, or that the rows cannot settle, is UNSETTLED.
FAILED, BAD_INPUT, UNSETTLED, INTERRUPTED, TERMINATED = 1, 2, 3, 130, 143
# The files and folders of plugins and of users' own code that this process has loaded.
PLUGIN_PATHS: set[str] = set()
_MOST_FRAMES = 3


class InputError(ValueError):
    """Bad input. The message is one line with the cause and the remedy; the command exits 2."""


class UnavailableError(InputError):
    """A dataset or model cannot be had, from the Hub or from a mirror."""


class RunError(RuntimeError):
    """The input was fine, but the work could not be done. The command exits 1."""


class CancelledError(RunError):
    """The run was cancelled in Prefect."""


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


def place_in_plugin(error: BaseException) -> str:
    """The innermost calls in a plugin's code that led to the error, as a suffix for its message. Often empty."""
    frames = [
        f"{frame.filename}, line {frame.lineno}, in {frame.name}"
        for frame in reversed(traceback.extract_tb(error.__traceback__))
        if not PLUGIN_PATHS.isdisjoint([frame.filename, *map(str, Path(frame.filename).parents)])
    ]
    return f" (at {', called from '.join(frames[:_MOST_FRAMES])})" if frames else ""


def describe_failure(error: BaseException) -> str:
    # By text, because Arrow, safetensors and SQLite each wrap the system's error in their own.
    if any(words in str(error) for words in ("No space left", "Disk quota exceeded", "disk is full")):
        return "the disk is full; free some space (see `calibrant store clean`) and run again"
    message = one_line(error, 1000 if isinstance(error, InputError | RunError) else 400) + place_in_plugin(error)
    return message if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {message}"

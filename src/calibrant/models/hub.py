"""Downloads from the Hugging Face Hub. A model there is `org/name`, or `org/name@revision`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from calibrant.errors import UnavailableError, one_line
from calibrant.retrying import with_retries

T = TypeVar("T")


def download(location: str, patterns: list[str]) -> Path:
    """The model's folder in the Hub's cache, which then holds the files that match `patterns`."""
    from huggingface_hub import snapshot_download

    repository, _, revision = location.partition("@")
    found = _ask(location, lambda: snapshot_download(repository, revision=revision or None, allow_patterns=patterns))
    return Path(found)


def list_files(location: str) -> list[Path]:
    from huggingface_hub import list_repo_files

    repository, _, revision = location.partition("@")
    return list(map(Path, _ask(location, lambda: list_repo_files(repository, revision=revision or None))))


def _ask(location: str, request: Callable[[], T]) -> T:
    try:
        return with_retries(request)
    except Exception as error:  # the Hub's client and its HTTP library share no base class
        hub = os.environ.get("HF_ENDPOINT", "the Hugging Face Hub")
        raise UnavailableError(
            f"model {location!r} is not a folder and cannot be had from {hub} ({one_line(error, 100)}); "
            "check its id and the connection, set HF_TOKEN if it is private, or give a folder"
        ) from error

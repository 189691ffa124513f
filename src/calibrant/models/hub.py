"""Downloads from the Hugging Face Hub. A model there is `org/name`, or `org/name@revision`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from calibrant.errors import UnavailableError, one_line


def download(location: str, patterns: Sequence[str]) -> Path:
    """The model's folder in the Hub's cache, which then holds the files that match `patterns`."""
    from huggingface_hub import snapshot_download

    with _on_hub(location) as (repository, revision):
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(patterns)))


def list_files(location: str) -> list[Path]:
    from huggingface_hub import list_repo_files

    with _on_hub(location) as (repository, revision):
        return list(map(Path, list_repo_files(repository, revision=revision)))


def require_cached(location: str, names: Sequence[str]) -> None:
    """For files that a model may do without: each must be in the cache, or be known not to exist.

    Offline, `download` gives whatever an earlier program left in the cache.
    """
    from huggingface_hub import get_cached_repo_tree, try_to_load_from_cache
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    with _on_hub(location) as (repository, revision):
        try:
            # With a list of the files, `download` has checked for itself.
            get_cached_repo_tree(repository, revision=revision)
        except CachedRepoTreeNotFoundError:
            if absent := [name for name in names if not try_to_load_from_cache(repository, name, revision=revision)]:
                raise FileNotFoundError(f"its cached copy lacks {', '.join(absent)}") from None


@contextmanager
def _on_hub(location: str) -> Iterator[tuple[str, str | None]]:
    """Gives the repository and the revision, and turns any failure into one line."""
    repository, _, revision = location.partition("@")
    try:
        yield repository, revision or None
    except Exception as error:  # the Hub's client and its HTTP library share no base class
        hub = os.environ.get("HF_ENDPOINT", "the Hugging Face Hub")
        cause = one_line(error, 400).rpartition("is incomplete: ")[2][:150]
        raise UnavailableError(
            f"model {location!r} is not a folder and cannot be had from {hub} ({cause}); "
            "check its id and the connection, set HF_TOKEN if it is private, or give a folder"
        ) from error

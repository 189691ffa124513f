"""Flips one bit of a stored file, or cuts it short, and sees whether a figure or an export changes unannounced."""

import io
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from itertools import cycle, islice
from pathlib import Path
from random import Random

from benchmarks.timing import Line
from calibrant.cli.main import dispatch
from calibrant.hashing import file_digest
from calibrant.storage.store import Store

_VIEWS = "results", "thresholds", "predictions", "reliability", "phi_curves", "stored.draws", "checkpoints", "texts"
_DIGESTS = " UNION ALL ".join(f"SELECT '{v}' AS name, sum(hash(t))::TEXT FROM {v} t" for v in _VIEWS) + " ORDER BY ALL"


def faults(store: Store, count: int) -> Iterator[Line]:
    """Takes the kinds of file in turn, and restores each file afterwards."""
    chance, kinds = Random(0), _files_by_kind(store)
    (figures, _), (export, refusal) = _figures(store), _export(store)
    assert figures and export, f"the undamaged store gives no export; try a better --model: {refusal}"
    outcomes = Counter[str]()
    for paths in islice(cycle(kinds), count):
        path = chance.choice(paths)
        whole = path.read_bytes()
        at = chance.randrange(len(whole))
        flipped = whole[:at] + bytes([whole[at] ^ 1 << chance.randrange(8)]) + whole[at + 1 :]
        path.write_bytes(chance.choice([flipped, flipped, whole[:at]]))
        (now, said), (exported, refusal) = _figures(store), _export(store)
        outcomes["silent"] += (now != figures and path.name not in said) or exported not in (export, None)
        outcomes["refused"] += exported is None and path.name in refusal
        outcomes["named"] += path.name in "".join(_call(store, "store", "verify")[1:])
        path.write_bytes(whole)
    detail = f"`store verify` named {outcomes['named']}, and `export` refused {outcomes['refused']}"
    what = f"{count} flipped bits and cuts, over {len(kinds)} kinds of file"
    yield Line(what, "no silent change", f"{outcomes['silent']} silent", detail)


def _files_by_kind(store: Store) -> list[list[Path]]:
    kinds: dict[object, list[Path]] = defaultdict(list)
    for path in sorted(path for path in store.root.rglob("*") if path.is_file()):
        parts = path.relative_to(store.root).parts
        if parts[0] not in ("mlflow", "prefect", "reports", "work") and not path.name.startswith(("schema-", ".")):
            kinds[(parts[1], path.name) if parts[0] == "artifacts" else parts[:-1] or path.name].append(path)
    return list(kinds.values())


def _figures(store: Store) -> tuple[str, str]:
    return _call(store, "sql", _DIGESTS, "--format", "csv")[1:]


def _export(store: Store) -> tuple[dict[Path, str] | None, str]:
    """The digest of each exported file, or None for a refusal that wrote nothing."""
    folder = store.root.with_name("exported")
    code, _, said = _call(store, "export", "latest", "--out", str(folder))
    written = {path: file_digest(path) for path in folder.rglob("*") if path.is_file()}
    shutil.rmtree(folder, ignore_errors=True)
    return None if code and not written else written, said


def _call(store: Store, *arguments: str) -> tuple[int, str, str]:
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        code = dispatch([*arguments, "--store", str(store.root)])
    return code, out.getvalue(), err.getvalue()

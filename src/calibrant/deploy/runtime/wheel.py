"""Writes the wheel `calibrant-runtime`: this very source, with only the dependencies that an answer needs.

It is written here, not by a build backend, so that an installed calibrant can put one into an MLflow model.
"""

import hashlib
import os
import sys
from base64 import urlsafe_b64encode
from collections.abc import Iterator
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from calibrant._environment import RUNTIME_PACKAGE
from calibrant._version import __version__

# Each is also a line of pyproject.toml.
REQUIREMENTS = (
    "chardet>=7.7",
    "jmespath>=1.0.1",
    "mmh3>=5.0",
    "numpy>=2.0",
    "onnxruntime>=1.32",
    "regex>=2025.10.22",
    "rich>=14",
    "tokenizers>=0.23.3,<1",
)
# Those of its extra `host`.
HOST_REQUIREMENTS = ("fastapi>=0.165", "prometheus-client>=0.20", "pydantic>=2.11.5", "uvicorn>=0.30")
# Those of its extra `llm`, for an export that calls an endpoint.
LLM_REQUIREMENTS = ("openai>=3.76",)
_METADATA = (
    "Metadata-Version: 2.4",
    "Name: calibrant-runtime",
    f"Version: {__version__}",
    "Summary: Answers messages with calibrant's exports, without torch",
    "License-Expression: Apache-2.0",
    "Requires-Python: >=3.11",
    *(f"Requires-Dist: {line}" for line in REQUIREMENTS),
    "Provides-Extra: host",
    *(f'Requires-Dist: {line}; extra == "host"' for line in HOST_REQUIREMENTS),
    "Provides-Extra: llm",
    *(f'Requires-Dist: {line}; extra == "llm"' for line in LLM_REQUIREMENTS),
)
_WHEEL = ("Wheel-Version: 1.0", "Generator: calibrant", "Root-Is-Purelib: true", "Tag: py3-none-any")


def write_wheel(folder: Path) -> Path:
    """It shares no file with the full package, so neither's installation or removal touches the other."""
    package, name = Path(__file__).parents[2], f"{RUNTIME_PACKAGE}-{__version__}"
    files = {
        f"{RUNTIME_PACKAGE}/{path.relative_to(package).as_posix()}": path.read_bytes() for path in _sources(package)
    }
    files["calibrant.py"] = files.pop(f"{RUNTIME_PACKAGE}/deploy/runtime/_entry.py")
    for file, lines in (("METADATA", _METADATA), ("WHEEL", _WHEEL)):
        files[f"{name}.dist-info/{file}"] = "\n".join([*lines, ""]).encode()
    listed = [f"{file},sha256={_digest(content)},{len(content)}\n" for file, content in files.items()]
    files[f"{name}.dist-info/RECORD"] = "".join([*listed, f"{name}.dist-info/RECORD,,\n"]).encode()
    folder.mkdir(parents=True, exist_ok=True)
    with ZipFile(wheel := folder / f"{name}-py3-none-any.whl", "w") as archive:
        for file, content in files.items():
            entry = ZipInfo(file)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, content, ZIP_DEFLATED)
    return wheel


def _sources(package: Path) -> Iterator[Path]:
    # In a checkout, some subpackages are links.
    for folder, _, names in sorted(os.walk(package, followlinks=True)):
        yield from (Path(folder, name) for name in sorted(names) if name.endswith(".py"))


def _digest(content: bytes) -> str:
    return urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()


if __name__ == "__main__":
    print(f"Wrote {write_wheel(Path(sys.argv[1]))}")

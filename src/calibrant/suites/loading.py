"""Reads a suite from a YAML file or by its built-in name."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml.constructor import SafeConstructor

from calibrant.errors import InputError, one_line, unknown_name
from calibrant.files.yaml_text import parse_yaml
from calibrant.suites.schema import Suite

_BUILT_IN = Path(__file__).parent
_MOST_BYTES = 2**20


class _Decimal(float):
    """A number that, where text is wanted, is the text that it was written as."""

    spelling: str

    def __str__(self) -> str:
        return self.spelling


class _KeepsSpelling(SafeConstructor):
    """`01`, `1.10` and `2026-01-05` may be labels or names. Where a number is wanted, the schema converts it."""

    def construct_whole_number(self, node: Any) -> Any:
        number = self.construct_yaml_int(node)
        return number if str(number) == node.value else node.value

    def construct_decimal(self, node: Any) -> _Decimal:
        number = _Decimal(self.construct_yaml_float(node))
        number.spelling = node.value
        return number


_KeepsSpelling.add_constructor("tag:yaml.org,2002:int", _KeepsSpelling.construct_whole_number)
_KeepsSpelling.add_constructor("tag:yaml.org,2002:float", _KeepsSpelling.construct_decimal)
_KeepsSpelling.add_constructor("tag:yaml.org,2002:timestamp", _KeepsSpelling.construct_scalar)


def built_in_suites() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.yaml"))


def load_suite(name: str, rename: str | None = None) -> Suite:
    path = Path(name).expanduser()
    if not path.is_file():
        if name in built_in_suites():
            path = _BUILT_IN / f"{name}.yaml"
        elif path.suffix or path.parent.name:
            raise InputError(f"there is no suite file {path}; correct the path, or name a built-in suite")
        else:
            raise unknown_name("suite", name, built_in_suites())
    content = _read_yaml(path)
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a suite; it needs at least `datasets: [...]` and `models: [...]`")
    content |= {"name": rename} if rename else {}
    suite = parse_suite({"name": path.stem, **content}, path.resolve().parent, str(path))
    return suite.coming_from(path, states_name="name" in content or path.parent == _BUILT_IN)


def parse_suite(content: dict[str, Any], folder: Path, origin: str) -> Suite:
    """Relative paths start from `folder`. Messages begin with `origin`."""
    try:
        return Suite.model_validate(content, context=folder)
    except ValidationError as error:
        raise InputError(f"{origin}: {_explain(error.errors()[0])}") from None


def _read_yaml(path: Path) -> Any:
    if path.stat().st_size > _MOST_BYTES:
        raise InputError(f"{path} is over 1 MiB, the limit for a suite; if it holds data, pass it with --data")
    try:
        # Bytes, so that a BOM sets the encoding.
        return parse_yaml(path.read_bytes(), path, _KeepsSpelling)
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}); check its permissions") from error


def _explain(detail: Any) -> str:
    steps = [step for step in detail["loc"] if isinstance(step, int) or step.isidentifier()]
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).lstrip(".")
    if detail["type"] == "missing":
        return f"{place} is missing; add it"
    if detail["type"] == "value_error":
        return f"{place}: {detail['ctx']['error']}" if place else str(detail["ctx"]["error"])
    wanted = detail["msg"].replace("Input should", "it should").partition(" or instance of")[0]
    return f"{place} is {one_line(Exception(repr(detail['input'])), 60)}; {wanted[0].lower()}{wanted[1:]}"

"""Reads a suite from a YAML file or by its built-in name."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import YAMLError

from calibrant.errors import InputError, one_line, unknown_name
from calibrant.suites.schema import Suite

_BUILT_IN = Path(__file__).parent


class _KeepsDigits(SafeConstructor):
    """`01` may be a label, so it stays text. Where a number is wanted, the schema converts it."""

    def construct_whole_number(self, node: Any) -> Any:
        number = self.construct_yaml_int(node)
        return number if str(number) == node.value else node.value


_KeepsDigits.add_constructor("tag:yaml.org,2002:int", _KeepsDigits.construct_whole_number)


def built_in_suites() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.yaml"))


def load_suite(name: str) -> Suite:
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
    return parse_suite({"name": path.stem, **content}, path.resolve().parent, str(path))


def parse_suite(content: dict[str, Any], folder: Path, origin: str) -> Suite:
    """Relative paths start from `folder`. Messages begin with `origin`."""
    try:
        return Suite.model_validate(content, context=folder)
    except ValidationError as error:
        raise InputError(f"{origin}: {_explain(error.errors()[0])}") from None


def _read_yaml(path: Path) -> Any:
    try:
        # YAML 1.2, in which 2e-4 is a number and `no` is a word. Bytes, so that a BOM sets the encoding.
        yaml = YAML(typ="safe", pure=True)
        yaml.Constructor = _KeepsDigits
        return yaml.load(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}); check its permissions") from error
    except YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        if mark is None:
            raise InputError(f"{path} is not YAML text ({one_line(error, 80)}); save it as UTF-8") from error
        raise InputError(
            f"{path}, line {mark.line + 1}: {one_line(Exception(problem))}; check its brackets, keys and indentation"
        ) from error


def _explain(detail: Any) -> str:
    steps = [step for step in detail["loc"] if isinstance(step, int) or step.isidentifier()]
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).lstrip(".")
    if detail["type"] == "missing":
        return f"{place} is missing; add it"
    if detail["type"] == "value_error":
        return f"{place}: {detail['ctx']['error']}" if place else str(detail["ctx"]["error"])
    wanted = detail["msg"].replace("Input should", "it should").partition(" or instance of")[0]
    return f"{place} is {one_line(Exception(repr(detail['input'])), 60)}; {wanted[0].lower()}{wanted[1:]}"

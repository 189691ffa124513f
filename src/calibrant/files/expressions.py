"""JMESPath on records as users have them: it steps into JSON that a cell holds, and a key's case and gaps are free."""

import ast
import json
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from itertools import zip_longest
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError, JMESPathTypeError
from jmespath.functions import Functions, signature
from jmespath.visitor import Options, TreeInterpreter

from calibrant.errors import InputError

_PROJECTIONS = ("projection", "filter_projection", "value_projection", "flatten")
_STEPS = frozenset(("field", "index", "slice", *_PROJECTIONS))
# Only the first part of these starts from the record.
_CHAINS = ("subexpression", "index_expression", "pipe", *_PROJECTIONS)
_OPENS_AS_JSON = re.compile(r"""\s*[\[{]\s*\(?["'\[{]""")
_ITEM_END = re.compile(r"""('(?:\\.|[^'\\])*+'?|"(?:\\.|[^"\\])*+"?|}|None)(\s++(?=['"{]|None))?""")
_ANY: Any = {"types": []}


@lru_cache(maxsize=4096)
def folded(name: str) -> str:
    """Equal for `queryText`, `query_text` and ` Query Text`."""
    return re.sub(r"[\s_\-\u200b\ufeff]+", "", name).strip("\"'").casefold()


def from_json(value: Any) -> Any:
    """The object or list that a text holds, as JSON or as pandas writes one into a CSV. Any other value as it is."""
    # An LLM puts its JSON in a Markdown fence.
    text = value.strip().removeprefix("```json").strip("`").strip() if isinstance(value, str) else ""
    if text[:1] + text[-1:] in ("{}", "[]"):
        for parse in (json.loads, _python_literal):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(held := parse(text), dict | list):
                    return held
    return value


def _python_literal(text: str) -> Any:
    # NumPy prints an array without commas, and Python would read ['a' 'b'] as ['ab'].
    text = _ITEM_END.sub(lambda item: item[1] + ("," if item[2] else ""), text)
    with warnings.catch_warnings(action="ignore"):
        # Tuples become lists.
        return json.loads(json.dumps(ast.literal_eval(text)))


@lru_cache(maxsize=4096)
def _keys_meaning(name: str, keys: tuple[Any, ...]) -> tuple[Any, dict[str, Any]]:
    """The key that is `name` in another spelling, and those of a flattened table that lie under it."""
    parts = {key: str(key).partition(".") for key in keys}
    under = {rest: key for key, (first, _, rest) in parts.items() if rest and folded(first) == folded(name)}
    return next((key for key in keys if folded(str(key)) == folded(name)), None), under


class _Functions(Functions):  # type: ignore[misc]
    """JMESPath's own, and those that docs/data.md adds."""

    def call_function(self, function_name: str, resolved_args: list[Any]) -> Any:
        # A log's records differ, so one that lacks the argument gives null, as it does for a missing key.
        with suppress(JMESPathTypeError):
            return super().call_function(function_name, resolved_args)

    @signature(_ANY)  # type: ignore[untyped-decorator]
    def _func_from_json(self, value: Any) -> Any:
        return from_json(value)

    @signature({"types": ["object"]}, {"types": ["string"]})  # type: ignore[untyped-decorator]
    def _func_has(self, record: dict[str, Any], name: str) -> bool:
        return _keys_meaning(name, tuple(record))[0] is not None

    @signature(_ANY)  # type: ignore[untyped-decorator]
    def _func_is_true(self, value: Any) -> bool:
        return str(value).strip().lower() == "true"

    @signature({"types": ["object"]}, {"types": ["array-object"]})  # type: ignore[untyped-decorator]
    def _func_spread(self, shared: dict[str, Any], items: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [shared | item for item in items]

    @signature({"types": ["object"]}, {"types": ["array-string"]})  # type: ignore[untyped-decorator]
    def _func_without(self, record: dict[str, Any], names: list[str]) -> dict[str, Any]:
        return {key: value for key, value in record.items() if folded(str(key)) not in map(folded, names)}

    @signature({"types": ["array"]}, {"types": ["array"]})  # type: ignore[untyped-decorator]
    def _func_zip(self, first: list[Any], second: list[Any]) -> list[list[Any]]:
        return [list(pair) for pair in zip_longest(first, second)]

    @signature({"types": ["number"]})  # type: ignore[untyped-decorator]
    def _func_exp(self, number: float) -> float:
        return math.exp(min(number, 700))

    @signature({"types": ["string"]}, {"types": ["string"]})  # type: ignore[untyped-decorator]
    def _func_utc_time(self, text: str, pattern: str) -> str:
        with suppress(ValueError):
            return datetime.strptime(text.strip(), pattern).replace(tzinfo=UTC).isoformat()
        return text


class _Interpreter(TreeInterpreter):  # type: ignore[misc]
    def visit(self, node: dict[str, Any], value: Any) -> Any:
        if node["type"] in _PROJECTIONS:
            base, *rest = node["children"]
            node, value = node | {"children": [{"type": "identity"}, *rest]}, self.visit(base, value)
        return super().visit(node, from_json(value) if type(value) is str and node["type"] in _STEPS else value)

    def visit_field(self, node: dict[str, Any], value: Any) -> Any:
        if not isinstance(value, dict):
            return None
        if node["value"] in value:
            return value[node["value"]]
        key, under = _keys_meaning(node["value"], tuple(value))
        return value[key] if key is not None else {rest: value[each] for rest, each in under.items()} or None


_INTERPRETER = _Interpreter(Options(custom_functions=_Functions()))


@lru_cache(maxsize=1024)
def _parsed(expression: str) -> Any:
    """None for a name that is no expression, such as `Predicted Intent`."""
    with suppress(JMESPathError, RecursionError):
        return jmespath.compile(expression).parsed


def search(expression: str, record: Any) -> Any:
    """None where the record has nothing there."""
    try:
        return None if (tree := _parsed(expression)) is None else _INTERPRETER.visit(tree, record)
    except JMESPathError as error:
        raise InputError(f"cannot apply {expression!r}: {error}; correct the JMESPath expression") from error
    except TypeError as error:
        raise InputError(
            f"{expression!r} compares a text with a number; a table's cells are text, so write to_number(COLUMN)"
        ) from error


def holds(expression: str, record: Any) -> bool:
    """As JMESPath's filters judge it: 0 is true, and an empty text or list is not."""
    value = search(expression, record)
    return bool(value) or type(value) in (int, float)


@lru_cache(maxsize=1024)
def roots(expression: str) -> tuple[str, ...]:
    """The keys of the record that it starts from."""

    def of(node: Any) -> list[str]:
        if not isinstance(node, dict) or node["type"] == "expref":
            return []
        children = node["children"][:1] if node["type"] in _CHAINS else node["children"]
        return [node["value"]] if node["type"] == "field" else [name for child in children for name in of(child)]

    return tuple(dict.fromkeys(of(_parsed(expression))))


def meets_broken_json(expression: str, record: dict[str, Any]) -> bool:
    """Whether a cell that it starts from opens as JSON and is not, as when a spreadsheet has cut it."""
    cells = (_INTERPRETER.visit_field({"value": key}, record) for key in roots(expression))
    return any(isinstance(cell, str) and _OPENS_AS_JSON.match(cell) and from_json(cell) is cell for cell in cells)


def check_condition(condition: str, record: dict[str, Any] | None = None) -> None:
    """Refuses a `where` that is no expression, or that compares with a key which this record lacks."""
    remedy = "write it as \"event == 'user'\", with a text in single quotes and a number in backticks"
    if _parsed(condition) is None:
        raise InputError(f"`where` is not a JMESPath expression: {condition!r}; {remedy}")
    nodes = [_parsed(condition)] if record else []
    for node in nodes:
        if node["type"] in ("and_expression", "or_expression", "not_expression"):
            nodes += node["children"]
        right = node["children"][1] if node["type"] == "comparator" else {}
        if right.get("type") == "field" and _keys_meaning(right["value"], tuple(record or ()))[0] is None:
            raise InputError(f"`where` compares with {right['value']!r}, which is no column; {remedy}")


def paths(value: Any, start: str = "", depth: int = 8) -> Iterator[tuple[str, list[str]]]:
    """An expression for each single value in a record, through the first item of each list, with the keys in it."""
    value = from_json(value)
    if isinstance(value, list) and depth:
        yield from (found for item in value[:1] for found in paths(item, f"{start}[0]", depth - 1))
    elif isinstance(value, dict) and depth:
        for key in map(str, value):
            step = key if key.isidentifier() and key.isascii() else json.dumps(key)
            inner = paths(value.get(key), f"{start}.{step}" if start else step, depth - 1)
            yield from ((path, [key, *keys]) for path, keys in inner)
    else:
        yield start, []

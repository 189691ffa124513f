"""`make reference`: writes this folder's pages from the command's parser, the suite's schema and the docstrings."""

import argparse
import ast
import dataclasses
import inspect
import json
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from calibrant.cli.arguments import build_parser
from calibrant.estimator import Estimator
from calibrant.suites.schema import Ablation, DatasetSpec, ModelSpec, Suite

_NOTICE = "<!-- `make reference` writes this page from the code. -->"
_MODULES = ("", ".errors", ".metrics", ".calibrators", ".distances", ".data", ".noise")
# What the functions of `calibrant` return, with the members that are public.
_RESULTS = {
    "flows.summary.Summary": ("table", "failed", "regressions"),
    "api.Export": (),
    "certificate.Certificate": (),
    "deploy.predictor.Predictor": ("predict", "predict_outputs"),
    "deploy.predictor.Prediction": (),
    "deploy.predictor.Neighbour": (),
}


def pages() -> dict[str, str]:
    """The text of each page, by its file's name."""
    written = {"commands.md": _commands(), "suite-keys.md": _suite_keys(), "python.md": _python()}
    return {name: "\n\n".join([next(parts), _NOTICE, *parts]) + "\n" for name, parts in written.items()}


def _commands() -> Iterator[str]:
    yield "# Commands"
    yield (
        "Exit 0 is success; 1 a failure, a cancelled run or an alarm; 2 bad input; 130 Ctrl-C and 143 SIGTERM. Tables\n"
        "go to standard output, and progress to standard error. Shares are fractions, so 22% is 0.22."
    )
    for parser in _leaves(build_parser()):
        arguments = [action for action in parser._actions if action.dest != "help"]
        arguments.sort(key=lambda action: bool(action.option_strings))
        yield f"## {parser.prog}"
        yield _sentence(parser.description or "")
        yield _table(("Argument", "Meaning"), [(f"`{_usage(each)}`", _help(each)) for each in arguments])


def _leaves(parser: argparse.ArgumentParser) -> Iterator[argparse.ArgumentParser]:
    groups = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    if not groups:
        yield parser
    for group in groups:
        for command in group.choices.values():
            yield from _leaves(command)


def _usage(action: argparse.Action) -> str:
    value = "|".join(action.choices) if action.choices else str(action.metavar or action.dest.upper())
    if action.option_strings:
        return action.option_strings[0] + ("" if action.nargs == 0 else f" {value}")
    return {"?": f"[{value}]", "*": f"[{value} ...]"}.get(str(action.nargs), value)


def _help(action: argparse.Action) -> str:
    if not action.help:
        raise ValueError(f"{action.dest} has no help")
    required = " (required)" if action.required and action.option_strings else ""
    return action.help.replace("%%", "%").replace("$", r"\$") + required


def _suite_keys() -> Iterator[str]:
    yield "# Suite keys"
    yield "[Suites](../suites.md) has an example. A list of one may be a bare value. Paths start from its folder."
    sections: dict[str, type[BaseModel]] = {
        "The suite": Suite,
        "An entry of `datasets`": DatasetSpec,
        "An entry of `models`": ModelSpec,
        "An entry of `ablations`": Ablation,
    }
    for title, section in sections.items():
        meanings = {
            ast.unparse(field.target): " ".join(ast.literal_eval(after.value).split())
            for field, after in pairwise(_tree(section).body)
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
        }
        yield f"## {title}"
        yield inspect.getdoc(section) or ""
        rows = [(f"`{key}`", _default(field.default), meanings[key]) for key, field in section.model_fields.items()]
        yield _table(("Key", "Default", "Meaning"), rows)


def _default(value: Any) -> str:
    if value in (None, "") or not isinstance(value, str | int | float | list):
        return ""
    return "`" + json.dumps(value).replace('"', "") + "`"


def _python() -> Iterator[str]:
    yield "# Python"
    yield inspect.getdoc(import_module("calibrant.api")) or ""
    for suffix in _MODULES:
        module = import_module(f"calibrant{suffix}")
        yield f"## {module.__name__}"
        if suffix:
            yield inspect.getdoc(module) or ""
        errors = [name for name in vars(module) if name.endswith("Error")]
        for name in getattr(module, "__all__", errors):
            if inspect.isclass(thing := getattr(module, name)) or inspect.isfunction(thing):
                yield from _entry(thing, _own_members(thing))
        if suffix == ".calibrators":
            yield from _entry(Estimator, ("save", "load"), is_built_by_users=False)
        if not suffix:
            yield "## What those functions return"
            for path, members in _RESULTS.items():
                place, _, name = path.rpartition(".")
                yield from _entry(getattr(import_module(f"calibrant.{place}"), name), members, is_built_by_users=False)


def _own_members(thing: Any) -> tuple[str, ...]:
    """Those that it documents itself. The others are described with the class that they come from."""
    members = vars(thing) if inspect.isclass(thing) else {}
    return tuple(name for name, member in members.items() if not name.startswith("_") and _is_documented(member))


def _is_documented(member: Any) -> bool:
    return (inspect.isfunction(member) or isinstance(member, property | classmethod)) and bool(member.__doc__)


def _entry(thing: Any, members: tuple[str, ...], is_built_by_users: bool = True) -> Iterator[str]:
    yield f"### {thing.__name__}"
    if dataclasses.is_dataclass(thing):
        yield _code(_fields(thing))
    elif is_built_by_users and inspect.isfunction(call := thing.__init__ if inspect.isclass(thing) else thing):
        yield _code(_signature(thing.__name__, call))
    yield _markdown(inspect.getdoc(thing) or "")
    if inspect.isclass(thing) and (parent := thing.__base__).__module__.startswith("calibrant"):
        yield f"It extends `{parent.__name__}`."
    for name in members:
        member = getattr(thing, name)
        title = f"{thing.__name__}.{name}"
        yield _code(title if isinstance(member, property) else _signature(title, member))
        yield _markdown(inspect.getdoc(member) or "")


def _tree(thing: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def _fields(record: Any) -> str:
    """As in the source, with their comments."""
    lines, body = inspect.getsource(record).splitlines(), _tree(record).body
    last = [node for node in body if isinstance(node, ast.AnnAssign)][-1]
    first = body[0].end_lineno if isinstance(body[0], ast.Expr) else _tree(record).lineno
    return textwrap.dedent("\n".join(lines[first : last.end_lineno])).strip()


def _signature(name: str, function: Any) -> str:
    """From the source, where the types still have their short names."""
    tree = _tree(function)
    arguments = re.sub(r"^(self|cls),? ?", "", ast.unparse(tree.args))
    returned = "" if tree.name == "__init__" else f" -> {ast.unparse(tree.returns).strip(chr(39))}"
    if len(line := f"{name}({arguments}){returned}") <= 110:
        return line
    # No-break spaces keep each argument on one line.
    whole = re.sub(r"(?<!,) ", "\N{NO-BREAK SPACE}", arguments)
    wrapped = textwrap.indent(textwrap.fill(whole, 106), "    ").replace("\N{NO-BREAK SPACE}", " ")
    return f"{name}(\n{wrapped}\n){returned}"


def _markdown(docstring: str) -> str:
    text = re.sub(r"^Args:\n", "", docstring.replace("$", r"\$"), flags=re.MULTILINE)
    text = re.sub(r"^    (\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^Returns:\n    ", "**Returns.** ", text, flags=re.MULTILINE)


def _code(text: str) -> str:
    return f"```text\n{text}\n```"


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def _table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


if __name__ == "__main__":
    for file, content in pages().items():
        Path(__file__).with_name(file).write_text(content, "utf-8")

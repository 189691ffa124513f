"""`make reference`: writes this folder's pages from the command's parser, the suite's schema and the docstrings."""

import argparse
import ast
import inspect
import json
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from itertools import pairwise, takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import BaseModel

from calibrant.catalogue import CLASSIFIERS
from calibrant.classifiers import Classifier
from calibrant.cli.arguments import build_parser
from calibrant.suites.schema import Ablation, DatasetSpec, Suite

_NOTICE = "<!-- `make reference` writes this page from the code. -->"

# What users and plugin authors import, by module. A class is followed by the members that they call or write.
_PUBLIC = {
    "calibrant": [
        "run",
        "sql",
        "suite",
        "compare",
        "thresholds",
        "export",
        "load",
        "host",
        "check",
        "monitor",
        "certify",
        "merge",
    ],
    "calibrant.errors": ["InputError", "UnavailableError", "RunError"],
    "calibrant.metrics": ["ece", "equal_mass_ece", "smooth_ece", "classwise_ece", "aurc", "auroc", "prauc", "fpr95"],
    "calibrant.calibrators": [
        "Detector fit predict score save load check_settings _fit _score",
        "TopLabelCalibrator confidence in_scope confidence_in_scope label_chances _log_odds",
        "Calibrator predict_proba predict_log_proba _log_proba",
        "FitRows",
        "Sample correct",
        "Uncalibrated",
        "TemperatureScaling",
        "EceTemperatureScaling",
        "TrafficTemperatureScaling",
        "Dac",
        "TemperatureThenDac",
        "DacPlus",
        "DensityAwareTemperature",
        "Platt",
        "Isotonic",
        "Energy",
        "Entropy",
    ],
    "calibrant.distances": [
        "Distance fit measure save load check_rows _fit _measure",
        "NearestNeighbours neighbours",
        "WhitenedNeighbours",
        "Mahalanobis",
        "NormalisedMahalanobis",
        "RelativeMahalanobis",
        "GaussianMixture",
        "UnfamiliarWords",
        "DamagedWords",
    ],
    "calibrant.data": ["Corpus", "Rows divide", "Reader rows label_names", "HubDataset"],
    "calibrant.noise": ["Noise apply"],
    "calibrant.classifiers": [
        "CustomClassifier fit load",
        "Classifier location checkpoints",
        "Planning once",
        "Checkpoint outputs_of steps described sampling warnings_before warnings_after",
        "SavedCheckpoint",
        "Classes in_order",
        "Origin",
        "SavedAnswerer",
        "Answerer open outputs outputs_again",
    ],
}
# What the functions of `calibrant` return. Nobody imports or builds these, so the page leaves out where they live.
_RESULTS = {
    "calibrant.flows.run.summary": ["Summary table failed regressions"],
    "calibrant.api": ["Export"],
    "calibrant.certificate": ["Certificate", "IntentBound"],
    "calibrant.deploy.runtime.predictor": ["Predictor predict predict_outputs", "Prediction", "Neighbour"],
}


def pages() -> dict[str, str]:
    """The text of each page, by its file's name."""
    written = {"commands.md": _commands(), "suite-keys.md": _suite_keys(), "python.md": _python()}
    return {name: "\n\n".join([next(parts), _NOTICE, *parts]) + "\n" for name, parts in written.items()}


def _commands() -> Iterator[str]:
    yield "# Commands"
    yield (
        "Exit 0 is success; 1 a failure, a cancelled run, an alarm or no certificate; 2 bad input; 3 a comparison of\n"
        "two models that the rows cannot settle; 130 Ctrl-C and 143 SIGTERM. Tables go to standard output, and\n"
        "progress to standard error. Shares are fractions, so 22% is 0.22."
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
        return ", ".join(action.option_strings) + ("" if action.nargs == 0 else f" {value}")
    return {"?": f"[{value}]", "*": f"[{value} ...]"}.get(str(action.nargs), value)


def _help(action: argparse.Action) -> str:
    if not action.help:
        raise ValueError(f"{action.dest} has no help")
    required = " (required)" if action.required and action.option_strings else ""
    return action.help.replace("%%", "%").replace("$", r"\$") + required


def _suite_keys() -> Iterator[str]:
    yield "# Suite keys"
    yield "[Suites](../suites.md) has an example. A list of one may be a bare value. Paths start from its folder."
    yield from _section("## The suite", Suite)
    yield from _section("## An entry of `datasets`", DatasetSpec)
    yield "## An entry of `models`"
    yield "An entry has one of the keys below, which says what kind of classifier it is. Every kind takes these too:"
    yield _keys(Classifier)
    for key in CLASSIFIERS.names():
        yield from _section(f"### With `{key}`", CLASSIFIERS.get(key))
    yield from _section("## An entry of `ablations`", Ablation)


def _section(heading: str, section: type[BaseModel]) -> tuple[str, ...]:
    return heading, inspect.getdoc(section) or "", _keys(section)


def _keys(section: type[BaseModel]) -> str:
    """Those that the class itself declares, each with the docstring under it."""
    meanings = {
        ast.unparse(field.target): " ".join(ast.literal_eval(after.value).split())
        for field, after in pairwise(_tree(section).body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }
    own = [(key, field) for key, field in section.model_fields.items() if key in inspect.get_annotations(section)]
    return _table(("Key", "Default", "Meaning"), [(f"`{k}`", _default(field.default), meanings[k]) for k, field in own])


def _default(value: Any) -> str:
    if value in (None, "") or not isinstance(value, str | int | float | list):
        return ""
    return "`" + json.dumps(value).replace('"', "") + "`"


def _python() -> Iterator[str]:
    yield "# Python"
    yield inspect.getdoc(import_module("calibrant.api")) or ""
    yield "A member that starts with `_` is one that a subclass writes. [Plugins](../plugins.md) has examples."
    for name, entries in _PUBLIC.items():
        module = import_module(name)
        yield f"## {name}"
        if name != "calibrant":
            yield inspect.getdoc(module) or ""
        for entry in entries:
            yield from _entry(module, *entry.split())
        if name == "calibrant":
            yield "## What those functions return"
            for place, results in _RESULTS.items():
                for entry in results:
                    yield from _entry(import_module(place), *entry.split(), is_built_by_users=False)


def _entry(module: ModuleType, name: str, *members: str, is_built_by_users: bool = True) -> Iterator[str]:
    thing = getattr(module, name)
    yield f"### {name}"
    if inspect.isfunction(thing):
        yield _code(_signature(name, thing))
    elif fields := _fields(thing):
        yield _code(fields)
    elif is_built_by_users and inspect.isfunction(thing.__init__):
        yield _code(_signature(name, thing.__init__))
    yield _markdown(inspect.getdoc(thing) or "")
    if inspect.isclass(thing) and (parent := thing.__base__.__name__) in getattr(module, "__all__", vars(module)):
        yield f"It extends `{parent}`."
    for member_name in members:
        member, title = getattr(thing, member_name), f"{name}.{member_name}"
        yield _code(title if isinstance(member, property) else _signature(title, member))
        if docstring := inspect.getdoc(member):
            yield _markdown(docstring)


def _tree(thing: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def _fields(record: type) -> str:
    """The public attributes that a class declares with a type, as in the source, with the comments above them."""
    lines, kept = inspect.getsource(record).splitlines(), []
    for node in _tree(record).body:
        if isinstance(node, ast.AnnAssign) and not ast.unparse(node.target).startswith("_"):
            above = takewhile(lambda line: line.lstrip().startswith("#"), reversed(lines[: node.lineno - 1]))
            kept += [*reversed(list(above)), *lines[node.lineno - 1 : node.end_lineno]]
    return textwrap.dedent("\n".join(kept))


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

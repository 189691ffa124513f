"""The suite that `run` and `plan` are given: a file, a built-in name, or flags."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from calibrant.errors import InputError
from calibrant.suites.loading import load_suite, parse_suite
from calibrant.suites.schema import Suite

_OF_DATASET = ("text", "label", "out_of_scope")
_OF_SUITE = ("oos_rate", "max_error")


def suite_of(arguments: Namespace) -> Suite:
    given = {key: value for key in ("data", "model", *_OF_DATASET, *_OF_SUITE) if (value := getattr(arguments, key))}
    if arguments.suite and given:
        raise InputError(
            f"--{next(iter(given)).replace('_', '-')} is for running without a suite; put it in the suite file"
        )
    if arguments.suite:
        return load_suite(arguments.suite)
    if not (arguments.data and arguments.model):
        raise InputError("name a suite, as in `calibrant run demo`, or give both --data and --model")
    name = Path(arguments.data).stem
    dataset = {"name": name, "file": arguments.data} | {key: given[key] for key in _OF_DATASET if key in given}
    content: dict[str, Any] = {"name": name, "datasets": [dataset], "models": [arguments.model]}
    content |= {"noise": {"keyboard": [1, 3]}} | {key: given[key] for key in _OF_SUITE if key in given}
    return parse_suite(content, Path.cwd(), "the command line")

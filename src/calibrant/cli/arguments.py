"""Every command's arguments."""

import argparse
import os
from pathlib import Path
from typing import Any, NoReturn

from calibrant import __version__
from calibrant.errors import InputError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="calibrant", description="Measure and mend the confidence of text classifiers.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    run = _command(commands, "run", "run:run", "run a suite, doing only what the store lacks", _store, _data, _table)
    plan = _command(commands, "plan", "plan:plan", "list a suite's steps, and which are stored", _store, _data, _table)
    for each in (run, plan):
        each.add_argument("suite", help="a YAML file, or demo, clinc, intent, paper or paper-small")
        each.add_argument("--dask", metavar="ADDRESS", help="use the workers of this Dask scheduler")

    sql = _command(commands, "sql", "sql:sql", "query the results", _store, _table)
    sql.add_argument("query", help="SQL, such as 'FROM summary'")
    _command(commands, "ui", "serve:ui", "open Prefect and MLflow on a store", _store)
    _command(commands, "serve", "serve:serve", "as ui, with a worker and scheduled deployments", _store, _data)
    _add_store_care(commands.add_parser("store", help="look after a store"))
    return parser


def _add_store_care(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    _command(actions, "size", "store:size", "show what takes the space", _store, _table)
    clean = _command(actions, "clean", "store:clean", "remove artifacts that no latest run uses", _store, _table)
    clean.add_argument("--dry-run", action="store_true", help="only list them")
    _command(actions, "compact", "store:compact", "merge result files, for faster queries", _store, _table)
    _command(actions, "mirror", "store:mirror", "rebuild the MLflow mirror from the results", _store)
    export = _command(actions, "export", "store:export", "write a self-contained DuckDB file", _store)
    export.add_argument("file", type=_path)


def _command(commands: Any, name: str, handler: str, purpose: str, *options: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
    parser.set_defaults(handler=handler)
    for add in options:
        add(parser)
    return parser


def _path(text: str) -> Path:
    return Path(text).expanduser().resolve()


def _store(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--store", metavar="DIR", help="default: $CALIBRANT_STORE, else ./calibrant-store")


def _data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data-dir",
        metavar="DIR",
        type=_path,
        default=os.environ.get("CALIBRANT_DATA_DIR") or None,
        help="an offline mirror of the datasets (default: $CALIBRANT_DATA_DIR, else the Hub)",
    )


def _table(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=("table", "csv", "json"), default="table")

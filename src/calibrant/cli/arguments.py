"""Every command's arguments."""

import argparse
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from calibrant._version import __version__
from calibrant.errors import InputError

_OUTPUTS = "an .npz file, or a run: its id, a suite's name, `latest`, or NAME~1 for the one before"


class _StoreOnce(argparse.Action):
    """Takes the last value, as argparse does, but not in silence."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        if self.dest in parser.given:
            print(f"warning: {option_string} takes one value, so only the last is used: {values}", file=sys.stderr)
        parser.given.add(self.dest)
        setattr(namespace, self.dest, values)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.given: set[str] = set()
        self.register("action", None, _StoreOnce)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def options_of(arguments: argparse.Namespace) -> dict[str, Any]:
    """A command's arguments, as the API's function of the same name takes them."""
    return {name: value for name, value in vars(arguments).items() if name not in ("handler", "format")}


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="calibrant", description="Measure and mend the confidence of text classifiers.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    _command(commands, "run", "run:run", "run a suite, doing only what the store lacks", _suite, _store, _data, _table)
    _command(commands, "plan", "plan:plan", "list a suite's steps, and which are stored", _suite, _store, _data, _table)
    sql = _command(commands, "sql", "sql:sql", "query the results", _store, _table)
    sql.add_argument(
        "query", nargs="?", help="SQL, such as 'FROM summary', a named query, or - to read it from standard input"
    )
    sql.add_argument("--list", action="store_true", help="list the named queries")
    report = _command(commands, "report", "report:report", "write the results as one HTML file", _store, _no_texts)
    report.add_argument("--out", metavar="FILE", type=_path, help="default: report.html in the store")
    report.add_argument("--suite", help="only this suite (default: every suite's latest run)")
    report.add_argument("--figures", metavar="DIR", type=_path, help="also write PDF, PNG, LaTeX and Markdown files")
    _add_decisions(commands)
    _add_monitor(commands)
    baseline = _command(commands, "baseline", "store:baseline", "compare later runs with this one", _store)
    baseline.add_argument("run", help="a run's id, a suite's name, `latest`, or NAME~1 for the one before")
    _command(commands, "ui", "serve:ui", "open Prefect, MLflow and the report on a store", _store)
    serve = _command(commands, "serve", "serve:serve", "as ui, with a worker and scheduled runs", _store, _data)
    serve.add_argument("suites", metavar="SUITE", nargs="*", help="a suite to deploy under its own name")
    serve.add_argument("--cron", help='when to run it, such as "0 2 * * *" (default: as it was set before)')
    serve.add_argument("--timezone", default="UTC", help="of --cron, such as Europe/Paris (default: UTC)")
    serve.add_argument("--dask", metavar="ADDRESS", help="run it on the workers of this Dask scheduler")
    _add_store_care(commands.add_parser("store", help="look after a store"))
    return parser


def _add_decisions(commands: Any) -> None:
    compare = _command(commands, "compare", "compare:compare", "compare every method on saved outputs", _run, _table)
    thresholds = _command(
        commands, "thresholds", "decide:thresholds", "find when to accept, clarify or reject", _run, _method, _table
    )
    export = _command(commands, "export", "decide:export", "write a calibrator as a deployable folder", _run, _method)
    for parser in (compare, thresholds, export):
        parser.add_argument("outputs", help=_OUTPUTS)
        _oos_rate(parser)
    for parser in (thresholds, export):
        _max_error(parser)
        _vouch(parser)
        parser.add_argument(
            "--confidence", type=_fraction(0.5), help="that the bound holds (default: the run's, or 0.95)"
        )
        parser.add_argument(
            "--max-reject", type=_fraction(0), help="of in-scope messages (default: the run's, or 0.02)"
        )
    export.add_argument("--out", metavar="DIR", type=_path, required=True, help="the new folder to write")
    export.add_argument("--accept-at", metavar="C", type=_fraction(1e-9), help="a threshold of your own, uncertified")
    export.add_argument(
        "--texts",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="put the training texts into it and its answers",
    )
    export.add_argument("--no-model", action="store_true", help="keep the model's fingerprint but not its files")
    export.add_argument("--max-length", type=int, help="tokens that --model was given, for an .npz (default: 256)")
    export.add_argument("--embeddings-only", action="store_true", help="fit on logits and embeddings alone")
    export.add_argument(
        "--runtime",
        choices=("torch", "onnx", "onnx-int8"),
        default="torch",
        help="what runs the model (default: torch)",
    )
    export.add_argument("--mlflow", action="store_true", help="also log it as an MLflow model")

    predict = _command(commands, "predict", "predict:predict", "stream a file through an exported calibrator", _text)
    predict.add_argument("folder", type=_path, help="a folder that `calibrant export` wrote")
    predict.add_argument("file", type=_path, help="a table of messages")
    predict.add_argument("--out", metavar="FILE", type=_path, help="a .csv or .jsonl file (default: standard output)")
    predict.add_argument(
        "--keep", metavar="COLUMN", action="append", default=[], help="copy this column, such as an id"
    )
    predict.add_argument("--format", choices=("csv", "jsonl"), help="default: by the ending of --out, else csv")
    _answers(predict)

    check = _command(
        commands, "check", "compare:check", "exit 1 if a new model is worse, 3 if it may be", _method, _table, _oos_rate
    )
    _run(check, "append")
    check.add_argument("old", help=f"{_OUTPUTS}; on one side, it may also be an export")
    check.add_argument("new", help="the same, for the model that would replace it")
    check.add_argument("--margin", type=_fraction(0), default=0.005, help="the loss to tolerate (default: 0.005)")


def _add_monitor(commands: Any) -> None:
    purpose = "estimate how an export is doing from its logs, and exit 1 on an alarm"
    monitor = _command(commands, "monitor", "monitor:monitor", purpose, _store, _table, _text, _answers, _no_texts)
    monitor.add_argument("export", help="a folder that `calibrant export` wrote")
    monitor.add_argument("logs", help="a file or a folder of messages")
    monitor.add_argument("--time", metavar="COLUMN", help="of each message's time (default: the logs are one window)")
    monitor.add_argument("--every", metavar="PERIOD", help="hour, day, week or month (default: day)")
    monitor.add_argument("--timezone", default="UTC", help="of windows, and of times without an offset (default: UTC)")
    monitor.add_argument("--time-format", metavar="PATTERN", help='for ambiguous dates, such as "%%d/%%m/%%Y %%H:%%M"')
    monitor.add_argument("--to-label", metavar="DIR", help="write a random audit sample, and rows worth labelling")
    monitor.add_argument("--labels", metavar="FILE", help="labelled audit samples, which give measured figures")


def _answers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--predicted", metavar="COLUMN", help="of the vendor's label, for an export of predictions")
    parser.add_argument("--score", metavar="COLUMN", help="of the vendor's score")
    parser.add_argument("--model", help="the model's folder or Hub id, if the export holds none")


def _add_store_care(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    _command(actions, "size", "store:size", "show what takes the space", _store, _table)
    clean = _command(actions, "clean", "store:clean", "remove artifacts that no recent run uses", _store, _table)
    clean.add_argument("--dry-run", action="store_true", help="only list them")
    _command(actions, "verify", "store:verify", "check every file against its checksum", _store, _table)
    _command(actions, "compact", "store:compact", "merge result files, for faster queries", _store, _table)
    _command(actions, "mirror", "store:mirror", "rebuild the MLflow mirror from the results", _store)
    export = _command(actions, "export", "store:export", "write a self-contained DuckDB file", _store)
    export.add_argument("file", type=_path, help="the DuckDB file to write")
    export.add_argument("--texts", action="store_true", help="also write the messages")


def _command(commands: Any, name: str, handler: str, purpose: str, *options: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
    parser.set_defaults(handler=handler)
    for add in options:
        add(parser)
    return parser


def _path(text: str) -> Path:
    return Path(text).expanduser().resolve()


def _store(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--store", metavar="DIR", help="the store (default: $CALIBRANT_STORE, else ./calibrant-store)")


def _data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data-dir",
        metavar="DIR",
        type=_path,
        default=os.environ.get("CALIBRANT_DATA_DIR") or None,
        help="an offline mirror of the datasets (default: $CALIBRANT_DATA_DIR, else the Hub)",
    )


def _table(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=("table", "csv", "json"), default="table", help="default: table")


def _fraction(least: float) -> Callable[[str], float]:
    def fraction(text: str) -> float:
        with suppress(ValueError):
            if least <= float(text) < 1:
                return float(text)
        raise argparse.ArgumentTypeError(f"{text!r} is not a fraction from {least:g} to below 1 (22% is 0.22)")

    return fraction


def _suite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suite", nargs="?", help="a YAML file, or demo, clinc, intent, paper or paper-small")
    parser.add_argument("--dask", metavar="ADDRESS", help="use the workers of this Dask scheduler")
    parser.add_argument("--name", help="what the store calls the suite (default: its file's stem, or its table's)")
    short = parser.add_argument_group("without a suite")
    short.add_argument("--data", metavar="FILE", help="a table of texts and labels")
    short.add_argument("--train", metavar="FILE", help="the table that the classifier learns, or learnt, from")
    short.add_argument("--traffic", metavar="FILE", help="a labelled sample of real messages")
    short.add_argument("--model", help="a folder or a Hub id")
    short.add_argument("--head", action="store_true", help="keep the model frozen, and fit a linear head in seconds")
    short.add_argument("--prefix", metavar="TEXT", help="what the model wants before each text, such as 'query: '")
    short.add_argument("--trust-pickle", action="store_true", help="load a SetFit head, which can run any code")
    short.add_argument("--predictions", metavar="FILE", help="any classifier's answers to real messages")
    short.add_argument("--predicted", metavar="COLUMN", help="of the predicted label in --predictions")
    short.add_argument("--score", metavar="COLUMN", help="of its score")
    _text(short)
    short.add_argument("--label", metavar="COLUMN", help="of the true label (default: found by its name)")
    short.add_argument("--out-of-scope", metavar="LABEL", action="append", help="the label of out-of-scope rows")
    _oos_rate(short)
    _max_error(short)
    _vouch(short)
    short.add_argument("--reference-encoder", metavar="MODEL", help="a sentence encoder, as a second opinion")


def _text(parser: Any) -> None:
    parser.add_argument("--text", metavar="COLUMN", action="append", help="of the messages; give it twice for pairs")
    parser.add_argument("--encoding", help="of text files, such as cp1251 (default: detected)")


def _oos_rate(parser: Any) -> None:
    purpose = "the share of traffic that is out of scope"
    parser.add_argument("--oos-rate", metavar="R", type=_fraction(0), help=purpose)


def _max_error(parser: Any) -> None:
    purpose = "the share of accepted messages that may be wrong"
    parser.add_argument("--max-error", metavar="E", type=_fraction(1e-6), help=purpose)


def _vouch(parser: Any) -> None:
    purpose = "your word that the rows are a whole sample and new to the model, where calibrant cannot tell"
    parser.add_argument("--vouch", action="store_true", help=purpose)


def _method(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--method", default="dac_plus", help="a name, a label, or best (default: dac_plus)")


def _no_texts(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-texts", action="store_true", help="leave out the texts of the data")


def _run(parser: argparse.ArgumentParser, action: Any = None) -> None:
    _store(parser)
    twice = "; give one twice to choose for each side" if action else ""
    which = parser.add_argument_group(f"to choose one checkpoint of a run{twice}")
    which.add_argument("--dataset", action=action, help="the checkpoint's dataset")
    which.add_argument("--model", action=action, help="its model; to export an .npz, the model's folder or Hub id")
    which.add_argument("--training", action=action, help="its training variant")
    which.add_argument("--seed", type=int, action=action, help="its seed")

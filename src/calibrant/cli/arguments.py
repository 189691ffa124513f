"""Every command's arguments."""

import argparse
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


class _Errors(_StoreOnce):
    """One overall bound, as a number. With bounds by intent, a list of them all."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        earlier = getattr(namespace, self.dest)
        if isinstance(values, float) and not isinstance(earlier, list):
            super().__call__(parser, namespace, values, option_string)
        else:
            kept = earlier if isinstance(earlier, list) else [earlier] if earlier else []
            setattr(namespace, self.dest, [*kept, values])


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


def _path(text: str) -> Path:
    return Path(text).expanduser().resolve()


def _fraction(least: float) -> Callable[[str], float]:
    def fraction(text: str) -> float:
        with suppress(ValueError):
            if least <= float(text) < 1:
                return float(text)
        raise argparse.ArgumentTypeError(f"{text!r} is not a fraction from {least:g} to below 1 (22% is 0.22)")

    return fraction


def _error(text: str) -> float | str:
    intent, _, value = text.rpartition("=")
    error = _fraction(1e-6)(value)
    return text if intent else error


# The options that several commands have.
_SHARED: dict[str, dict[str, Any]] = {
    "--store": {"metavar": "DIR", "help": "the store (default: $CALIBRANT_STORE, else ./calibrant-store)"},
    "--data-dir": {"metavar": "DIR", "help": "a mirror of the datasets (default: $CALIBRANT_DATA_DIR, else the Hub)"},
    "--format": {"choices": ("table", "csv", "json"), "default": "table", "help": "default: table"},
    "--text": {"metavar": "COLUMN", "action": "append", "help": "of the messages; give it twice for pairs"},
    "--encoding": {"help": "of text files, such as cp1251 (default: detected)"},
    "--where": {"metavar": "CONDITION", "help": "picks records, in JMESPath, such as \"event == 'user'\""},
    "--predicted": {"metavar": "COLUMN", "help": "of the classifier's label, in a table of its predictions"},
    "--score": {"metavar": "COLUMN", "help": "of its score"},
    "--model": {"help": "the model's folder or Hub id, if the export holds none"},
    "--no-texts": {"action": "store_true", "help": "leave out the texts of the data"},
    "--figures": {"metavar": "DIR", "type": _path, "help": "also write PDF, PNG, LaTeX and Markdown files"},
    "--method": {"default": "dac_plus", "help": "a name, a label, or best (default: dac_plus)"},
    "--oos-rate": {"metavar": "R", "type": _fraction(0), "help": "the share of traffic that is out of scope"},
    "--max-error": {
        "metavar": "[INTENT=]E",
        "type": _error,
        "action": _Errors,
        "help": "the share of accepted answers that may be wrong; repeat it for a stricter bound on an intent",
    },
    "--picked": {
        "action": argparse.BooleanOptionalAction,
        "help": "the error is from the table of `thresholds`, or was stated beforehand (default: picked if it is a "
        "line of a run that stated none)",
    },
    "--max-options": {"metavar": "N", "type": int, "help": "offered when clarifying (default: the run's, or 3)"},
    "--confidence": {"type": _fraction(0.5), "help": "that the bound holds (default: the run's, or 0.95)"},
    "--max-reject": {"type": _fraction(0), "help": "of in-scope messages (default: the run's, or 0.02)"},
    "--vouch": {
        "action": "store_true",
        "help": "your word that the rows are a whole sample and new to the model, where calibrant cannot tell",
    },
}
_COLUMNS = ("--text", "--encoding", "--predicted", "--score")
_RISK = ("--oos-rate", "--max-error", "--vouch")
_STORE_AND_FORMAT = ("--store", "--format")


def build_parser() -> argparse.ArgumentParser:
    """A command's handler is the function of its name, in the module of `calibrant.cli` that is given for it."""
    parser = _Parser(prog="calibrant", description="Measure and mend the confidence of text classifiers.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    run = _command(commands, "run", "run", "run a suite, doing only what the store lacks", *_STORE_AND_FORMAT)
    _add_suite(run)
    _add_shared(run, "--figures")
    _add_suite(_command(commands, "run", "plan", "list a suite's steps, and which are stored", *_STORE_AND_FORMAT))
    sql = _command(commands, "store", "sql", "query the results", *_STORE_AND_FORMAT)
    sql.add_argument("query", nargs="?", help="SQL, such as 'FROM summary', a named query, or - for standard input")
    sql.add_argument("--list", action="store_true", help="list the named queries")
    report = _command(commands, "store", "report", "write the results as one HTML file", "--store", "--no-texts")
    report.add_argument("--out", metavar="FILE", type=_path, help="default: report.html in the store")
    report.add_argument("--suite", help="only this suite (default: every suite's latest run)")
    _add_shared(report, "--figures")
    _add_decisions(commands)
    _add_uses_of_exports(commands)
    baseline = _command(commands, "store", "baseline", "compare later runs with this one", "--store")
    suite = _command(commands, "store", "suite", "print a pinned suite that repeats a run", "--store")
    for each in (baseline, suite):
        each.add_argument("run", help="a run's id, a suite's name, `latest`, or NAME~1 for the one before")
    _command(commands, "serve", "ui", "open Prefect, MLflow and the report on a store", "--store")
    serve = _command(commands, "serve", "serve", "as ui, with a worker and scheduled runs", "--store", "--data-dir")
    serve.add_argument("suites", metavar="SUITE", nargs="*", help="a suite to deploy under its own name")
    serve.add_argument("--cron", help='when to run it, such as "0 2 * * *" (default: as it was set before)')
    serve.add_argument("--timezone", help="of the schedules, such as Europe/Paris (default: UTC for a new --cron)")
    serve.add_argument("--dask", metavar="ADDRESS", help="run it on the workers of this Dask scheduler")
    _add_housekeeping(commands.add_parser("store", help="look after a store"))
    return parser


def _add_suite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suite", nargs="?", help="a YAML file, or demo, clinc, intent, paper or paper-small")
    _add_shared(parser, "--data-dir")
    parser.add_argument("--dask", metavar="ADDRESS", help="use the workers of this Dask scheduler")
    parser.add_argument("--name", help="what the store calls the suite (default: its file's stem, or its table's)")
    short = parser.add_argument_group("without a suite")
    short.add_argument("--data", metavar="FILE", help="a table of texts and labels")
    short.add_argument("--train", metavar="FILE", action="append", help="training rows; repeat it to add newer tables")
    short.add_argument("--traffic", metavar="FILE", help="a labelled sample of real messages")
    short.add_argument("--model", help="a folder or a Hub id")
    short.add_argument("--intents", metavar="FILE", help="labels and descriptions, to classify without training rows")
    short.add_argument("--endpoint", metavar="URL", help="of an OpenAI-compatible server, which runs --model")
    short.add_argument("--head", action="store_true", help="keep the model frozen, and fit a linear head in seconds")
    short.add_argument("--prefix", metavar="TEXT", help="what the model wants before each text, such as 'query: '")
    short.add_argument("--trust-pickle", action="store_true", help="load a SetFit head, which can run any code")
    short.add_argument("--predictions", metavar="FILE", help="any classifier's answers to real messages")
    short.add_argument("--combine", action="store_true", help="add the model `combined`, which picks labels too")
    purpose = "of messages that it puts to the table or endpoint; repeat it to compare"
    short.add_argument("--ask", metavar="SHARE", type=float, action="append", help=purpose)
    short.add_argument("--label", metavar="COLUMN", help="of the true label (default: found by its name)")
    short.add_argument("--group", metavar="COLUMN", help="of the user or conversation by which the sample was drawn")
    purpose = "such as a channel, to give the results for each of its values too; repeat it for more"
    short.add_argument("--slice", metavar="COLUMN", action="append", help=purpose)
    short.add_argument("--out-of-scope", metavar="LABEL", action="append", help="the label of out-of-scope rows")
    short.add_argument("--reference-encoder", metavar="MODEL", help="a sentence encoder, as a second opinion")
    _add_shared(short, *_COLUMNS, "--where", *_RISK)


def _add_decisions(commands: Any) -> None:
    bounds = "--method", *_RISK, "--picked", "--confidence", "--max-reject", "--max-options"
    compare = _command(commands, "decide", "compare", "compare every method on saved outputs", "--format", "--oos-rate")
    thresholds = _command(commands, "decide", "thresholds", "find when to accept, clarify or reject", *bounds)
    _add_shared(thresholds, "--format")
    export = _command(commands, "decide", "export", "write a calibrator as a deployable folder", *bounds)
    for parser in (compare, thresholds, export):
        parser.add_argument("outputs", help=_OUTPUTS)
        _add_selectors(parser)
    export.add_argument("--out", metavar="DIR", type=_path, required=True, help="the new folder to write")
    export.add_argument("--accept-at", metavar="C", type=_fraction(1e-9), help="a threshold of your own, uncertified")
    either = argparse.BooleanOptionalAction
    export.add_argument("--texts", action=either, default=False, help="put the training texts into it and its answers")
    export.add_argument("--no-model", action="store_true", help="keep the model's fingerprint but not its files")
    export.add_argument("--max-length", type=int, help="tokens that --model was given, for an .npz (default: 256)")
    export.add_argument("--embeddings-only", action="store_true", help="fit on logits and embeddings alone")
    runtimes = "torch", "onnx", "onnx-int8"
    export.add_argument("--runtime", choices=runtimes, default="torch", help="what runs the model (default: torch)")
    export.add_argument("--mlflow", action="store_true", help="also log it as an MLflow model")

    purpose = "exit 1 if a new model is worse, 3 if it may be"
    check = _command(commands, "decide", "check", purpose, "--method", "--format", "--oos-rate")
    _add_selectors(check, "append")
    check.add_argument("old", help=f"{_OUTPUTS}; on one side, it may also be an export")
    check.add_argument("new", help="the same, for the model that would replace it")
    check.add_argument("--max-error", metavar="E", type=_fraction(1e-6), help="at which to compare what they answer")
    check.add_argument("--margin", type=_fraction(0), default=0.005, help="the loss to tolerate (default: 0.005)")


def _add_selectors(parser: argparse.ArgumentParser, action: Any = None) -> None:
    _add_shared(parser, "--store")
    twice = "; give one twice to choose for each side" if action else ""
    which = parser.add_argument_group(f"to choose one checkpoint of a run{twice}")
    which.add_argument("--dataset", action=action, help="the checkpoint's dataset")
    which.add_argument("--model", action=action, help="its model; to export an .npz, the model's folder or Hub id")
    which.add_argument("--training", action=action, help="its training variant, or a swept model's settings")
    which.add_argument("--seed", type=int, action=action, help="its seed")
    which.add_argument("--split-seed", type=int, action=action, help="its split")


def _add_uses_of_exports(commands: Any) -> None:
    purpose = "stream a file through an exported calibrator"
    predict = _command(commands, "predict", "predict", purpose, *_COLUMNS, "--where", "--model")
    predict.add_argument("folder", type=_path, help="a folder that `calibrant export` wrote")
    predict.add_argument("file", type=_path, help="a table of messages")
    predict.add_argument("--out", metavar="FILE", type=_path, help="a .csv or .jsonl file (default: standard output)")
    predict.add_argument("--keep", metavar="COLUMN", action="append", default=[], help="one to copy, such as an id")
    predict.add_argument("--format", choices=("csv", "jsonl"), help="default: by the ending of --out, else csv")

    host = _command(commands, "host", "host", "answer messages over HTTP with an export", "--model")
    host.add_argument("folder", type=_path, help="a folder that `calibrant export` wrote")
    host.add_argument("--port", type=int, default=8080, help="0 for any that is free (default: 8080)")
    host.add_argument("--host", default="127.0.0.1", help="any but a loopback address needs $CALIBRANT_HOST_KEY")
    host.add_argument("--log", metavar="DIR", help="append every answer to decisions.jsonl here, or to a .jsonl file")
    host.add_argument("--no-texts", action="store_true", help="leave the messages' texts out of the log")

    purpose = "say how an export is doing from its logs, and exit 1 if it has an alarm now"
    monitor = _command(commands, "decide", "monitor", purpose, *_STORE_AND_FORMAT, *_COLUMNS, "--model", "--no-texts")
    monitor.add_argument("export", help="a folder that `calibrant export` wrote")
    monitor.add_argument("logs", help="a file or a folder: a decision log, or tables of messages")
    _add_reading_of_logs(monitor)
    monitor.add_argument("--source", metavar="NAME", help="under which the results are kept (default: the logs' path)")
    monitor.add_argument("--every", metavar="PERIOD", help="hour, day, week, month or quarter (default: long enough)")
    monitor.add_argument("--to-label", metavar="DIR", help="write a random audit sample, and rows worth labelling")
    monitor.add_argument("--labels", metavar="FILE", help="labelled audit samples, which give measured figures")

    purpose = "draw rows to label from an export's logs, and from their labels give it new thresholds"
    certify = _command(commands, "certify", "certify", purpose, "--max-error", *_COLUMNS, "--model")
    certify.add_argument("export", help="a folder that `calibrant export` or this command wrote")
    certify.add_argument("logs", nargs="?", help="to draw a round from: a decision log, or tables of messages")
    certify.add_argument("--confidence", type=_fraction(0.5), help="that the bounds hold (default: the export's)")
    certify.add_argument("--group", metavar="COLUMN", help="of the user or conversation, to draw each one whole")
    certify.add_argument("--rows", metavar="N", type=int, help="messages in the first round (default: as needed)")
    certify.add_argument("--to-label", metavar="DIR", help="write the round's rows there, and not just count them")
    certify.add_argument("--labels", metavar="DIR", action="append", help="a labelled round; repeat it for each")
    certify.add_argument("--out", metavar="DIR", help="the new export to write, from --labels")
    _add_reading_of_logs(certify)


def _add_reading_of_logs(parser: argparse.ArgumentParser) -> None:
    _add_shared(parser, "--where")
    parser.add_argument("--since", metavar="DATE", help="leave out earlier messages")
    parser.add_argument("--time", metavar="COLUMN", help="of each message's time (default: found by its name)")
    parser.add_argument("--timezone", default="UTC", help="of windows, and of times without an offset (default: UTC)")
    parser.add_argument("--time-format", metavar="PATTERN", help='for ambiguous dates, such as "%%d/%%m/%%Y %%H:%%M"')


def _add_housekeeping(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    _command(actions, "store", "size", "show what takes the space", *_STORE_AND_FORMAT)
    clean = _command(actions, "store", "clean", "remove artifacts that no recent run uses", *_STORE_AND_FORMAT)
    clean.add_argument("--dry-run", action="store_true", help="only list them")
    _command(actions, "store", "verify", "check every file against its checksum", *_STORE_AND_FORMAT)
    _command(actions, "store", "compact", "merge result files, for faster queries", *_STORE_AND_FORMAT)
    _command(actions, "store", "mirror", "rebuild the MLflow mirror from the results", "--store")
    merge = _command(actions, "store", "merge", "take another store's runs, and pool the parts of a grid", "--store")
    merge.add_argument("other", metavar="OTHER_STORE", type=_path, help="the other store's folder, which is only read")
    export = _command(actions, "store", "export", "write a self-contained DuckDB file", "--store")
    export.add_argument("file", type=_path, help="the DuckDB file to write")
    export.add_argument("--texts", action="store_true", help="also write the messages")


def _command(commands: Any, module: str, name: str, purpose: str, *shared: str) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
    parser.set_defaults(handler=f"{module}:{name}")
    _add_shared(parser, *shared)
    return parser


def _add_shared(parser: Any, *flags: str) -> None:
    for flag in flags:
        parser.add_argument(flag, **_SHARED[flag])

"""`calibrant thresholds` and `calibrant export`."""

import shlex
from argparse import Namespace
from pathlib import Path
from typing import Any

from calibrant.cli.output import note, percent, print_rows
from calibrant.cli.sources import open_outputs
from calibrant.decisions.bound import Risk
from calibrant.decisions.fitting import Fitted, fit_saved, fit_with_thresholds
from calibrant.deploy.folder import write_folder
from calibrant.errors import InputError, RunError, one_line
from calibrant.evaluation.saved import SavedModel, SavedOutputs
from calibrant.models.kinds import ModelRecord
from calibrant.models.source import inspect_model, locate

_BEYOND_EMBEDDINGS = frozenset({"texts", "mean_embeddings", "tokens_per_word"})


def thresholds(arguments: Namespace) -> int:
    fitted = fit_with_thresholds(open_outputs(arguments.outputs, arguments)[0], arguments.method, _risk(arguments))
    row = {"method": fitted.name, **(fitted.thresholds or {})}
    if arguments.format != "table":
        print_rows([row], arguments.format)
    elif row["certified"]:
        print(_in_words(row))
    _print_notes(fitted)
    return int(not row["certified"])


def export(arguments: Namespace) -> int:
    if arguments.out.exists():
        raise InputError(f"{arguments.out} already exists; remove it, or give --out a new name")
    saved, run = open_outputs(arguments.outputs, arguments)
    if arguments.embeddings_only:
        saved.ignored = _BEYOND_EMBEDDINGS
    if arguments.model and not run:
        saved.model = _given_model(arguments, saved)
    fitted = None
    if run and arguments.max_error is None and arguments.oos_rate is None:
        fitted = None if arguments.embeddings_only else run.fitted(arguments.method)
        vars(arguments).update({name: run.suite_settings[name] for name in ("max_error", "confidence", "max_reject")})
        arguments.oos_rate = run.suite_settings["oos_rate"] or 0.0
    if fitted is None and arguments.max_error:
        fitted = fit_with_thresholds(saved, arguments.method, _risk(arguments))
    elif fitted is None:
        fitted = fit_saved(saved, arguments.method, arguments.oos_rate)
    _print_notes(fitted)
    if fitted.thresholds and not fitted.thresholds["certified"]:
        note("Nothing was written. To export confidences without a decision, give --oos-rate alone.")
        return 1
    write_folder(arguments.out, saved, fitted, with_texts=not arguments.no_texts, with_model=not arguments.no_model)
    if fitted.thresholds is None:
        note("It has no thresholds, so it gives no decision; add --oos-rate and --max-error for one.")
    else:
        print(_in_words(fitted.thresholds))
    print(f"Wrote {arguments.out}")
    if arguments.mlflow:
        _log_to_mlflow(arguments)
    return 0


def _risk(arguments: Namespace) -> Risk:
    if arguments.oos_rate is None:
        raise InputError("--max-error needs --oos-rate, the share of your traffic that is out of scope (0 for none)")
    return Risk(arguments.max_error, arguments.oos_rate, arguments.confidence, arguments.max_reject)


def _given_model(arguments: Namespace, saved: SavedOutputs) -> SavedModel:
    source = inspect_model(locate(arguments.model, Path.cwd()))
    if len(source.labels or ()) != len(saved.label_names):
        raise InputError(
            f"{arguments.model} has no head for these {len(saved.label_names)} classes; "
            "give the model that made the outputs"
        )
    length = arguments.max_length or source.default_length
    return SavedModel(source.location, ModelRecord(source.fingerprint, length, embedding=source.embedding))


def _log_to_mlflow(arguments: Namespace) -> None:
    from calibrant.storage.mlflow_model import log_model
    from calibrant.storage.store import Store

    store = Store(arguments.store).create()
    try:
        tracking, model = log_model(store, arguments.out)
    except Exception as error:  # MLflow raises its own errors, SQLAlchemy's and its HTTP client's
        raise RunError(f"MLflow did not take the model ({one_line(error, 120)}); check MLFLOW_TRACKING_URI") from error
    print("Serve it with:")
    print(f"MLFLOW_TRACKING_URI={shlex.quote(tracking)} mlflow models serve --env-manager local -m {model}")


def _print_notes(fitted: Fitted) -> None:
    for remark in fitted.method.notes_:
        note(f"warning: {remark}")
    if (row := fitted.thresholds) and not row["certified"]:
        note(f"No threshold is certified for {percent(row['max_error'])}% errors: {row['advice']}.")


def _in_words(row: dict[str, Any]) -> str:
    lines = [
        f"Accept at a confidence of {row['accept_at']:.6f} or more, reject below {row['reject_below']:.6f}, "
        "and ask again between.",
        f"With {row['confidence']:.0%} confidence, at most {percent(row['max_error'])}% of accepted messages "
        f"are wrong or out of scope, if {percent(row['oos_rate'])}% of the traffic is out of scope.",
    ]
    if row["test_error"] is not None:
        accepted, clarified, rejected = (percent(row[f"test_{name}"]) for name in ("accepted", "clarified", "rejected"))
        lines += [
            f"On test traffic: {accepted}% accepted, {clarified}% asked again, {rejected}% rejected "
            f"({percent(row['test_rejected_in_scope'])}% of in-scope messages).",
            f"Errors among the accepted: {percent(row['test_error'])}%, "
            f"so the bound {'held' if row['held_on_test'] else 'did NOT hold'}.",
        ]
    return "\n".join(lines)

"""Writing an export, and looking after it while it serves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from calibrant._environment import require_full_package
from calibrant.api._frames import Location, frame_of, resolved
from calibrant.errors import InputError, RunError

if TYPE_CHECKING:
    from pandas import DataFrame

    from calibrant.calibration.spec import Errors
    from calibrant.certificate import Certificate
    from calibrant.deploy.export.conversion import Conversion


@dataclass(frozen=True)
class Export:
    """What `export` wrote. `certificate` is None for an export that gives confidences but no decision."""

    folder: Path
    method: str
    certificate: "Certificate | None"
    notes: tuple[str, ...]
    # With mlflow=True: the tracking URI and the logged model's.
    mlflow: tuple[str, str] | None = None
    # With an ONNX runtime: what was gained and lost beside torch.
    conversion: "Conversion | None" = None


def export(
    outputs: Location,
    out: Location,
    *,
    method: str = "dac_plus",
    oos_rate: float | None = None,
    max_error: "Errors | None" = None,
    picked: bool | None = None,
    confidence: float | None = None,
    max_reject: float | None = None,
    max_options: int | None = None,
    vouch: bool = False,
    accept_at: float | None = None,
    texts: bool = False,
    no_texts: bool = False,
    no_model: bool = False,
    embeddings_only: bool = False,
    max_length: int | None = None,
    runtime: str = "torch",
    mlflow: bool = False,
    store: Location | None = None,
    **which: str | int | None,
) -> Export:
    """Writes a calibrator and its thresholds to the new folder `out`, which `calibrant.load` opens.

    Args:
        outputs: As for `thresholds`, like every argument that the two share. For an .npz, `model` is the folder or
            Hub id of the model that made it. `oos_rate` alone gives confidences without a decision.
        accept_at: A threshold of your own in the place of `max_error`. It is marked as uncertified.
        texts: Puts the training texts into the export, and so into every answer. `no_texts` overrules it.
        no_model: Keeps the model's fingerprint but not its files.
        embeddings_only: Fits on logits and embeddings alone, for a service that computes those itself.
        max_length: For an .npz with a `model`, the tokens that the model was given.
        runtime: What runs the model and the reference encoder: "torch", "onnx" or "onnx-int8". For the last two, they
            are converted, and the method is fitted and certified on what the converted models give.
        mlflow: Also logs the folder as an MLflow model.

    Raises RunError, and writes nothing, if an error bound was asked for and no threshold is certified.
    """
    require_full_package("calibrant.export")
    from calibrant.calibration.summaries import method_notes, next_error_notes, no_threshold
    from calibrant.deploy.export.conversion import converted, runtime_named
    from calibrant.deploy.export.writer import check_code, check_kinds, scratch_beside, write_export
    from calibrant.storage.housekeeping import keep_checkpoint
    from calibrant.storage.runs.resolve import open_for_export
    from calibrant.storage.store import Store

    folder, conversion = resolved(out), None
    if (runtime := runtime_named(runtime)) != "torch" and no_model:
        raise InputError(f"--runtime {runtime} makes a model that exists only in the export; drop --no-model")
    asked: dict[str, Any] = {
        "oos_rate": oos_rate,
        "max_error": max_error,
        "confidence": confidence,
        "max_reject": max_reject,
    }
    asked |= {"picked": picked, "max_options": max_options}
    with scratch_beside(folder) as scratch:
        candidates, origin = open_for_export(
            outputs, store, which, max_length, embeddings_only, vouch, accept_at=accept_at, **asked
        )
        if no_model and origin.answerer:
            raise InputError("only a single model can be left out of its export; drop --no-model")
        if mlflow and not (origin.table or origin.answerer) and (no_model or not origin.model):
            raise InputError(
                "an MLflow model answers texts, so it needs the model's files; add --model, or drop --no-model"
            )
        candidate = candidates.find(method)
        calibration = candidates.calibrate(candidate)
        check_code(calibration)
        notes = check_kinds(origin)
        if runtime != "torch":
            calibration, origin, conversion = converted(runtime, calibration, origin, scratch)
        if (certificate := calibration.certificate) and certificate.accept_at is None:
            torch_would = conversion is not None and conversion.torch.accepted is not None
            remedy = "The torch model has one, so try another --runtime. " if torch_would else ""
            raise RunError(f"{no_threshold(certificate)} {remedy}Nothing was written.")
        notes += method_notes(candidates, candidate, calibration)
        notes += next_error_notes(calibration, certificate) if certificate else ()
        if no_model and origin.model and origin.model.artifact:
            keep_checkpoint(Store(store), origin.model.artifact, folder)
            notes.append(f"Its model is {origin.model.location}, which `store clean` now keeps.")
        write_export(folder, scratch, calibration, origin, with_texts=texts and not no_texts, with_model=not no_model)
    logged = None
    if mlflow:
        from calibrant.storage.mlflow_model import log_model

        logged = log_model(Store(store).create(), folder)
    return Export(folder, candidate.method, certificate, tuple(notes), logged, conversion)


def host(
    folder: Location,
    *,
    port: int = 8080,
    host: str = "127.0.0.1",
    log: Location | None = None,
    no_texts: bool = False,
    model: Location | None = None,
    say: Callable[[str], None] = print,
) -> None:
    """Answers messages over HTTP with one export, until SIGTERM or Ctrl-C.

    Args:
        port: 0 for any that is free.
        host: The address to listen on. Any but a loopback address needs a key in $CALIBRANT_HOST_KEY.
        log: As for `load`, and so is `model`.
        no_texts: Leaves the messages' texts out of the log.
        say: Is given one line with the address, once the export is loaded.
    """
    try:
        from calibrant.deploy.runtime import server
    except ModuleNotFoundError as error:
        raise InputError(f"host needs {error.name}; install the runtime's wheel with its extra, [host]") from error
    from calibrant.deploy.runtime.predictor import Predictor

    key = server.key_in_environment()
    with server.listen(host, port, key) as listener:
        server.serve(Predictor(folder, model, log, not no_texts), listener, key, say)


def monitor(
    export: Location,
    logs: Location,
    *,
    time: str | None = None,
    every: str | None = None,
    timezone: str = "UTC",
    time_format: str | None = None,
    text: str | Sequence[str] | None = None,
    predicted: str | None = None,
    score: str | None = None,
    encoding: str | None = None,
    where: str | None = None,
    since: str | None = None,
    source: str | None = None,
    labels: Location | None = None,
    to_label: Location | None = None,
    no_texts: bool = False,
    model: Location | None = None,
    store: Location | None = None,
) -> "DataFrame":
    """Says how an export is doing from its unlabelled logs, as a Prefect flow. docs/monitor.md has more.

    Args:
        export: A folder that `export` wrote. `model` is as for `load`.
        logs: A file or a folder. `text`, `predicted`, `score`, `encoding` and `where` are as for `calibrant predict`.
        time: The column of times. By default it is found by its name, and logs without one are one window.
        every: The length of a window: hour, day, week, month or quarter. By default the shortest from a day on that
            has enough messages.
        timezone: Of the windows, and of times that have no offset.
        time_format: A `strptime` pattern, for dates that are ambiguous.
        since: The date from which to read, such as "2026-03-01".
        source: The name under which the results are kept apart from those of other logs. By default the logs' path.
        labels: Audit samples that have been labelled, as a file or a folder. They give measured figures.
        to_label: A folder in which to write a random audit sample, and the rows that are most worth labelling.
        no_texts: Keeps every word of the messages out of the results.
        store: Where the results go, and what spares a rerun the files that it has seen.

    Returns:
        The given logs' rows of the view `monitor_windows`. An alarm is a `status`, and raises nothing. In the
        frame's `attrs`, `status` is the export's status now, `since` is the window in which that began, and `groups`
        has the windows' rows of `monitor_groups`.
    """
    require_full_package("calibrant.monitor")
    from calibrant.flows.launch import run_monitor
    from calibrant.flows.monitor_pass import MonitorOptions
    from calibrant.monitoring.logs import LogFormat
    from calibrant.monitoring.verdicts import UNJUDGED
    from calibrant.monitoring.windows import MonitoredExport
    from calibrant.storage.store import Store

    texts = [text] if isinstance(text, str) else text
    form = LogFormat(time, timezone, time_format, texts, predicted, score, encoding, where, since and str(since))
    labels, to_label = (resolved(each) if each else None for each in (labels, to_label))
    asked = MonitorOptions(resolved(logs), form, every, source, labels, to_label, no_texts)
    findings = run_monitor(MonitoredExport(resolved(export), model), asked, Store(store))
    caveat = "The share accepted is counted. Other figures are estimates unless they say measured; none is certified."
    frame, now = frame_of(findings.windows, [caveat, *findings.notes]), findings.now
    frame.attrs |= {"groups": findings.groups, "status": now.status if now else UNJUDGED}
    frame.attrs["since"] = now and now.since["window"]
    return frame

"""The Python API. Each function takes what the command of its name takes, and the commands only call these.

Bad input raises `calibrant.errors.InputError`, and work that could not be done `calibrant.errors.RunError`.
What a command would say beside a table is the list `frame.attrs["notes"]`.
"""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from calibrant._environment import data_mirror, require_full_package
from calibrant.errors import InputError, RunError, unknown_name

if TYPE_CHECKING:
    from pandas import DataFrame

    from calibrant.certificate import Certificate
    from calibrant.deploy.export.conversion import Conversion
    from calibrant.flows.run.scheduling import ProgressListener
    from calibrant.flows.run.summary import Summary
    from calibrant.storage.merge.merging import Merge

Location = str | Path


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


def run(
    suite: Location | None = None,
    *,
    store: Location | None = None,
    data_dir: Location | None = None,
    dask: str | None = None,
    figures: Location | None = None,
    watcher: "ProgressListener | None" = None,
    **options: Any,
) -> "Summary":
    """Runs a suite, doing only what the store lacks. It also works inside a notebook's event loop.

    Args:
        suite: A YAML file or a built-in suite's name.
        store: By default $CALIBRANT_STORE, else ./calibrant-store.
        data_dir: An offline mirror of the datasets. By default $CALIBRANT_DATA_DIR, else the Hub.
        dask: A Dask scheduler's address. By default this machine does the work.
        figures: A folder for the report's charts and tables, as `calibrant report --figures` writes them.
        watcher: Told of the progress.
        options: In the place of a suite, the flags of `calibrant run`, as in `run(data="a.csv", model="./m")`.

    Returns:
        The `run_id`, the figures as the DataFrame `table`, the `problems`, and whether any step `failed`.
    """
    require_full_package("calibrant.run")
    from calibrant.dashboards.figures import check_folder, write_figures
    from calibrant.dashboards.report import build_report
    from calibrant.flows.launch import run_suite
    from calibrant.storage.store import Store
    from calibrant.suites.loading import suite_from_options

    known = inspect.signature(suite_from_options).parameters
    if unknown := options.keys() - known:
        raise unknown_name("argument", min(unknown), known)
    loaded, opened = suite_from_options(suite, **options), Store(store)
    if folder := None if figures is None else Path(figures).expanduser():
        check_folder(folder)
    summary = run_suite(loaded, opened, data_mirror(data_dir), dask, watcher)
    if folder and summary.rows:
        report = build_report(opened, loaded.name, loaded.report_texts, as_of=summary.run_id)
        write_figures(folder, report, *([opened.results] if loaded.report_texts else []))
    return summary


def sql(query: str, *, store: Location | None = None) -> "DataFrame":
    """The result of SQL over the store's views, or of a named query such as `latest`. docs/sql.md lists both."""
    require_full_package("calibrant.sql")
    from calibrant.storage.results.named_queries import answer
    from calibrant.storage.store import Store

    return answer(Store(store), query).to_pandas()


def merge(other: Location, *, store: Location | None = None) -> "Merge":
    """Takes the runs and artifacts of another store, and pools the parts of each suite: `calibrant store merge`.

    Args:
        other: The other store's folder, which is only read.
        store: The store that takes them. It is made if need be.

    Returns:
        The ids of the new `runs`, the number of `artifacts` copied, the `pooled` run of each suite, the `damaged`
        files that were not taken, and `notes`.
    """
    require_full_package("calibrant.merge")
    from calibrant.storage.merge.merging import merge_stores
    from calibrant.storage.store import Store

    return merge_stores(Store(store), Store(other))


def suite(run: str, *, store: Location | None = None) -> str:
    """The YAML of a suite that gives a run's figures again, from any folder.

    It has every setting, the Hub commit of each model, and the fingerprints of the data, the models and your own code.
    Running it warns of each fingerprint that no longer matches.

    Args:
        run: A run's id, a suite's name, `latest`, or `NAME~1` for the run before.
        store: Where the run is.
    """
    require_full_package("calibrant.suite")
    from calibrant.storage.store import Store
    from calibrant.suites.provenance import pinned_suite

    return pinned_suite(Store(store).open(), run)


def compare(
    outputs: Location, *, oos_rate: float | None = None, store: Location | None = None, **which: str | int | None
) -> "DataFrame":
    """Every method on one model's outputs: a row for each method and figure, with its interval and rank.

    Args:
        outputs: An .npz file, or a run: its id, a suite's name, `latest`, or `NAME~1` for the run before.
        oos_rate: The share of traffic that is out of scope. By default the run's.
        store: Where the run is.
        which: Any of `dataset`, `model`, `training`, `seed` and `split_seed`, to choose one of a run's checkpoints.
            Of a swept model's variants, the best on validation rows is taken unless `training` names one.

    The column `chosen` marks the choice, which was made on validation rows. For a run it is among the run's own
    methods, whose figures are those that the run stored.
    """
    require_full_package("calibrant.compare")
    from calibrant.calibration import comparison
    from calibrant.calibration.summaries import comparison_notes
    from calibrant.storage.runs.resolve import open_outputs

    candidates = open_outputs(outputs, store, which, oos_rate=oos_rate)
    result, choice = comparison.compare(candidates), candidates.choice()
    rows = result.rows()
    for row in rows:
        standing = choice.standings.get(str(row["series"]))
        row |= {"chosen": row["series"] == choice.best, "validation_brier": standing and standing.validation_brier}
    return _frame([candidates.dimensions | row for row in rows], comparison_notes(candidates, result, choice))


def thresholds(
    outputs: Location,
    *,
    method: str = "dac_plus",
    oos_rate: float | None = None,
    max_error: float | None = None,
    confidence: float | None = None,
    max_reject: float | None = None,
    vouch: bool = False,
    store: Location | None = None,
    **which: str | int | None,
) -> "DataFrame":
    """When to accept, clarify or reject: one row, with the fields of a `Certificate`.

    Args:
        outputs: As for `compare`, and so are `oos_rate`, `store` and `which`.
        method: A method's name, a cell's label or series, or `best` for the run's choice.
        max_error: The share of accepted messages that may be wrong or out of scope. By default the run's. With
            neither, there is a row for each of several error levels, and all of their bounds hold at once.
        confidence: That the bounds hold. By default the run's, else 0.95.
        max_reject: The share of in-scope messages that may be rejected. By default the run's, else 0.02.
        vouch: Your word that the rows are a whole sample and new to the model, where calibrant cannot tell.

    Nothing is raised when no threshold is found: `certified` is then false, and `advice` says what would help.
    """
    require_full_package("calibrant.thresholds")
    from calibrant.calibration.summaries import method_notes
    from calibrant.storage.runs.resolve import open_outputs

    asked = {"oos_rate": oos_rate, "max_error": max_error, "confidence": confidence, "max_reject": max_reject}
    candidates = open_outputs(outputs, store, which, vouch, **asked)
    candidate = candidates.find(method)
    calibration, certificates = candidates.certificates(candidate)
    rows = [{"method": candidate.method, **each.to_json()} for each in certificates]
    return _frame(rows, method_notes(candidates, candidate, calibration))


def export(
    outputs: Location,
    out: Location,
    *,
    method: str = "dac_plus",
    oos_rate: float | None = None,
    max_error: float | None = None,
    confidence: float | None = None,
    max_reject: float | None = None,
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
    from calibrant.calibration.summaries import method_notes, no_threshold
    from calibrant.deploy.export.conversion import converted, runtime_named
    from calibrant.deploy.export.writer import check_code, scratch_beside, write_export
    from calibrant.storage.housekeeping import keep_checkpoint
    from calibrant.storage.runs.resolve import open_for_export
    from calibrant.storage.store import Store

    folder, conversion = Path(out).expanduser().resolve(), None
    if (runtime := runtime_named(runtime)) != "torch" and no_model:
        raise InputError(f"--runtime {runtime} makes a model that exists only in the export; drop --no-model")
    asked = {"oos_rate": oos_rate, "max_error": max_error, "confidence": confidence, "max_reject": max_reject}
    with scratch_beside(folder) as scratch:
        candidates, origin = open_for_export(
            outputs, store, which, max_length, embeddings_only, vouch, accept_at=accept_at, **asked
        )
        if mlflow and not origin.table and (no_model or not origin.model):
            raise InputError(
                "an MLflow model answers texts, so it needs the model's files; add --model, or drop --no-model"
            )
        candidate = candidates.find(method)
        calibration = candidates.calibrate(candidate)
        check_code(calibration)
        if runtime != "torch":
            calibration, origin, conversion = converted(runtime, calibration, origin, scratch)
        if (certificate := calibration.certificate) and certificate.accept_at is None:
            torch_would = conversion is not None and conversion.torch.accepted is not None
            remedy = "The torch model has one, so try another --runtime. " if torch_would else ""
            raise RunError(f"{no_threshold(certificate)} {remedy}Nothing was written.")
        notes = list(method_notes(candidates, candidate, calibration))
        if no_model and origin.model and origin.model.artifact:
            keep_checkpoint(Store(store), origin.model.artifact, folder)
            notes.append(f"Its model is {origin.model.location}, which `store clean` now keeps.")
        write_export(folder, scratch, calibration, origin, with_texts=texts and not no_texts, with_model=not no_model)
    logged = None
    if mlflow:
        from calibrant.storage.mlflow_model import log_model

        logged = log_model(Store(store).create(), folder)
    return Export(folder, candidate.method, certificate, tuple(notes), logged, conversion)


def check(
    old: Location,
    new: Location,
    *,
    method: str = "dac_plus",
    margin: float = 0.005,
    oos_rate: float | None = None,
    store: Location | None = None,
    **which: str | int | Sequence[str | int] | None,
) -> "DataFrame":
    """Whether the `new` model is worse than the `old` one, each under its own calibrator.

    Args:
        old: As `outputs` for `compare`, and so is `new`. One of them may be an export, which then answers the
            other's rows as it was shipped, whatever `method` is.
        margin: The loss to tolerate, as a fraction.
        which: As for `compare`. A pair of values, as in `model=("a", "b")`, gives one for each side.

    Returns:
        A row for each figure. Its `verdict` is "worse" when the whole 95% interval of the loss is past the margin, and
        "unsettled" when only the loss itself is. The rows are `paired` if both were tested on enough of the same ones.
    """
    require_full_package("calibrant.check")
    from calibrant.calibration.calibrate import scoring_for
    from calibrant.calibration.regression import changes
    from calibrant.storage.runs.resolve import open_pair

    if not 0 <= margin < 1:
        raise InputError(f"margin is {margin}; give a fraction from 0 to below 1")
    before, after = open_pair(old, new, store, which, oos_rate)
    was, now = (side.calibrate(side.find(method)) for side in (before, after))
    found = changes(was, now, scoring_for(after.source, after.scoring), margin)
    rows = (
        f"on the {found[0].n:,} in-scope test rows that they share" if found[0].paired else "each on its own test rows"
    )
    notes = [f"{after.name} against {before.name}, {rows}."]
    return _frame(list(map(asdict, found)), [*before.warnings, *after.warnings, *notes])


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
    labels: Location | None = None,
    to_label: Location | None = None,
    no_texts: bool = False,
    model: Location | None = None,
    store: Location | None = None,
) -> "DataFrame":
    """Estimates how an export is doing from its unlabelled logs, as a Prefect flow. docs/monitor.md has more.

    Args:
        export: A folder that `export` wrote. `model` is as for `load`.
        logs: A file or a folder. `text`, `predicted`, `score` and `encoding` are as for `calibrant predict`.
        time: The column of times. Without it, the logs are one window.
        every: The length of a window: hour, day (the default), week or month.
        timezone: Of the windows, and of times that have no offset.
        time_format: A `strptime` pattern, for dates that are ambiguous.
        labels: Audit samples that have been labelled, as a file or a folder. They give measured figures.
        to_label: A folder in which to write a random audit sample, and the rows that are most worth labelling.
        no_texts: Keeps every word of the messages out of the results.
        store: Where the results go, and what spares a rerun the files that it has seen.

    Returns:
        The given logs' rows of the view `monitor_windows`. An alarm is a `status`, and raises nothing. Their rows of
        `monitor_groups` are the list `frame.attrs["groups"]`.
    """
    require_full_package("calibrant.monitor")
    from calibrant.flows.launch import run_monitor
    from calibrant.flows.monitor_pass import MonitorOptions
    from calibrant.monitoring.logs import LogFormat
    from calibrant.monitoring.windows import MonitoredExport
    from calibrant.storage.store import Store

    def path(given: Location) -> Path:
        return Path(given).expanduser().resolve()

    form = LogFormat(time, timezone, time_format, [text] if isinstance(text, str) else text, predicted, score, encoding)
    labels, to_label = (path(each) if each else None for each in (labels, to_label))
    asked = MonitorOptions(path(logs), form, every, labels=labels, to_label=to_label, no_texts=no_texts)
    findings = run_monitor(MonitoredExport(path(export), model), asked, Store(store))
    caveat = "The figures are estimates with 95% intervals, unless they say measured. None is certified."
    frame = _frame(findings.windows, [*findings.notes, caveat])
    frame.attrs["groups"] = findings.groups
    return frame


def _frame(rows: Sequence[Mapping[str, object]], notes: Iterable[str]) -> "DataFrame":
    import pyarrow

    frame = pyarrow.Table.from_pylist(rows).to_pandas(integer_object_nulls=True)
    frame.attrs["notes"] = list(notes)
    return frame

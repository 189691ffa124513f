"""After a run: what its chosen methods can certify, as `calibrant thresholds --method best` gives it."""

from calibrant.calibration.candidates import BEST, SELECTORS
from calibrant.calibration.levels import certificates_by_level, decision_counts
from calibrant.certificate import Certificate
from calibrant.errors import InputError, RunError, describe_failure
from calibrant.flows.planning.plan import Problem
from calibrant.storage.database import connect, query
from calibrant.storage.saved_runs import SavedRun
from calibrant.storage.store import Store
from calibrant.storage.tables import shared_path, write_for_cell


def certify_choices(store: Store, run_id: str) -> list[Problem]:
    """Fills the views `certificates` and `decision_counts`, for each chosen cell that no earlier run had."""
    with connect(store, as_of=run_id, only_current=True) as connection:
        chosen = query(connection, "FROM stored.advised WHERE run_id = ?", run_id)
    problems = []
    for row in chosen:
        if all(shared_path(store, table, row["cell"]).exists() for table in ("certificates", "decisions")):
            continue
        try:
            _record(store, SavedRun.named(store, run_id, {key: row[key] for key in SELECTORS}), row["cell"])
        except (InputError, RunError) as error:
            problems.append(Problem("warning", row["series"], f"has no thresholds: {describe_failure(error)}"))
    return problems


def _record(store: Store, run: SavedRun, cell: str) -> None:
    try:
        calibration, certificates = certificates_by_level(run, run.find(BEST))
        counts = list(decision_counts(calibration, certificates))
    except InputError as error:
        if run.defaults.oos_rate is not None:
            raise
        # A suite that only compares methods need not state the share out of scope, which a certificate takes.
        certificates, counts = [Certificate(False, None, 0.0, advice=str(error))], []
    write_for_cell(store, "decisions", cell, counts)
    write_for_cell(store, "certificates", cell, [each.to_json() for each in certificates])

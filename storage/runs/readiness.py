"""Whether a run's model is ready to ship, whatever is certified. The report and the commands both ask here."""

from collections.abc import Mapping
from typing import Any

# A row for each model of each run. A run that had one before it, and has no checks, was stopped before it was compared.
MODELS = """(SELECT *,
        (run_id, dataset, model) NOT IN (SELECT (run_id, dataset, model) FROM baseline_checks) AND NOT is_baseline
            AND EXISTS (FROM runs e WHERE e.suite = h.suite AND e.status = 'completed' AND e.started_at < h.started_at)
            AS is_uncompared,
        (SELECT list(outcome) FROM baseline_checks c
         WHERE (c.run_id, c.dataset, c.model) = (h.run_id, h.dataset, h.model) AND NOT is_baseline) AS outcomes
 FROM (SELECT DISTINCT run_id, r.suite, r.started_at, dataset, model, status,
              run_id IN (SELECT run_id FROM baselines) AS is_baseline
       FROM cell_history JOIN runs r USING (run_id)) h)"""


def reason_to_wait(row: Mapping[str, Any]) -> str | None:
    """Why the model of this row of `MODELS` should not be exported."""
    if row["status"] == "running":
        return "Ship nothing from this run until it has ended. If it was killed, run the suite again."
    if row["status"] not in ("completed", "failed"):
        return "Ship nothing from this run, which was cut short. Run the suite again: it does only what is missing."
    if "worse" in (row["outcomes"] or ()):
        return "It is worse than the baseline. Find what changed before you ship it."
    if row["is_uncompared"]:
        return "Run the suite again before you ship it, so that it is compared with the baseline."
    return None

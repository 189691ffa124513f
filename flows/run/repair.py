"""Before a run: takes damaged files out of the way, so that the run makes them again."""

from calibrant.errors import Problem
from calibrant.flows.planning.plan import Plan
from calibrant.storage.artifacts import Ref
from calibrant.storage.results.result_files import check_table, remembered_checks, set_aside
from calibrant.storage.results.tables import SHARED_TABLES, TABLES
from calibrant.storage.store import Store


def clear_damage(store: Store, plan: Plan) -> list[Problem]:
    """Returns a warning for each damaged file among the results and the plan's artifacts."""
    problems = []
    for table in TABLES:
        files = check_table(store, table, known=remembered_checks(store) if table in SHARED_TABLES else None)
        for path in [*files.damaged, *files.stray]:
            set_aside(store, path)
        remedy = "it was damaged, and is now in set-aside/; only a backup brings back its rows for earlier runs"
        problems += [Problem("warning", path.relative_to(store.root).as_posix(), remedy) for path in files.damaged]
    artifacts = store.artifacts
    stale: set[Ref] = set()
    for step in plan.steps:
        if not stale.isdisjoint(step.inputs):
            stale.update(step.outputs)
        for ref in step.outputs:
            if artifacts.path(ref).is_dir() and (damaged := artifacts.damage(ref)):
                subject = damaged.relative_to(store.root).as_posix()
                problems.append(Problem("warning", subject, "it was damaged, so this run made it again"))
                # Training again may give other weights, which the old outputs and thresholds would not fit.
                if ref.kind == "checkpoint":
                    stale.add(ref)
    # The checkpoint last, so that a run that is killed here leaves the damage for the next one to find.
    for ref in sorted(stale, key=lambda ref: ref.kind == "checkpoint"):
        artifacts.remove(ref)
    return list(dict.fromkeys(problems))

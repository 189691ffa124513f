"""`calibrant plan`. It runs no step."""

from argparse import Namespace
from typing import Any

from calibrant.cli.output import note, print_rows
from calibrant.cli.suite import suite_of
from calibrant.flows.planning.plan import make_plan
from calibrant.storage.store import Store
from calibrant.tasks.devices import describe_device


def plan(arguments: Namespace) -> None:
    suite, store = suite_of(arguments), Store(arguments.store)
    store = store.open() if store.exists else store
    if arguments.dask:
        from calibrant.flows.run.cluster import ClusterRunner

        device = ClusterRunner(store, arguments.dask).describe()
    else:
        device = describe_device()
    planned = make_plan(suite, arguments.data_dir, *device, store.artifacts)
    missing = {id(step) for step in planned.missing(store.artifacts)}
    rows: list[dict[str, Any]] = [
        {
            "stage": step.stage,
            "subject": step.subject,
            "role": step.role,
            "status": "to run" if id(step) in missing else "stored",
            "settings": step.settings if arguments.format == "json" else _listed(step.settings),
        }
        for step in planned.steps
    ]
    rows += [
        {"stage": "prepare", "subject": p.subject, "role": "CPU", "status": "skipped", "settings": p.message}
        for p in planned.problems
        if p.kind == "skipped"
    ]
    print_rows(rows, arguments.format)
    for problem in planned.problems:
        if problem.kind != "skipped":
            note(f"{problem.kind}: {problem.subject}: {problem.message}")
    note(f"{len(missing)} step(s) to run on {planned.device}, {len(planned.steps) - len(missing)} already stored")


def _listed(settings: dict[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in settings.items() if value is not None)

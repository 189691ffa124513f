"""Running suites, and reading a store."""

import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Any

from calibrant._environment import data_mirror, require_full_package
from calibrant.api._frames import Location
from calibrant.errors import unknown_name

if TYPE_CHECKING:
    from pandas import DataFrame

    from calibrant.flows.run.scheduling import ProgressListener
    from calibrant.flows.run.summary import Summary
    from calibrant.storage.merge.merging import Merge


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
        The `run_id`, the figures as the DataFrame `table` and by slice as `slices`, the `problems`, and whether any
        step `failed`.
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

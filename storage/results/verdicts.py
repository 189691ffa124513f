"""The one part of the view `main_table` that SQL does not compute: the p-values of its tests across datasets."""

from calibrant.storage.results.database import connect, connect_to_runs, query
from calibrant.storage.results.tables import append
from calibrant.storage.store import Store

_OF_SEVERAL_DATASETS = "SELECT run_id FROM stored.cells GROUP BY run_id HAVING count(DISTINCT dataset) > 1"
_UNTESTED = """
SELECT run_id, list(DISTINCT signed_ranks) AS patterns FROM stored.method_pairs
WHERE signed_ranks NOT IN (SELECT signed_ranks FROM stored.rank_tests) GROUP BY run_id"""


def record_tests(store: Store) -> None:
    """Stores Wilcoxon's test of each pair of methods that has enough datasets, unless the store has it.

    A test depends only on the signed ranks of the gaps, and is stored under them, so it can never be out of date.
    """
    # Even for no rows, DuckDB takes a tenth of a second to plan the pairs.
    with connect_to_runs(store) as connection:
        if not query(connection, _OF_SEVERAL_DATASETS):
            return
    with connect(store, only_current=True) as connection:
        untested = query(connection, _UNTESTED)
    for run in untested:
        rows = [{"signed_ranks": ranks, "p_value": _p_value(ranks)} for ranks in run["patterns"]]
        append(store, "rank_tests", run["run_id"], rows)


def _p_value(signed_ranks: list[int]) -> float:
    # Here, because it takes a second to import, and most runs have too few datasets.
    from scipy.stats import wilcoxon

    unequal = [rank for rank in signed_ranks if rank]
    # With tied gaps "exact" errs towards a tie, where the default would take seconds to try every permutation.
    return float(wilcoxon(unequal, method="exact").pvalue) if unequal else 1.0

"""What `calibrant run` prints of its slices."""

from itertools import groupby
from operator import itemgetter

from rich.text import Text

from calibrant.cli.output import note, plain, print_figures, say
from calibrant.dashboards.blocks import Row, percent, with_ends
from calibrant.dashboards.slices import past_bound

_HEADINGS = ("Rows", "Accuracy", "ECE", "ECE traffic", "Accepted", "Error accepted")


def print_slices(slices: list[Row], with_table: bool) -> None:
    """For each model in these rows of the view `slices`: a table, and then the slices that are clearly past a bound."""
    for (dataset, model), of_model in groupby(slices, itemgetter("dataset", "model")):
        rows = [row | {"slice": f"{row['slice_by']} = {row['slice']}"} for row in of_model]
        if with_table:
            _print_table(f"{dataset}, {model}", [row for row in rows if row["featured"]])
        note(*(f"{dataset}/{model}: {sentence}" for sentence in past_bound(rows)))


def _print_table(model: str, rows: list[Row]) -> None:
    lines: list[list[Text | str]] = [
        [
            plain(f"  {row['slice']}"),
            f"{row['n']:,}",
            *(percent(row[name]) for name in ("accuracy", "ece", "traffic_ece", "accepted")),
            with_ends("accepted_error")(row),
        ]
        for row in rows
    ]
    bound = f"overall bound {percent(rows[0]['max_error'])}" if rows[0]["max_error"] else "no bound"
    say("")
    print_figures("Percent", _HEADINGS, [[plain(f"{model}, {rows[0]['series']}, {bound}", "bold")], *lines])

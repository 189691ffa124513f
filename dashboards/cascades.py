"""What a combination accepts, against the share of messages that it puts to its costly member."""

from collections.abc import Iterator

from calibrant.dashboards import charts
from calibrant.dashboards.blocks import KEYS, PER_MODEL, About, Block, BlockMaker, Cells, in_percent

_CURVES = f"""SELECT {KEYS}, format('at most {{:g}}% errors', 100 * max_error) AS series, asked,
       coalesce(accepted, 0) AS accepted
FROM cascades WINDOW bound AS (PARTITION BY {KEYS}, max_error)
QUALIFY count(*) OVER bound > 1 AND bool_or(certified) OVER bound ORDER BY max_error, ask"""


def cascades(make: BlockMaker) -> Iterator[Block]:
    explanation = (
        "Each share has a certificate of its own, with its chosen method, and one that has none is drawn at 0. The "
        "certificates do not hold jointly, so choose a share by what you can pay, and not by a small gap here."
    )
    none = "This model has no list of shares under `ask`, or none is certified."
    about = About("accepted-by-asked", "Accepted against asked", PER_MODEL, explanation, none)
    axes = charts.share("asked", "Messages put to the costly member"), charts.share("accepted", "Traffic accepted")
    yield make.chart(about, _CURVES, charts.lines(*axes))

    cells: Cells = {
        "Member": "member",
        "To ask %": in_percent("ask"),
        "Asked %": in_percent("asked"),
        "Accuracy %": in_percent("accuracy"),
        "Errors at most %": in_percent("max_error"),
        "Accepted %": lambda row: in_percent("accepted")(row) if row["certified"] else "not certified",
    }
    explanation = "The share asked is measured on the test traffic, and the accuracy on its in-scope rows."
    about = About(
        "cascades",
        "Each share",
        PER_MODEL,
        explanation,
        "This model has no costly member. Choose a combination in the filters.",
    )
    yield make.table(about, "FROM cascades ORDER BY max_error, ask", cells)

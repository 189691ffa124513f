"""The section on thresholds: what is certified, and an explorer for any other."""

import math
from collections.abc import Iterator

from calibrant.calibration.summaries import described
from calibrant.certificate import Certificate
from calibrant.dashboards import decision_charts
from calibrant.dashboards.blocks import (
    KEYS,
    PER_MODEL,
    About,
    Block,
    Cells,
    Paragraph,
    Row,
    Section,
    Source,
    in_percent,
)

CERTIFICATES = "FROM certificates ORDER BY max_error"
_EXPLORER = f"""SELECT {KEYS}, d.accept_at, decision, n_right, d.n_wrong, n_out_of_scope, oos_rate,
       min(max_error) FILTER (certified AND c.accept_at = d.accept_at) AS certified_error
FROM decision_counts d JOIN certificates c USING ({KEYS})
GROUP BY ALL ORDER BY d.accept_at, decision"""
_UNCERTIFIED = "This model has no thresholds. The answer on traffic, at the top, says why."


def thresholds(source: Source) -> Section:
    exploring = (
        "The chosen method, on the rows that its certificate was measured on. Only the diamonds are certified, and "
        "only at the share out of scope that was stated. Every other point is a measurement, with no promise. "
        "The last three columns divide each decision's own messages."
    )
    explorer = About("explorer", "Try a threshold", PER_MODEL, exploring, _UNCERTIFIED)
    levels = About(
        "certificates",
        "What can be certified",
        PER_MODEL,
        "With the chosen method. Several lines share the risk, so that you may pick any after looking. That is why "
        "each has a higher confidence, and may accept less or ask for more labels, than the same error on its own.",
        _UNCERTIFIED,
    )
    cells: Cells = {
        "Errors at most %": in_percent("max_error"),
        "Accept from": lambda row: f"{row['accept_at']:.4f}" if row["certified"] else "not certified",
        "Accepted %": lambda row: in_percent("test_accepted")(row) if row["certified"] else "",
        "Errors seen %": in_percent("test_error"),
        "More labels needed": lambda row: row["labels_needed"] or ("" if row["certified"] else "out of reach"),
    }
    blocks = [
        Block(explorer, "explorer", _EXPLORER, source.fetch(_EXPLORER), spec=decision_charts.explorer()),
        source.table(levels, f"FROM ({CERTIFICATES}) WHERE max_error IS NOT NULL", cells),
        source.words(About("certificate", "The certificate", PER_MODEL), CERTIFICATES, _promise),
    ]
    return Section("Thresholds", blocks)


def foremost(levels: list[Row]) -> Row:
    """Of a model's certificates, the one with the lowest error, or else the one that is nearest to hand."""
    if certified := [row for row in levels if row["certified"]]:
        return min(certified, key=lambda row: row["max_error"])
    return min(levels, key=lambda row: (row["labels_needed"] or math.inf, -(row["max_error"] or 0)))


def _promise(levels: list[Row]) -> Iterator[Paragraph]:
    if (row := foremost(levels))["certified"]:
        yield Paragraph(f"For {row['series']}.")
        yield from map(Paragraph, described(Certificate.from_json(row)))
    else:
        yield Paragraph("There is none yet. The answer on traffic, at the top, says what one would take.")

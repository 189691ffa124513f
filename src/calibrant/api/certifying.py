"""New thresholds for an export, from labels of its logs."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from calibrant._environment import require_full_package
from calibrant.api._frames import Location, resolved
from calibrant.errors import InputError

if TYPE_CHECKING:
    from calibrant.calibration.spec import Errors
    from calibrant.monitoring.certifying import Certification


def certify(
    export: Location,
    logs: Location | None = None,
    *,
    max_error: "Errors | None" = None,
    confidence: float | None = None,
    group: str | None = None,
    rows: int | None = None,
    to_label: Location | None = None,
    labels: Location | Sequence[Location] | None = None,
    out: Location | None = None,
    since: str | None = None,
    where: str | None = None,
    time: str | None = None,
    timezone: str = "UTC",
    time_format: str | None = None,
    text: str | Sequence[str] | None = None,
    predicted: str | None = None,
    score: str | None = None,
    encoding: str | None = None,
    model: Location | None = None,
) -> "Certification":
    """With `logs`, draws a round of rows to label. Without, certifies from their `labels`. docs/monitor.md has more.

    Args:
        export: A folder that `export` or `certify` wrote. `model` is as for `load`.
        logs: As for `monitor`, like `since` and every argument after it.
        max_error: As for `thresholds`, and so is `confidence`. By default the export's own. The first round fixes both.
        group: The logs' column of users or conversations, which are then drawn whole.
        rows: The messages that the first round draws. By default, as many as the export's confidences suggest.
        to_label: A new folder for the rows to label. Without it, they are only counted.
        labels: The folders of the rounds so far, with their labels filled in.
        out: A new folder for the export with the new thresholds. Without it, the certificate is only returned.

    Raises RunError, and writes nothing, if `out` is given and no threshold is certified.
    """
    require_full_package("calibrant.certify")
    from calibrant.monitoring.certifying import Request, Series
    from calibrant.monitoring.logs import LogFormat

    if logs and out:
        raise InputError("logs draw rows to label, and --out needs those labelled; drop either the logs or --out")
    if not logs and (to_label or not labels):
        raise InputError("give the logs, to draw rows to label; or only --labels, to certify from rows already drawn")
    folders = [labels] if isinstance(labels, str | Path) else labels or []
    series = Series(resolved(export), model, list(map(resolved, folders)), Request(max_error, confidence, group, rows))
    if not logs:
        return series.certify(resolved(out) if out else None)
    texts = [text] if isinstance(text, str) else text
    form = LogFormat(time, timezone, time_format, texts, predicted, score, encoding, since=since, where=where)
    return series.draw(resolved(logs), form, resolved(to_label) if to_label else None)

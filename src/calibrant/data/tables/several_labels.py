"""Messages that come with several labels: from several people, or joined in one cell."""

import re
from collections.abc import Iterable

from calibrant.data.labels import label_key
from calibrant.files.layouts import SEVERAL
from calibrant.files.table import Record

# Not Rasa's +, since Rasa makes a class of each combination.
_MARKS = re.compile("[#|;,]")


def one_label_each(records: Iterable[Record], at: int) -> list[Record]:
    """A record for each message, whose cell `at` has the label that all agree on, or else is empty."""
    tasks: dict[object, list[Record]] = {}
    for number, record in enumerate(records):
        tasks.setdefault(number if record.task is None else (record.task, record.cells[:at]), []).append(record)
    known = {label_key(label) for label in {record.cells[at] for task in tasks.values() for record in task}} - {""}

    def is_joined(label: str) -> bool:
        """C# is one label. Only parts that are labels themselves tell a join."""
        parts = _MARKS.split(label)
        return len(parts) > 1 and all(label_key(part) in known for part in parts)

    def agreed(task: list[Record]) -> Record:
        given = {label_key(record.cells[at]): record for record in task if record.cells[at].strip()}
        first = next(iter(given.values()), None) or max(task, key=lambda record: record.about_label)
        if len(given) > 1 or is_joined(first.cells[at]) or any(record.about_label == SEVERAL for record in task):
            return first._replace(cells=(*first.cells[:at], "", *first.cells[at + 1 :]), about_label=SEVERAL)
        return first

    return [agreed(task) for task in tasks.values()]

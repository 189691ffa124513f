"""What the tables of docs/evidence share."""

from collections.abc import Mapping, Sequence

from benchmarks.kept import Cell, Key, Row, Study
from calibrant.calibration.figures import HIGHER_IS_BETTER
from calibrant.dashboards.blocks import percent
from calibrant.dashboards.markup import markdown_table

# A column's title, and its evaluation set and metric.
Columns = Mapping[str, Key]


def with_interval(figure: Row) -> str:
    return f"{percent(figure['value'])} ({percent(figure['low'])}–{percent(figure['high'])})"


def paired_gap(study: Study, ours: Cell, theirs: Cell, key: Key) -> str:
    """How much worse `ours` is on the same rows, with the interval and the verdict."""
    gap = study.gap(ours, theirs, key)
    value, low, high = (100 * gap[end] for end in ("gap", "low", "high"))
    return f"{value:+.2f} ({low:+.2f} to {high:+.2f}), {gap['verdict']}"


def methods_table(study: Study, columns: Columns, cells: Sequence[Cell] = ()) -> str:
    """A row for each method. Bold is the best of a column, or ties with it in a paired comparison."""
    cells = cells or study.cells

    def shown(cell: Cell, key: Key) -> str:
        if key not in study.figures[cell]:
            return ""
        sign = -1 if key[1] in HIGHER_IS_BETTER else 1
        rivals = (each for each in cells if key in study.figures[each])
        best = min(rivals, key=lambda each: sign * study.figures[each][key]["value"])
        value, interval = with_interval(study.figures[cell][key]).split()
        is_level = cell == best or study.gap(cell, best, key)["verdict"] != "worse"
        return f"**{value}** {interval}" if is_level else f"{value} {interval}"

    lines = [["Method", *columns], ["---"] * (len(columns) + 1)]
    lines += [[cell.method, *(shown(cell, key) for key in columns.values())] for cell in cells]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def noisy_sets(study: Study) -> dict[str, str]:
    """Clean text, each level of noise and their mean, with their titles."""
    noises = sorted({name for name, _ in study.figures[study.cells[0]] if name.rpartition("-")[2].isdigit()})
    return {"test": "clean", **{name: name.replace("-", " ") for name in noises}, "noise_mean": "mean under noise"}


def noise_table(study: Study, methods: Sequence[str]) -> str:
    """ECE at each level, for those of these methods that the study has."""
    cells = [cell for cell in study.cells if cell.method in methods and not cell.ablation]
    lines = [["Rows", "Accuracy", *(cell.method for cell in cells)]]
    for name, title in noisy_sets(study).items():
        errors = [with_interval(study.figures[cell][name, "ece"]) for cell in cells]
        lines.append([title, percent(study.figures[cells[0]][name, "accuracy"]["value"]), *errors])
    return markdown_table(lines)

"""The Markdown tables of the studies."""

from collections.abc import Iterable

from benchmarks.study import Figures, by_key
from calibrant.calibration.figures import HIGHER_IS_BETTER, Figure, average, verdict, worsening
from calibrant.calibrators import DacPlus
from calibrant.dashboards.blocks import percent
from calibrant.dashboards.markup import markdown_table

_SEEN = [f"{noise}-{level}" for noise, level in DacPlus.fit_noise]
_SETS = {"test": "clean", "seen": "seen noise", "unseen": "unseen noise", "mnli": "MNLI", "traffic": "traffic"}
_COLUMNS = {
    **{(name, "ece"): f"ECE, {title}" for name, title in _SETS.items()},
    ("noise_mean", "ece"): "ECE, all noise",
    ("test", "brier_top"): "Brier, clean",
    ("traffic", "brier"): "Brier, traffic",
    ("out_of_scope", "auroc"): "AUROC",
}
_RIVALS = ("ts", "density_ts", "dac", "dac_unconstrained")


def with_interval(figure: Figure, mark: str = "") -> str:
    low, high = figure.interval
    return f"{mark}{percent(figure.value)}{mark} ({percent(low)}–{percent(high)})"


def figure_table(methods: dict[str, Figures]) -> str:
    """Bold is the best of a column, or ties with it in a paired comparison."""
    methods = {name: _with_noise_groups(figures) for name, figures in methods.items()}
    ours = methods["dac_plus"]
    keys = [key for key in _COLUMNS if key in ours]
    best = {key: _best(each[key] for each in methods.values() if key in each) for key in keys}

    def cell(figure: Figure) -> str:
        return with_interval(figure, "" if verdict(figure, best[figure.eval_set, figure.metric]) == "worse" else "**")

    lines = [["Method", *(_COLUMNS[key] for key in keys)], ["---"] * (len(keys) + 1)]
    for name, figures in methods.items():
        if any(key in figures for key in keys):
            lines.append([name, *(cell(figures[key]) if key in figures else "" for key in keys)])
    lines.append(["dac_plus, if perfect", *(percent(ours[key].floor) for key in keys)])
    accuracy = ours["test", "accuracy"]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + (
        f"\nAccuracy is {percent(accuracy.value)} on {accuracy.n:,} clean test rows.\n"
    )


def brier_gaps(datasets: dict[str, dict[str, Figures]]) -> str:
    lines = [["Data", "Rows", "dac_plus", *(f"less {rival}" for rival in _RIVALS)]]
    for dataset, methods in datasets.items():
        ours, *rivals = (_with_noise_groups(methods[name]) for name in ("dac_plus", *_RIVALS))
        for name, title in _SETS.items():
            if (key := (name, "brier")) in ours:
                gaps = (paired_gap(ours[key], rival[key]) for rival in rivals)
                lines.append([dataset, title, percent(ours[key].value), *gaps])
    return markdown_table(lines)


def _best(figures: Iterable[Figure]) -> Figure:
    return min(figures, key=lambda figure: -figure.value if figure.metric in HIGHER_IS_BETTER else figure.value)


def paired_gap(ours: Figure, theirs: Figure) -> str:
    """How much worse `ours` is on the same rows, with the interval and the verdict."""
    return "{:+.2f} ({:+.2f} to {:+.2f}), ".format(*(100 * x for x in worsening(ours, theirs))) + verdict(ours, theirs)


def _with_noise_groups(figures: Figures) -> Figures:
    groups: dict[tuple[str, str], list[Figure]] = {}
    for (name, metric), figure in figures.items():
        if name.rpartition("-")[2].isdigit():
            groups.setdefault(("seen" if name in _SEEN else "unseen", metric), []).append(figure)
    return figures | by_key(average(name, members) for (name, _), members in groups.items())

"""Whether a model is as good for every slice of its rows. The certificate is for the whole, so no slice ever passes."""

from collections.abc import Iterator

from calibrant.dashboards.blocks import (
    KEYS,
    PER_MODEL,
    About,
    Block,
    BlockMaker,
    Cells,
    Paragraph,
    Row,
    in_percent,
    percent,
    with_ends,
)

_PER_SLICE, _WHOLE = (*PER_MODEL, "slice"), "all rows"
_MOST_NAMED, _LONGEST_TEXT = 5, 240
_CHOOSE = "Choose a slice in the filters."
_DECISIONS: Cells = {
    "Accepted %": with_ends("accepted"),
    "Wrong among the accepted %": with_ends("accepted_error"),
    "Wrong of accepted rows": lambda row: row["max_error"] and f"{row['n_wrong']:,} of {row['n_accepted']:,}",
    "Past the bound": lambda row: "clearly" if row["past_bound"] else "perhaps" if _may_be_past(row) else "",
}


def with_filter(make: BlockMaker, choices: str) -> str:
    """The query of a page's filters, with one more for the models that have slices."""
    return f"""SELECT c.* EXCLUDE (place), coalesce(slice, '') AS slice
FROM (SELECT *, row_number() OVER () AS place FROM ({choices})) c LEFT JOIN (
    SELECT {KEYS}, slice_by, slice_number, slice FROM ({_labelled(make)})
    UNION SELECT {KEYS}, '', 0, '{_WHOLE}' FROM slices) USING ({KEYS})
ORDER BY place, slice_by, slice_number"""


def answer(make: BlockMaker) -> Iterator[Block]:
    sql = f"""SELECT *,
       list(DISTINCT dataset || ', ' || model) FILTER (past_bound) OVER (PARTITION BY suite) AS models_past
FROM ({_labelled(make)}) ORDER BY max_error, accepted_error DESC"""
    yield make.words(About("everyone", "", PER_MODEL), sql, _verdict)


def slices(make: BlockMaker) -> Iterator[Block]:
    if not make.fetch("FROM slices LIMIT 1"):
        return
    explanation = (
        "The chosen method, with the thresholds of the whole and 95% intervals. These are measurements, and nothing is "
        "promised for a slice. Accuracy is in scope. Few rows raise an ECE by chance alone, so compare it with that. "
        "Of a sample of traffic, only the rows that certify count towards the accepted."
    )
    cells: Cells = {"Slice": "slice", "Rows": "n", "Accuracy %": with_ends("accuracy")}
    cells |= {"ECE %": with_ends("ece"), "ECE traffic %": with_ends("traffic_ece")}
    cells |= {"ECE by chance %": lambda row: percent(row["traffic_ece_floor"] or row["ece_floor"])}
    sql = f"{_labelled(make)} WHERE featured ORDER BY past_bound IS NOT true, slice_by, slice_number"
    yield make.table(About("slices", "Each slice", PER_MODEL, explanation), sql, cells | _DECISIONS, _notes)

    sql = f"{_labelled(make)} WHERE max_error IS NOT NULL ORDER BY max_error"
    about = About("slice-bounds", "The chosen slice, under each bound of the whole", _PER_SLICE, "", _CHOOSE)
    yield make.table(about, sql, {"Bound of the whole %": in_percent("max_error")} | _DECISIONS)
    yield _mistakes(make)


def past_bound(rows: list[Row]) -> Iterator[str]:
    """A sentence for each of one model's slices that is clearly past a bound, at the strictest such, worst first."""
    past = (row for row in rows if row["past_bound"])
    strictest = {row["slice"]: row for row in sorted(past, key=lambda row: -row["max_error"])}
    for row in sorted(strictest.values(), key=lambda row: row["p_value"])[:_MOST_NAMED]:
        yield (
            f"{row['slice']} is clearly past the bound of {percent(row['max_error'])}%, with "
            f"{percent(row['accepted_error'])}% errors among its {row['n_accepted']:,} accepted rows "
            f"({percent(row['accepted_error_low'])}% to {percent(row['accepted_error_high'])}%)."
        )
    if len(strictest) > _MOST_NAMED:
        yield f"So are {len(strictest) - _MOST_NAMED} more."


def _labelled(make: BlockMaker, rows: str = "slices") -> str:
    """With `slice` as the filter names it. A slice's value is the user's data, like a text."""
    value = "slice" if make.with_texts else "'value ' || slice_number"
    return f"SELECT * REPLACE (slice_by || ' = ' || {value} AS slice) FROM {rows}"


def _verdict(rows: list[Row]) -> Iterator[Paragraph]:
    first = rows[0]
    if past := {row["slice"] for row in rows if row["past_bound"]}:
        yield Paragraph(f"No. Not for {f'{len(past)} slices' if len(past) > 1 else min(past)}.", "trouble")
        caution = "The certificate is for the whole traffic, and may stop holding if such a slice grows."
        yield Paragraph(" ".join([*past_bound(rows), caution]))
    elif first["accepted_error"] is not None:
        yield Paragraph(
            "No slice is clearly past the bound, but nothing is promised for any. Under the bound of "
            f"{percent(first['max_error'])}%, {first['slice']} has the most errors among its accepted rows: "
            f"{with_ends('accepted_error')(first)}%."
        )
    elif scored := [row for row in rows if row["accuracy"] is not None]:
        worst = min(scored, key=lambda row: row["accuracy"])
        yield Paragraph(
            f"There is no bound to hold the slices against. The least accurate is {worst['slice']}, at "
            f"{with_ends('accuracy')(worst)}%."
        )
    if others := sorted(set(first["models_past"] or ()) - {f"{first['dataset']}, {first['model']}"}):
        yield Paragraph(f"Elsewhere in this suite, with a slice past the bound: {'; '.join(others)}.", "trouble")


def _may_be_past(row: Row) -> bool:
    return row["accepted_error"] is not None and row["accepted_error_high"] > row["max_error"]


def _notes(row: Row) -> list[str]:
    if row["max_error"] is None:
        return ["The whole has no bound that these rows can measure, so nothing is said of the accepted."]
    return [
        f"The bound is {percent(row['max_error'])}%. “Clearly” allows for the number of slices, and “perhaps” says "
        "that the interval reaches past the bound."
    ]


def _mistakes(make: BlockMaker) -> Block:
    shown = ", concat_ws(' | ', text, text_pair) AS text" if make.with_texts else ""
    sql = f"""SELECT {KEYS}, slice, eval_set, "row", decided AS traffic_confidence, accepted, predicted, label{shown}
FROM ({_labelled(make, "slice_predictions")}) SEMI JOIN slices USING ({KEYS}, seed, split_seed, series)
JOIN (SELECT cell, eval_set, "row", traffic_confidence AS decided, accepted FROM stored.decided)
    USING (cell, eval_set, "row")
WHERE NOT correct AND eval_set IN ('test', 'out_of_scope')
QUALIFY row_number() OVER (PARTITION BY {KEYS}, slice ORDER BY accepted DESC, decided DESC, eval_set, "row") <= 8
ORDER BY accepted DESC, decided DESC"""
    cells: Cells = {
        "Row": lambda row: f"{row['eval_set']} {row['row']}",
        "Confidence %": in_percent("traffic_confidence"),
        "Accepted": lambda row: {True: "yes", False: "no", None: ""}[row["accepted"]],
    }
    cells |= {"Said": "predicted", "Truth": lambda row: row["label"] or "(out of scope)"}
    cells |= (
        {"Text": lambda row: row["text"][:_LONGEST_TEXT] + "…" * (len(row["text"]) > _LONGEST_TEXT)} if shown else {}
    )
    none = "Choose a slice in the filters. One without mistakes has none here."
    return make.table(About("slice-mistakes", "Its most confident mistakes", _PER_SLICE, "", none), sql, cells)

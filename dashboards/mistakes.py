"""The section on what the model gets wrong: by intent, and message by message."""

from collections.abc import Callable, Iterator

from calibrant.dashboards.blocks import (
    KEYS,
    PER_MODEL,
    PER_SHIFT,
    About,
    Block,
    BlockMaker,
    Cells,
    Row,
    in_percent,
    percent,
)

_LONGEST_TEXT, _INTENTS_SHOWN, _MISTAKES_SHOWN = 240, 6, 10
# Each heading's text, and the intent that goes with it.
_TEXTS = {
    "Text": ("text",),
    "Before the noise": ("clean_text",),
    "Nearest training text": ("nearest_text", "nearest_label"),
    "Second nearest": ("second_nearest_text", "second_nearest_label"),
}
# Traffic and the mean over the noises are made of other sets' rows.
_MADE_OF = f"""(SELECT DISTINCT {KEYS}, h.eval_set, row_set FROM leaderboard h JOIN row_sets r USING (run_id, {KEYS})
 WHERE row_set = h.eval_set OR (h.eval_set IN ('traffic', 'test') AND row_set IN ('test', 'out_of_scope'))
    OR (h.eval_set = 'noise_mean' AND r.noise IS NOT NULL))"""
# Of a model's ways of training, the one whose method is advised, or else the first.
_TRAINING = f"""(SELECT {KEYS}, arg_min(training, (chosen IS NOT true, choice_loss, series)) AS training
 FROM featured_cells GROUP BY ALL)"""


def mistakes(make: BlockMaker) -> Iterator[Block]:
    yield from (_by_answer(make), _by_truth(make), _most_confident(make))


def _by_answer(make: BlockMaker) -> Block:
    sql = f"""FROM intent_decisions SEMI JOIN (FROM certificates) USING ({KEYS}, series)
ORDER BY n_accepted_wrong DESC, n_wrong DESC, intent"""
    explanation = (
        "By the intent that was answered, since that is the action taken. Those with the most wrong answers accepted "
        "come first, then those with the most wrong. These are plain counts of the clean and the out-of-scope rows "
        "that did not fit the export, and are not weighted to the traffic. The accepted are those of the stated "
        "error, or of the lowest that is certified."
    )
    cells: Cells = {"Answered": "intent", "Rows": "n", "Wrong": _count("n_wrong", "n")}
    cells |= {"Accepted": _count("n_accepted", "n"), "Wrong, of those": _count("n_accepted_wrong", "n_accepted")}
    about = About("intents", "Errors by intent", PER_MODEL, explanation, "This run chose no method for this model.")
    return make.table(about, sql, cells)


def _count(part: str, whole: str) -> Callable[[Row], str]:
    return lambda row: (
        f"{row[part]} ({percent(row[part] / row[whole])}%)" if row[whole] and row[part] is not None else ""
    )


def _by_truth(make: BlockMaker) -> Block:
    sql = f"""WITH pooled AS (
    SELECT {KEYS}, m.eval_set, label, predicted, correct, sum(n) AS n
    FROM confusions c SEMI JOIN {_TRAINING} USING ({KEYS}, training) JOIN {_MADE_OF} m USING ({KEYS})
    WHERE c.eval_set = row_set GROUP BY ALL
), ranked AS (
    SELECT *, rank() OVER (PARTITION BY {KEYS}, eval_set, label ORDER BY correct, n DESC) AS place FROM pooled
), intents AS (
    SELECT {KEYS}, eval_set, label, sum(n) AS n, sum(n * correct::INT) / sum(n) AS accuracy,
           list(predicted ORDER BY predicted) FILTER (place = 1) AS taken_for, max(n) FILTER (place = 1) AS times
    FROM ranked GROUP BY {KEYS}, eval_set, label HAVING accuracy < 1)
SELECT *, row_number() OVER (of_set ORDER BY accuracy, n DESC, label) AS place,
       count(*) OVER (of_set ORDER BY accuracy) AS no_better
FROM intents WINDOW of_set AS (PARTITION BY {KEYS}, eval_set) QUALIFY place <= {_INTENTS_SHOWN} ORDER BY place"""
    cells: Cells = {"Intent": "label", "Rows": "n", "Right %": in_percent("accuracy")}
    cells["Most often taken for"] = _taken_for
    explanation = "By the true intent, over all of its rows, whatever was decided for them."
    none = "No in-scope row here was answered wrongly. Out-of-scope rows have no intent of their own."
    about = About("classes", "The intents that are missed most", PER_SHIFT, explanation, none)
    return make.table(about, sql, cells, _ties_left_out)


def _ties_left_out(row: Row) -> list[str]:
    if (more := row["no_better"] - _INTENTS_SHOWN) <= 0:
        return []
    return [f"{more} more {'intent is' if more == 1 else 'intents are'} also {percent(row['accuracy'])}% right."]


def _taken_for(row: Row) -> str:
    labels, times = row["taken_for"], "once" if row["times"] == 1 else f"{row['times']} times"
    if len(labels) == 1:
        return f"{labels[0]} ({times})"
    more = f" and {len(labels) - 3} more" if len(labels) > 3 else ""
    return f"a tie of {', '.join(labels[:3])}{more} ({times} each)"


def _most_confident(make: BlockMaker) -> Block:
    texts = _TEXTS if make.with_texts else {}
    shown = "".join(f", {column}" for columns in texts.values() for column in columns)
    sql = f"""SELECT {KEYS}, m.eval_set, series, row_set, "row", confidence, accepted, predicted, label{shown}
FROM mistakes SEMI JOIN {_TRAINING} USING ({KEYS}, training) JOIN {_MADE_OF} m USING ({KEYS})
WHERE mistakes.eval_set = row_set AND accepted IS NOT false
QUALIFY row_number() OVER (PARTITION BY {KEYS}, m.eval_set ORDER BY confidence DESC, row_set, "row")
    <= {_MISTAKES_SHOWN}
ORDER BY confidence DESC, row_set, mistakes.row"""
    cells: Cells = {"Row": lambda row: f"{row['row_set']} {row['row']}", "Confidence %": in_percent("confidence")}
    cells |= {"Said": "predicted", "Truth": lambda row: row["label"] or "(out of scope)"}
    cells |= {heading: _quoted(*columns) for heading, columns in texts.items()}
    explanation = f"The {_MISTAKES_SHOWN} surest at most. The clean rows come with the out-of-scope ones."
    none = "No wrong answer among these rows is accepted."
    about = About("mistakes", "The most confident mistakes", PER_SHIFT, explanation, none)
    return make.table(about, sql, cells, _whose)


def _whose(row: Row) -> list[str]:
    if row["accepted"]:
        return [f"The certified export of {row['series']} accepts each of these, with that confidence."]
    return [f"This run stored no certified decision for the model, so these are what {row['series']} is surest of."]


def _quoted(column: str, intent: str = "") -> Callable[[Row], str]:
    def cell(row: Row) -> str:
        text, label = row[column] or "", row.get(intent)
        return text[:_LONGEST_TEXT] + "…" * (len(text) > _LONGEST_TEXT) + (f" [{label}]" if text and label else "")

    return cell

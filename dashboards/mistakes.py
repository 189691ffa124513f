"""The section on what the model gets wrong: by intent, and message by message."""

from collections.abc import Callable, Iterator

from calibrant.dashboards.blocks import KEYS, PER_MODEL, PER_SHIFT, About, Block, BlockMaker, Cells, Row, in_percent

_LONGEST_TEXT = 240
_TEXTS = {
    "Text": "text",
    "Before the noise": "clean_text",
    "Nearest training text": "nearest_text",
    "Second nearest": "second_nearest_text",
}
# Traffic and the mean over the noises are made of other sets' rows.
_MADE_OF = f"""(SELECT DISTINCT {KEYS}, h.eval_set, row_set FROM leaderboard h JOIN row_sets r USING (run_id, {KEYS})
 WHERE row_set = h.eval_set OR (h.eval_set = 'traffic' AND row_set IN ('test', 'out_of_scope'))
    OR (h.eval_set = 'noise_mean' AND r.noise IS NOT NULL))"""


def mistakes(make: BlockMaker) -> Iterator[Block]:
    yield from (_by_answer(make), _by_truth(make), _most_confident(make))


def _by_answer(make: BlockMaker) -> Block:
    sql = f"""FROM intent_decisions SEMI JOIN (FROM certificates) USING ({KEYS}, series)
ORDER BY accepted_error * accepted * n DESC, error * n DESC, intent"""
    explanation = (
        "By the intent that was answered, since that is the action taken, with the most errors first. These are the "
        "clean and the out-of-scope test rows. The certificate bounds the error over all intents, and that of one only "
        "if it has a bound of its own. The accepted are those of the stated error, or of the lowest that is certified."
    )
    cells: Cells = {"Answered": "intent", "Rows": "n", "Wrong %": in_percent("error")}
    cells |= {"Accepted %": in_percent("accepted"), "Wrong among the accepted %": in_percent("accepted_error")}
    about = About("intents", "Errors by intent", PER_MODEL, explanation, "This run chose no method for this model.")
    return make.table(about, sql, cells)


def _by_truth(make: BlockMaker) -> Block:
    sql = f"""WITH pooled AS (
    SELECT {KEYS}, training, m.eval_set, label, predicted, correct, sum(n) AS n, sum(n * confidence) AS confidence
    FROM confusions c JOIN {_MADE_OF} m USING ({KEYS}) WHERE c.eval_set = row_set GROUP BY ALL
), ranked AS (
    SELECT *, rank() OVER (PARTITION BY {KEYS}, training, eval_set, label ORDER BY correct, n DESC) AS place
    FROM pooled)
SELECT {KEYS}, training, eval_set, label, sum(n) AS n, sum(n * correct::INT) / sum(n) AS accuracy,
       sum(confidence) / sum(n) AS confidence, list(predicted ORDER BY predicted) FILTER (place = 1) AS taken_for,
       max(n) FILTER (place = 1) AS times
FROM ranked GROUP BY {KEYS}, training, eval_set, label HAVING accuracy < 1
QUALIFY row_number() OVER (PARTITION BY {KEYS}, training, eval_set ORDER BY accuracy, label) <= 6
ORDER BY training <> 'standard', training, accuracy, label"""
    cells: Cells = {**_training(make), "Intent": "label", "Rows": "n", "Right %": in_percent("accuracy")}
    cells |= {"Confidence %": in_percent("confidence"), "Most often taken for": _taken_for}
    none = "No in-scope row here was answered wrongly. Out-of-scope rows have no intent of their own."
    return make.table(About("classes", "The intents that are missed most", PER_SHIFT, "", none), sql, cells)


def _taken_for(row: Row) -> str:
    labels, times = row["taken_for"], "once" if row["times"] == 1 else f"{row['times']} times"
    if len(labels) == 1:
        return f"{labels[0]} ({times})"
    more = f" and {len(labels) - 3} more" if len(labels) > 3 else ""
    return f"a tie of {', '.join(labels[:3])}{more} ({times} each)"


def _most_confident(make: BlockMaker) -> Block:
    texts = _TEXTS if make.with_texts else {}
    shown = "".join(f", {column}" for column in texts.values())
    sql = f"""SELECT {KEYS}, m.eval_set, training, row_set, "row", confidence, predicted, label{shown}
FROM mistakes JOIN {_MADE_OF} m USING ({KEYS}) WHERE mistakes.eval_set = row_set
QUALIFY row_number() OVER (PARTITION BY {KEYS}, training, m.eval_set ORDER BY confidence DESC, row_set, "row") <= 8
ORDER BY training <> 'standard', training, confidence DESC"""
    cells: Cells = {**_training(make), "Row": lambda row: f"{row['row_set']} {row['row']}"}
    cells |= {"Confidence %": in_percent("confidence"), "Said": "predicted"}
    cells |= {"Truth": lambda row: row["label"] or "(out of scope)"}
    cells |= {heading: _shortened(column) for heading, column in texts.items()}
    explanation, none = "What the model itself was surest of, and got wrong.", "No row here was answered wrongly."
    return make.table(About("mistakes", "The most confident mistakes", PER_SHIFT, explanation, none), sql, cells)


def _training(make: BlockMaker) -> Cells:
    """A column for the way of training, if some model has more than one."""
    several = make.fetch(f"SELECT {KEYS} FROM featured_cells GROUP BY ALL HAVING count(DISTINCT training) > 1")
    return {"Training": "training"} if several else {}


def _shortened(column: str) -> Callable[[Row], str]:
    return lambda row: (text := row[column] or "")[:_LONGEST_TEXT] + "…" * (len(text) > _LONGEST_TEXT)

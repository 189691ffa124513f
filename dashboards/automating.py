"""Which intents are safe to automate under the certificate, and what each of the others needs."""

import shlex
from collections import Counter
from collections.abc import Iterator

from calibrant.dashboards.blocks import PER_MODEL, About, Block, BlockMaker, Cells, Paragraph, Row, in_percent, percent

_VERDICTS = """FROM intent_verdicts
ORDER BY list_position(['past the bound', 'unproven', 'not accepted', 'safe'], verdict), error > max_error DESC,
         n_wrong DESC, n_accepted DESC, intent"""
_MOST_NAMED = 8
# One error may be anything, and says nothing of what an intent is confused with.
_FEWEST_FOR_A_CAUSE = 2
_FEWEST_TO_TELL = 20
_OTHERS = {
    "past the bound": "clearly past the bound",
    "unproven": "not proven either way",
    "not accepted": "with no certifying row accepted",
}


def intents(make: BlockMaker) -> Iterator[Block]:
    none = "This needs a certificate. If the model has one, its suite's next run adds this, and trains nothing again."
    scope = "This is for the certificate under Thresholds, and not for an export at another error or confidence."
    yield make.words(About("safe-intents", "", PER_MODEL, scope, none), _VERDICTS, _headline)
    explanation = (
        "By the intent that was answered, on the rows of the certificate under Thresholds. An intent is safe if "
        "its own accepted messages pass the exact test, allowing for the number of intents. The error is weighted to "
        "any stated share out of scope, and the counts are not. A number of labels is an estimate for the whole sample."
    )
    cells: Cells = {"Intent": "intent", "Verdict": lambda row: row["verdict"].capitalize()}
    cells |= {"Accepted": lambda row: f"{row['n_accepted']:,} of {row['n_answered']:,}", "Wrong": "n_wrong"}
    cells |= {"Error %": in_percent("error"), "What it needs": _needs}
    about = About("intent-needs", "Each intent", PER_MODEL, explanation)
    yield make.table(about, _VERDICTS, cells, style=lambda row: "alarm" * (row["verdict"] == "past the bound"))


def _headline(rows: list[Row]) -> Iterator[Paragraph]:
    counts, bounds = Counter(row["verdict"] for row in rows), {row["max_error"] for row in rows}
    within = f"{percent(max(bounds))}% errors" + (", or their own bound" if len(bounds) > 1 else "")
    if safe := counts["safe"]:
        verb = "is" if safe == 1 else "are"
        yield Paragraph(f"{safe} of {len(rows)} intents {verb} safe to automate, within {within}.", "headline")
        yield Paragraph(f"Safe: {_named(rows, 'safe')}.")
    else:
        yield Paragraph(f"No intent is proven safe by itself, within {within}.", "trouble")
    for verdict, meaning in ((verdict, meaning) for verdict, meaning in _OTHERS.items() if counts[verdict]):
        named = f"{meaning.capitalize()}: {_named(rows, verdict)}."
        yield Paragraph(named, "trouble" if verdict == "past the bound" else "plain")
    if safe < len(rows):
        yield Paragraph("The certificate holds all the same, since it bounds the error over all intents together.")


def _named(rows: list[Row], verdict: str) -> str:
    names = [row["intent"] for row in rows if row["verdict"] == verdict]
    more = f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _needs(row: Row) -> str:
    if row["verdict"] == "safe":
        return f"Nothing. Its own bound of {percent(row['max_error'])}% is certified." if row["has_own_bound"] else ""
    sentences = [_lack(row), *_phrases(row)]
    if row["verdict"] != "not accepted" and not row["labels_needed"]:
        bound = shlex.quote(f"{row['intent']}={row['max_error']:g}")
        sentences.append(f"Until then, give it a threshold of its own with --max-error {bound}.")
    return " ".join(sentences)


def _lack(row: Row) -> str:
    labels = f"About {row['labels_needed'] or 0:,} more labelled messages, drawn as these were"
    if row["has_own_bound"]:
        remedy = f"{labels}, would change that." if row["labels_needed"] else "No number of labels looks enough."
        return f"Its own bound of {percent(row['max_error'])}% is not certified, so it is never accepted. {remedy}"
    if row["labels_needed"]:
        return f"{labels}, if its errors stay as rare."
    if row["verdict"] == "past the bound":
        return "Fewer errors." if (row["error"] or 0) > row["max_error"] else "Fewer errors, as its test rows show."
    if row["verdict"] == "unproven":
        if row["n_accepted"] < _FEWEST_TO_TELL:
            return "Many more labelled messages of it, since so few were accepted that they show little."
        return "Fewer errors, since more labels like these would not prove it."
    if row["n_answered"]:
        return "More training phrases, since none of its answers is sure enough."
    return "Training phrases, since it is never answered." if row["n_labelled"] else "Labelled messages: it has none."


def _phrases(row: Row) -> Iterator[str]:
    """What training lacks, where the rows show it."""
    if row["n_confused"] >= _FEWEST_FOR_A_CAUSE:
        yield f"{row['n_confused']:,} that it accepted were {row['confused_with']}: add phrases that tell them apart."
    if row["n_out_of_scope"] >= _FEWEST_FOR_A_CAUSE:
        yield f"{row['n_out_of_scope']:,} that it accepted were out of scope: add such messages to the labelled rows."
    if row["verdict"] == "not accepted" and row["n_taken_for"] >= _FEWEST_FOR_A_CAUSE:
        yield f"{row['n_taken_for']:,} of its {row['n_labelled']:,} messages were taken for {row['taken_for']}."

"""A vendor's table whose phone channel is far worse than its scores say."""

from random import Random

from helpers import INTENTS, easy_rows, write_csv

HEADER = ("text", "label", "predicted", "score", "channel", "language")


def sliced_rows(count=1200, phone="phone"):
    """A third of the phone's confident answers are wrong, and 1% of the others'. The language makes no difference."""
    chance, rows = Random(0), []
    for text, label in easy_rows(count, outside=0.1, wrong=0):
        (channel,) = chance.choices(["web", "app", phone], [6, 3, 1])
        is_right = label != "other" and chance.random() > (0.35 if channel == phone else 0.01)
        said = label if is_right else chance.choice([intent for intent in INTENTS if intent != label])
        score = chance.uniform(0.1, 0.55) if label == "other" else chance.uniform(0.5, 1)
        rows.append((text, label, said, round(score, 3), channel, chance.choice(["en", "de"])))
    return rows


def sliced_suite(folder, rows, header=HEADER, dataset=(), **settings):
    models = [{"name": "vendor", "predictions": write_csv(folder / "answers.csv", rows, header)}]
    datasets = [{"name": "bot", "out_of_scope": "other", "slice": "channel", **dict(dataset)}]
    usual = {"reference_encoder": None, "methods": ["platt"], "resamples": 50, "max_error": 0.1}
    return {"name": "bot", "datasets": datasets, "models": models} | usual | settings

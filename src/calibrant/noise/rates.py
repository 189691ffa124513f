"""How much a noise really changed. Its settings are only a request."""

from collections.abc import Sequence

from rapidfuzz.distance import OSA, Levenshtein


def edit_rates(clean: Sequence[str], noisy: Sequence[str]) -> dict[str, float]:
    """Shares of texts and of words changed, and character edits (a swap is one) per character."""
    pairs = list(zip(clean, noisy, strict=True))
    word_edits = sum(Levenshtein.distance(before.split(), after.split()) for before, after in pairs)
    return {
        "texts_changed": sum(before != after for before, after in pairs) / max(len(pairs), 1),
        "word_edit_rate": word_edits / max(sum(len(text.split()) for text in clean), 1),
        "character_edit_rate": sum(OSA.distance(*pair) for pair in pairs) / max(sum(map(len, clean)), 1),
    }

"""How much a noise really changed. Its settings are only a request."""

from collections.abc import Iterator, Sequence

from rapidfuzz.distance import OSA, Levenshtein

_WINDOW = 8192


def edit_rates(clean: Sequence[str], noisy: Sequence[str]) -> dict[str, float]:
    """Shares of texts and of words changed, and character edits (a swap is one) per character."""
    pairs = list(zip(clean, noisy, strict=True))
    word_edits = sum(Levenshtein.distance(*piece) for a, b in pairs for piece in _pieces(a.split(), b.split()))
    character_edits = sum(OSA.distance(*piece) for pair in pairs for piece in _pieces(*pair))
    return {
        "texts_changed": sum(before != after for before, after in pairs) / max(len(pairs), 1),
        "word_edit_rate": word_edits / max(sum(len(text.split()) for text in clean), 1),
        "character_edit_rate": character_edits / max(sum(map(len, clean)), 1),
    }


def _pieces(before: Sequence[str], after: Sequence[str]) -> Iterator[tuple[Sequence[str], Sequence[str]]]:
    """Cuts a long text and its noisy copy at matching places, because an edit distance takes quadratic time."""
    i = j = 0
    while len(before) - i > _WINDOW:
        width, half = _WINDOW * (len(after) - j) // (len(before) - i), _WINDOW // 2
        # The two windows' ends need not match, so only the first half of their alignment is trusted.
        alignment = Levenshtein.opcodes(before[i : i + _WINDOW], after[j : j + width])
        step = next(step for step in alignment if step.src_end >= half)
        matching = min(step.dest_start + half - step.src_start, step.dest_end)
        yield before[i : i + half], after[j : j + matching]
        i, j = i + half, j + matching
    yield before[i:], after[j:]

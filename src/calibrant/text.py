"""The one cleaning of text, shared by training and by every way of asking for a prediction."""

import unicodedata


def clean_text(text: str) -> str:
    """Makes every line end `\\n`, strips the ends, and writes `?` for half a character, which no tokenizer takes."""
    return mend_text(text).strip()


def mend_text(text: str) -> str:
    """As `clean_text`, but the ends stay: for cells such as ids, in which a space may matter."""
    return text.replace("\r\n", "\n").replace("\r", "\n").encode(errors="replace").decode()


def same_text(*sides: str) -> str:
    """Equal for two texts, or two pairs, that differ only in case, spacing or Unicode form."""
    return "\t".join(" ".join(unicodedata.normalize("NFKC", side).casefold().split()) for side in sides)

"""Intent data that is not a table: Rasa's YAML, fastText's lines, and rows kept under the names of splits."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from calibrant.errors import InputError
from calibrant.files.source import Row, Source

_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")
# [Paris](city), [Paris]{"entity": "city"}, and a list of the second kind.
_RASA_ENTITY = re.compile(r"\[([^\[\]]+)\](?:\([^()]+\)|\{[^{}]+\}|\[\s*\{[^\[\]]+\])")
# With CLINC's prefix for out-of-scope rows, and the Hub's suffix for shards.
_SPLIT = re.compile(
    r"(?:oos_)?(?:(?P<train>train(?:ing)?)|(?P<validation>val|valid|validation|dev)|(?P<test>test))(?:-\d+-of-.+)?"
)


def split_of(name: str) -> str | None:
    """Which of train, validation and test a key or a file's stem means, if any."""
    return match.lastgroup if (match := _SPLIT.fullmatch(name.lower())) else None


def by_role(source: Source, values: Sequence[Any], place: str) -> Row:
    """A row of texts and then a label, which has no names and so answers to those that are wanted."""
    header = tuple(column.names[0] for column in source.wanted if column.setting in ("text", "label"))
    if len(values) > sum(column.setting == "text" for column in source.wanted) + 1:
        raise InputError(f'{source.path}, {place}: a list has {len(values)} values; write rows as ["text", "label"]')
    return Row(place, header[: len(values)], values)


def is_fasttext(top: Sequence[str]) -> bool:
    """Whether a file's first line has a label of fastText's."""
    return bool(_FASTTEXT_LABEL.search(next((line for line in top if line.strip()), "")))


def read_fasttext(source: Source) -> Iterator[Row]:
    """The label may stand anywhere in its line."""
    for number, line in enumerate(source.lines(), 1):
        if line.strip():
            yield by_role(source, (_FASTTEXT_LABEL.sub("", line), _FASTTEXT_LABEL.findall(line)), f"line {number}")


def read_rasa(source: Source) -> Iterator[Row]:
    """The examples of intents, without entity marks. Synonyms, lookups, stories and rules are not examples."""
    from calibrant.files.yaml_text import parse_yaml

    source.refuse_over(16)
    content = parse_yaml("".join(source.lines()), source.path)
    if not isinstance(content, dict) or "nlu" not in content:
        source.say(f"{source.path.name} has no `nlu` key, so it gives no rows")
        return
    for block in (block for block in content["nlu"] if "intent" in block):
        examples, place = block.get("examples", ""), f"intent {block['intent']!r}"
        if isinstance(examples, str):
            examples = [line.strip()[1:] for line in examples.split("\n") if line.strip().startswith("-")]
        for example in examples:
            text = example if isinstance(example, str) else example["text"]
            yield by_role(source, (_RASA_ENTITY.sub(r"\1", text), block["intent"]), place)

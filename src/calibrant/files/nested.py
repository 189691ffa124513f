"""Rows that are not a grid: JSON, JSON Lines, Rasa's YAML and fastText's lines."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from calibrant.errors import InputError
from calibrant.files.table_file import Row, TableFile

FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")
# [Paris](city), [Paris]{"entity": "city"}, and a list of the second kind.
_RASA_ENTITY = re.compile(r"\[([^\[\]]+)\](?:\([^()]+\)|\{[^{}]+\}|\[\s*\{[^\[\]]+\])")
# With CLINC's prefix for out-of-scope rows, and the Hub's suffix for shards.
_SPLIT = re.compile(
    r"(?:oos_)?(?:(?P<train>train(?:ing)?)|(?P<validation>val|valid|validation|dev)|(?P<test>test))(?:-\d+-of-.+)?"
)


def read_json(source: TableFile) -> Iterator[Row]:
    """Either kind under either extension: JSON Lines has a whole value on its first line, and more lines."""
    longest = 2**30 if source.path.stat().st_size <= 2**30 else 2**25
    lines = (line.strip() for line in source.lines(longest))
    ends = [line[0] + line[-1] for line in islice(filter(None, lines), 2)]
    if not ends or (ends[1:] and ends[0] in ("{}", "[]")):
        for number, line in enumerate(source.lines(), 1):
            if _is_being_written(source, line):
                source.say(f"line {number} of {source.path.name}, its last, is unfinished and was left out")
            elif line.strip():
                yield _row(source, _parsed(source, line, number), f"line {number}")
        return
    source.refuse_over(1024)
    content = _parsed(source, "".join(source.lines(longest)), 1)
    # One line of JSON Lines is a row, whatever lists it holds.
    is_row = ends == ["{}"] and source.path.suffix.lower() != ".json"
    for part, items in _lists([content] if is_row else content).items():
        for number, item in enumerate(items, 1):
            yield _row(source, item, f"{part} item {number}".strip())._replace(part=part)


def _is_being_written(source: TableFile, line: str) -> bool:
    """Whether it is the unfinished last line of a log. Labelled rows that end so have been damaged."""
    is_unfinished = bool(line.strip()) and not line.endswith("\n") and not line.rstrip().endswith(("}", "]"))
    return is_unfinished and all(column.setting != "label" for column in source.wanted)


def _lists(content: Any) -> dict[str, list[Any]]:
    """The lists of rows in a document, by split where it has splits."""
    if not isinstance(content, dict):
        return {"": content if isinstance(content, list) else [content]}
    if isinstance(content.get("rasa_nlu_data"), dict):
        return _lists(content["rasa_nlu_data"].get("common_examples", []))
    lists = {key: value for key, value in content.items() if isinstance(value, list)}
    if splits := {key: items for key, items in lists.items() if split_of(key)}:
        return splits
    # The layouts of pandas: "split", then columns as lists or by index.
    if {"columns", "data"} <= lists.keys():
        return {"": [dict(zip(lists["columns"], row, strict=True)) for row in lists["data"]]}
    if len(lists) == len(content) > 1 and len(set(map(len, lists.values()))) == 1:
        return {"": [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]}
    if content and all(isinstance(column, dict) for column in content.values()):
        return {"": [{name: content[name].get(index) for name in content} for index in next(iter(content.values()))]}
    return {"": next(iter(lists.values())) if len(lists) == 1 else [content]}


def _row(source: TableFile, item: Any, place: str) -> Row:
    if isinstance(item, list):
        return _unnamed_row(source, item, place)
    if not isinstance(item, dict):
        raise InputError(f'{source.path}, {place}: this is not an object; write rows as {{"text": ..., "label": ...}}')
    flat = {str(key): value for key, value in item.items() if not isinstance(value, dict)}
    flat |= {f"{key}.{k}": v for key, value in item.items() if isinstance(value, dict) for k, v in value.items()}
    return Row(place, tuple(flat), list(flat.values()))


def _parsed(source: TableFile, text: str, line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        raise InputError(f"{source.path}, line {line + error.lineno - 1}: {error.msg}; correct the JSON") from error
    except RecursionError as error:
        raise InputError(f"{source.path}, line {line}: the JSON is nested too deeply; give flat rows") from error
    except ValueError as error:
        raise InputError(f"{source.path}, from line {line}: a number has too many digits; put it in quotes") from error


def split_of(name: str) -> str | None:
    """Which of train, validation and test a key or a file's stem means, if any."""
    return match.lastgroup if (match := _SPLIT.fullmatch(name.lower())) else None


def _unnamed_row(source: TableFile, values: Sequence[Any], place: str) -> Row:
    """A row of texts and then a label, which has no names and so answers to those that are wanted."""
    header = tuple(column.names[0] for column in source.wanted if column.setting in ("text", "label"))
    if len(values) > sum(column.setting == "text" for column in source.wanted) + 1:
        raise InputError(f'{source.path}, {place}: a list has {len(values)} values; write rows as ["text", "label"]')
    return Row(place, header[: len(values)], values)


def read_fasttext(source: TableFile) -> Iterator[Row]:
    """The label may stand anywhere in its line."""
    for number, line in enumerate(source.lines(), 1):
        if line.strip():
            yield _unnamed_row(source, (FASTTEXT_LABEL.sub("", line), FASTTEXT_LABEL.findall(line)), f"line {number}")


def read_rasa(source: TableFile) -> Iterator[Row]:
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
            yield _unnamed_row(source, (_RASA_ENTITY.sub(r"\1", text), block["intent"]), place)

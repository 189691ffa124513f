"""JSON and JSON Lines."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from calibrant.errors import InputError
from calibrant.files.intents import by_role, split_of
from calibrant.files.source import Row, Source


def read_json(source: Source) -> Iterator[Row]:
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


def _is_being_written(source: Source, line: str) -> bool:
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


def _row(source: Source, item: Any, place: str) -> Row:
    if isinstance(item, list):
        return by_role(source, item, place)
    if not isinstance(item, dict):
        raise InputError(f'{source.path}, {place}: this is not an object; write rows as {{"text": ..., "label": ...}}')
    flat = {str(key): value for key, value in item.items() if not isinstance(value, dict)}
    flat |= {f"{key}.{k}": v for key, value in item.items() if isinstance(value, dict) for k, v in value.items()}
    return Row(place, tuple(flat), list(flat.values()))


def _parsed(source: Source, text: str, line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        raise InputError(f"{source.path}, line {line + error.lineno - 1}: {error.msg}; correct the JSON") from error
    except RecursionError as error:
        raise InputError(f"{source.path}, line {line}: the JSON is nested too deeply; give flat rows") from error
    except ValueError as error:
        raise InputError(f"{source.path}, from line {line}: a number has too many digits; put it in quotes") from error

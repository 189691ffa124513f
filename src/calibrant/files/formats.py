"""A reader for each format: CSV and TSV, Parquet, xlsx, JSON and JSON Lines, fastText's lines and Rasa's YAML."""

import csv
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from statistics import median_low
from typing import Any
from zipfile import ZipFile

from calibrant.errors import InputError
from calibrant.files.columns import TITLE_LINES, Column, find_header, missing, no_such_column, positions
from calibrant.files.table_file import Row, TableFile, as_text

LONGEST_CELL = 1_000_000
_EXCEL_ROWS = 2**20
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")
# [Paris](city), [Paris]{"entity": "city"}, and a list of the second kind.
_RASA_ENTITY = re.compile(r"\[([^\[\]]+)\](?:\([^()]+\)|\{[^{}]+\}|\[\s*\{[^\[\]]+\])")
# With CLINC's prefix for out-of-scope rows, and the Hub's suffix for shards.
_SPLIT = re.compile(
    r"(?:oos_)?(?:(?P<train>train(?:ing)?)|(?P<validation>val|valid|validation|dev)|(?P<test>test))(?:-\d+-of-.+)?"
)


def read_delimited(source: TableFile) -> Iterator[Row]:
    """Blank lines are not rows, but `""` in a table of one column is."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    top = [line[:LONGEST_CELL] for line in islice(source.lines(), TITLE_LINES)]
    if _FASTTEXT_LABEL.search(next((line for line in top if line.strip()), "")):
        yield from _read_fasttext(source)
        return
    start, header, delimiter = _layout(source, top)
    literal = delimiter == "\t" and _quotes_are_literal(islice(source.lines(), start, None), len(header))
    quoting: Any = csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL
    lines = islice(source.lines(), start, None)
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True)
    named = max(i for i, name in enumerate(header) if name.strip()) + 1
    line, side_notes = start + 1, 0
    try:
        for fields in reader:
            if "".join(fields).strip(" \t\x1a") or (len(fields) == named == 1 and fields != ["\x1a"]):
                has_note = any(field.strip() for field in fields[named:])
                if len(fields) < named or (has_note and len(fields) > len(header)):
                    raise InputError(
                        f"{source.path}: line {line} has {len(fields)} fields, header has {named}; put quotes around "
                        f"a text that holds {delimiter!r}, and remove lines that are not rows"
                    )
                side_notes += has_note
                yield Row(f"line {line}", header, fields)
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{source.path}, line {line}: a quote is not closed, or a cell is too long ({error}); "
            'put the text in quotes, and write a quote inside it as ""'
        ) from error
    if side_notes:
        source.say(f"{source.path.name} has {side_notes} note(s) in a column with no name, which were ignored")


def _layout(source: TableFile, top: list[str]) -> tuple[int, tuple[str, ...], str]:
    # For a file of one column, in which any delimiter fits, its extension decides.
    delimiters = ",;\t|" if source.path.suffix.lower() == ".csv" else "\t,;|"
    split = {d: [next(csv.reader([line], delimiter=d, skipinitialspace=True)) for line in top] for d in delimiters}
    usual = max(split, key=lambda d: median_low([len(row) for row in split[d] if row] or [0]))
    found = [(*header, d) for d in delimiters if (header := find_header(split[d], source.wanted))]
    if not found:
        raise no_such_column(split[usual], source.wanted, source.path)
    return min(found, key=lambda layout: (layout[0], layout[0] == 0 and layout[2] != usual))


def _quotes_are_literal(lines: Iterable[str], width: int) -> bool:
    """Most programs write TSV without quoting. Then each line is a whole row, and a stray quote must not join two."""
    stray = False
    for line in lines:
        fields = line.rstrip("\n").split("\t")
        if line.strip() and len(fields) != width:
            return False
        stray = stray or any(field.startswith('"') and not _is_quoted(field) for field in fields)
    return stray


def _is_quoted(field: str) -> bool:
    return len(field) > 1 and field.endswith('"') and '"' not in field[1:-1].replace('""', "")


def read_parquet(source: TableFile) -> Iterator[Row]:
    """Reads only the wanted columns."""
    from pyarrow.parquet import ParquetFile

    with ParquetFile(source.path) as file:
        schema, where = file.schema_arrow, str(source.path)
        yield from read_arrow(schema, lambda names: file.iter_batches(1024, columns=names), source.wanted, where)


def read_arrow(schema: Any, batches: Callable[..., Any], wanted: tuple[Column, ...], where: str) -> Iterator[Row]:
    """`datasets` stores classes as numbers, with their names in the schema and -1 for no label."""
    header = tuple(schema.names)
    if missing(header, wanted):
        raise no_such_column([header], wanted, where)
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    picked = {i: header[i] for i in positions(header, wanted, where) if i is not None}
    classes = [dict(enumerate(features.get(name, {}).get("names") or ())) for name in picked.values()]
    columns = ([batch[name].to_pylist() for name in picked.values()] for batch in batches(list(picked.values())))
    for number, row in enumerate((row for batch in columns for row in zip(*batch, strict=True)), 1):
        values = (names.get(value) if names else value for value, names in zip(row, classes, strict=True))
        yield Row(f"row {number}", header, dict(zip(picked, values, strict=True)))


def read_workbook(source: TableFile) -> Iterator[Row]:
    """Reads the one sheet that has the wanted columns."""
    import openpyxl

    with ZipFile(source.path) as archive, warnings.catch_warnings(action="ignore"):
        source.refuse_over(1024, sum(member.file_size for member in archive.infolist()))
        workbook = openpyxl.load_workbook(source.path, read_only=True, data_only=True)
    with closing(workbook):
        tops = {sheet: list(islice(_cells(sheet), TITLE_LINES)) for sheet in workbook.worksheets}
        found = [(sheet, *header) for sheet, top in tops.items() if (header := find_header(top, source.wanted))]
        if not found:
            raise no_such_column([row for top in tops.values() for row in top], source.wanted, source.path)
        if len(found) > 1:
            both = " and ".join(repr(sheet.title) for sheet, *_ in found[:2])
            raise InputError(f"{source.path}: sheets {both} both hold rows; save each in a file of its own")
        sheet, start, names = found[0]
        for number, row in islice(enumerate(_cells(sheet), 1), start, None):
            if number > _EXCEL_ROWS:
                raise InputError(f"{source.path} has rows past {_EXCEL_ROWS:,}, where a sheet ends; save it as CSV")
            if "".join(row).strip():
                yield Row(f"row {number}", names, row + [""] * (len(names) - len(row)))


def _cells(sheet: Any) -> Iterator[list[str]]:
    from openpyxl.utils.escape import unescape

    # Some programs record a wrong size, which would cut the sheet short.
    sheet.reset_dimensions()
    for row in sheet.iter_rows(values_only=True):
        # An emoji is escaped as two halves, which UTF-16 joins.
        yield [unescape(as_text(v)).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass") for v in row]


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


def _read_fasttext(source: TableFile) -> Iterator[Row]:
    """The label may stand anywhere in its line."""
    for number, line in enumerate(source.lines(), 1):
        if line.strip():
            yield _unnamed_row(source, (_FASTTEXT_LABEL.sub("", line), _FASTTEXT_LABEL.findall(line)), f"line {number}")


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

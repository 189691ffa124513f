"""A reader for each format: CSV and TSV, Parquet, xlsx, JSON and JSON Lines, fastText's lines and Rasa's YAML."""

import csv
import json
import re
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import groupby, islice, pairwise
from pathlib import Path
from statistics import median_low
from typing import Any
from zipfile import ZipFile

from calibrant.errors import InputError
from calibrant.files.columns import TITLE_LINES, Column, NotATable, find_header, matches, missing, no_such_column
from calibrant.files.expressions import roots
from calibrant.files.folders import FileName, open_bytes, stored_size
from calibrant.files.layouts import project_file, recognise
from calibrant.files.table_file import DAMAGE, LONGEST_CELL, Row, TableFile, as_text, damaged_row, row_of

_EXCEL_ROWS = 2**20
# CloudWatch's exports, and `aws logs tail`, put a time and perhaps a stream's name before each line.
_STAMPED = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]+)? (?:[^\s{]+ )?(?=\{)")
_NOT_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder()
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
    start, header, delimiter = _header_and_delimiter(source, top)
    literal = delimiter == "\t" and _quotes_are_literal(islice(source.lines(), start, None), len(header))
    quoting: Any = csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL
    lines = _Lines(islice(source.lines(), start, None))
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True)
    named = max(i for i, name in enumerate(header) if name.strip()) + 1
    line, side_notes = start + 1, 0
    while True:
        fault = ""
        try:
            if (fields := next(reader, None)) is None:
                break
        except csv.Error as error:
            fields, fault = (
                [],
                (
                    f", line {line}: a quote is not closed, or a cell is too long ({error}); "
                    'put the text in quotes, and write a quote inside it as ""'
                ),
            )
        joined, has_note = "".join(fields), any(field.strip() for field in fields[named:])
        is_row = joined.strip(" \t\x1a") or (len(fields) == named == 1 and fields != ["\x1a"])
        if is_row and (len(fields) < named or (has_note and len(fields) > len(header)) or DAMAGE in joined):
            fault = (
                f": line {line} has {len(fields)} fields, header has {named}; put quotes around "
                f"a text that holds {delimiter!r}, and remove lines that are not rows"
            )
        if fault and not source.is_log:
            raise InputError(f"{source.path}{fault}")
        if fault:
            lines.give_back_all_but_first()
            yield damaged_row(f"line {line}")
        elif is_row and not (source.is_log and tuple(fields) == header):
            side_notes += has_note
            yield Row(f"line {line}", header, fields)
        line += len(lines.taken)
        lines.taken.clear()
    if side_notes:
        source.say(f"{source.path.name} has {side_notes} note(s) in a column with no name, which were ignored")


class _Lines:
    """A line that is cut inside quotes swallows those after it. They can be given back, to be read again."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines = lines
        self._given_back: deque[str] = deque()
        self.taken: list[str] = []

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        self.taken.append(self._given_back.popleft() if self._given_back else next(self._lines))
        return self.taken[-1]

    def give_back_all_but_first(self) -> None:
        self._given_back.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]


def _header_in(top: Sequence[Sequence[str]], source: TableFile) -> tuple[int, tuple[str, ...]] | None:
    """The line that has the wanted columns, or else those of a known layout."""
    filled = [(line, row) for line, row in enumerate(top[:10], 1) if any(row[1:])]
    known = (
        (line, tuple(row))
        for (line, row), (_, below) in pairwise(filled)
        if recognise([dict(zip(row, below, strict=False))], source.path)
    )
    return find_header(top, source.wanted) or next(known, None)


def _header_and_delimiter(source: TableFile, top: list[str]) -> tuple[int, tuple[str, ...], str]:
    # For a file of one column, in which any delimiter fits, its extension decides.
    delimiters = ",;\t|" if FileName.of(source.path).format == ".csv" else "\t,;|"
    split = {d: [next(csv.reader([line], delimiter=d, skipinitialspace=True)) for line in top] for d in delimiters}
    usual = max(split, key=lambda d: median_low([len(row) for row in split[d] if row] or [0]))
    found = [(*header, d) for d in delimiters if (header := _header_in(split[d], source))]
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
    """Images and vectors are read only if they are wanted."""
    from pyarrow.parquet import ParquetFile

    with open_bytes(source.path) as content:
        file = ParquetFile(content)

        def batches(names: list[str]) -> Any:
            _refuse_huge_cells(content, file.metadata, names, source)
            return file.iter_batches(1024, columns=names)

        yield from read_arrow(file.schema_arrow, batches, source.wanted)


def _refuse_huge_cells(content: Any, metadata: Any, names: list[str], source: TableFile) -> None:
    """A text is stored once however many rows have it, so it is measured before any row is made."""
    import pyarrow.compute
    from pyarrow.parquet import ParquetFile

    for group in range(metadata.num_row_groups):
        for chunk in map(metadata.row_group(group).column, range(metadata.num_columns)):
            name, size = chunk.path_in_schema, chunk.total_uncompressed_size
            if chunk.physical_type != "BYTE_ARRAY" or size <= LONGEST_CELL or name not in names:
                continue
            if size > 4 * LONGEST_CELL * (chunk.num_values + 1):
                raise too_long(source.path)
            if size > 2**30:
                raise InputError(f"{source.path}: a row group has over 1 GiB of {name!r}; save it in smaller groups")
            column = ParquetFile(content, read_dictionary=[name]).read_row_group(group, [name])[0]
            lengths = (pyarrow.compute.binary_length(each.dictionary) for each in column.chunks)
            if any((pyarrow.compute.max(each).as_py() or 0) > 4 * LONGEST_CELL for each in lengths):
                raise too_long(source.path)


def read_arrow(schema: Any, batches: Callable[..., Any], wanted: tuple[Column, ...]) -> Iterator[Row]:
    """`datasets` stores classes as numbers, with their names in the schema and -1 for no label."""
    named = [name for column in wanted for name in (*column.names, *roots(column.expression))]
    is_bulky = re.compile(r".*\bbinary|\w*list<\w+: (half)?(float|double)").match
    names = [each.name for each in schema if matches([each.name], named) or not is_bulky(str(each.type))]
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    described = {name: each for name, each in features.items() if name in names and isinstance(each, dict)}
    classes = {name: dict(enumerate(each["names"])) for name, each in described.items() if each.get("names")}
    records = (record for batch in batches(names) for record in batch.select(names).to_pylist())
    for number, record in enumerate(records, 1):
        yield row_of(record | {name: known.get(record[name]) for name, known in classes.items()}, f"row {number}")


def read_workbook(source: TableFile) -> Iterator[Row]:
    """Reads the one sheet that has the wanted columns."""
    with open_bytes(source.path) as content, closing(_workbook(content, source)) as workbook:
        tops = {sheet: list(islice(_cells(sheet), TITLE_LINES)) for sheet in workbook.worksheets}
        found = [(sheet, *header) for sheet, top in tops.items() if (header := _header_in(top, source))]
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


def _workbook(content: Any, source: TableFile) -> Any:
    import openpyxl

    with ZipFile(content) as archive:
        source.refuse_over(1024, sum(member.file_size for member in archive.infolist()))
        for member in (each for each in archive.infolist() if each.filename.endswith(".xml")):
            with archive.open(member) as file:
                # openpyxl would hold a cell whole. An escaped character takes under 16 bytes.
                has_tags = (b"<" in block for block in iter(partial(file.read, LONGEST_CELL), b""))
                if any(not has and len(list(islice(blocks, 16))) == 16 for has, blocks in groupby(has_tags)):
                    raise too_long(source.path)
    with warnings.catch_warnings(action="ignore"):
        return openpyxl.load_workbook(content, read_only=True, data_only=True)


def too_long(where: object) -> InputError:
    return InputError(f"{where}: a cell has over {LONGEST_CELL:,} characters; shorten it")


def _cells(sheet: Any) -> Iterator[list[str]]:
    from openpyxl.utils.escape import unescape

    # Some programs record a wrong size, which would cut the sheet short.
    sheet.reset_dimensions()
    for row in sheet.iter_rows(values_only=True):
        # An emoji is escaped as two halves, which UTF-16 joins.
        yield [unescape(as_text(v)).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass") for v in row]


def read_json(source: TableFile) -> Iterator[Row]:
    """Either kind under either extension: JSON Lines has a whole value on each line."""
    ending = FileName.of(source.path).format
    longest = 2**30 if ending == ".json" and stored_size(source.path) <= 2**30 else 2**25
    lines = (_unstamped(line).strip() for line in source.lines(longest))
    ends = [line[0] + line[-1] for line in islice(filter(None, lines), 5)]
    del lines
    if ending == ".log" and ends and "{}" not in ends and not ends[0].startswith("{"):
        raise NotATable(f"{source.path} is not JSON Lines; give it its format's ending, such as .csv", source.path)
    # A log's first line may be cut at either end.
    is_cut = ends[1:].count("{}") > len(ends[1:]) / 2 and ends[0][1] != "[" and ends[-1][0] not in "]}"
    is_one_row = ending != ".json" and len(ends) == 1 and ends[0][0] == "{"
    if not ends or is_cut or is_one_row or ending == ".log" or (ends[1:] and ends[0] in ("{}", "[]")):
        yield from _json_lines(source)
        return
    text = source.whole(1024)
    try:
        documents = _documents(text)
    except (ValueError, RecursionError) as error:
        raise _bad_json(source, error, 1, is_line=False) from error
    del text
    for content in documents:
        for part, items in _lists(content, source).items():
            for number, item in enumerate(items, 1):
                yield _row(source, item, f"{part} item {number}".strip())._replace(part=part)


def _unstamped(line: str) -> str:
    return line[stamp.end() :] if (stamp := _STAMPED.match(line)) else line


def _json_lines(source: TableFile) -> Iterator[Row]:
    for number, line in enumerate(source.lines(), 1):
        try:
            items = _documents(line if line[:1] == "{" else _unstamped(line))
        except (ValueError, RecursionError) as error:
            if source.is_log:
                yield damaged_row(f"line {number}")
            elif _is_being_written(source, line):
                source.say(f"line {number} of {source.path.name}, its last, is unfinished and was left out")
            else:
                raise _bad_json(source, error, number, is_line=True) from error
            continue
        for item in items:
            if type(item) is dict and DAMAGE not in line:
                yield row_of(item, f"line {number}")
            elif source.is_log and (DAMAGE in line or not isinstance(item, list)):
                yield damaged_row(f"line {number}")
                break
            else:
                yield _row(source, item, f"line {number}")


def _documents(text: str) -> list[Any]:
    """Usually one. Firehose, and a program that prints each response, leave one after another."""
    documents, end = [], 0
    while start := _NOT_SPACE.search(text, end):
        content, end = _DECODER.raw_decode(text, start.start())
        documents.append(content)
    return documents


def _is_being_written(source: TableFile, line: str) -> bool:
    """Whether it is the unfinished last line of a log. Labelled rows that end so have been damaged."""
    is_unfinished = not line.endswith("\n") and not line.rstrip().endswith(("}", "]"))
    return is_unfinished and all(column.setting != "label" for column in source.wanted)


def _lists(content: Any, source: TableFile) -> dict[str, list[Any]]:
    """The lists of rows in a document, by split where it has splits."""
    if not isinstance(content, dict):
        return {"": content if isinstance(content, list) else [content]}
    if project_file(source.path) or recognise([content], source.path):
        return {"": [content]}
    if isinstance(content.get("rasa_nlu_data"), dict):
        return _lists(content["rasa_nlu_data"].get("common_examples", []), source)
    lists = {key: value for key, value in content.items() if isinstance(value, list)}
    if splits := {key: items for key, items in lists.items() if split_of(key)}:
        return splits
    found = list(_lists_of_rows(content))
    # The layouts of pandas: "split", then columns as lists or by index.
    if {"columns", "data"} <= lists.keys():
        return {"": [dict(zip(map(str, lists["columns"]), row, strict=True)) for row in lists["data"]]}
    if not found or not missing(list(content), source.wanted[:1]):
        if len(lists) == len(content) > 1 and len(set(map(len, lists.values()))) == 1:
            return {"": [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]}
        if content and all(isinstance(column, dict) for column in content.values()):
            return {"": [{name: content[name].get(i) for name in content} for i in next(iter(content.values()))]}
    if any(isinstance(content[key], str) for key in content if matches([key], source.wanted[0].names)):
        return {"": [content]}
    # Otherwise the rows are in a list somewhere: that which has their columns, or else the longest.
    fitting = [each for each in found if not missing(_row(source, each[0], "item 1").header, source.wanted)]
    if fitting[1:]:
        raise InputError(f"{source.path} has several lists of rows; save each in a file of its own")
    return {"": max(fitting or found, key=len, default=[content])}


def _lists_of_rows(value: Any) -> Iterator[list[Any]]:
    if isinstance(value, dict):
        yield from (found for each in value.values() for found in _lists_of_rows(each))
    elif isinstance(value, list) and value and isinstance(value[0], dict | list):
        yield value


def _row(source: TableFile, item: Any, place: str) -> Row:
    if isinstance(item, dict):
        return row_of(item, place)
    if isinstance(item, list):
        return _unnamed_row(source, item, place)
    message = f'{source.path}, {place}: this is not an object; write rows as {{"text": ..., "label": ...}}'
    raise NotATable(message, source.path) if place == "item 1" else InputError(message)


def _bad_json(source: TableFile, error: Exception, line: int, is_line: bool) -> InputError:
    if isinstance(error, json.JSONDecodeError):
        return InputError(f"{source.path}, line {line if is_line else error.lineno}: {error.msg}; correct the JSON")
    if isinstance(error, RecursionError):
        return InputError(f"{source.path}, line {line}: the JSON is nested too deeply; give flat rows")
    return InputError(f"{source.path}, from line {line}: a number has too many digits; put it in quotes")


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

    content = parse_yaml(source.whole(16), source.path)
    if not isinstance(content, dict) or "nlu" not in content:
        raise NotATable(f"{source.path} has no `nlu` key; give Rasa's training examples, or their folder", source.path)
    for block in (block for block in content["nlu"] or () if "intent" in block):
        examples, place = block.get("examples", ""), f"intent {block['intent']!r}"
        if isinstance(examples, str):
            examples = [line.strip()[1:] for line in examples.split("\n") if line.strip().startswith("-")]
        for example in examples:
            text = example if isinstance(example, str) else example["text"]
            yield _unnamed_row(source, (_RASA_ENTITY.sub(r"\1", text), block["intent"]), place)


READERS = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt", ".train", ".valid", ".test"), read_delimited),
    **dict.fromkeys((".jsonl", ".ndjson", ".json", ".log"), read_json),
    **dict.fromkeys((".yml", ".yaml"), read_rasa),
    ".parquet": read_parquet,
    ".xlsx": read_workbook,
}


@contextmanager
def explaining(file: Path) -> Iterator[None]:
    """Turns whatever a parser raises into one line."""
    try:
        yield
    except InputError:
        raise
    except ModuleNotFoundError as error:  # calibrant-runtime leaves out the larger readers
        needed = str(error.name).partition(".")[0].replace("ruamel", "ruamel.yaml")
        raise InputError(f"reading {file} needs {needed}; install it, or save the table as .csv") from error
    except PermissionError as error:
        raise InputError(f"cannot read {file}; check its permissions") from error
    except Exception as error:  # on a damaged file, the parsers of zip, XML and Parquet raise errors of any kind
        # Not its message, which may quote a cell.
        cause, ending = type(error).__name__, FileName.of(file).format
        raise InputError(f"{file} is not readable as {ending} ({cause}); save it again") from error


def rows_of(source: TableFile) -> Iterator[Row]:
    if (reader := READERS.get(FileName.of(source.path).format)) is None:
        raise InputError(f"cannot tell the format of {source.path}; save it as one of {', '.join(READERS)}")
    return reader(source)

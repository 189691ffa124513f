"""Input past a stated limit gets one line, without being read through."""

import io
import random
import zipfile
from pathlib import Path
from types import SimpleNamespace

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from rapidfuzz.distance import OSA, Levenshtein

from calibrant.data import Reader
from calibrant.data.tables.own import OwnData
from calibrant.errors import InputError
from calibrant.files.columns import text_columns
from calibrant.files.table import read_table
from calibrant.noise import NOISES, rates
from calibrant.suites.loading import load_suite

SUITE = "datasets: travel\nmodels: a/b\n"
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))


def load(path):
    return OwnData("t", str(path)).load(Reader(None))


def edited_workbook(edit):
    book, saved, result = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    for row in (["text", "label"], ["a", "x"], ["b", "y"]):
        book.active.append(row)
    book.save(saved)
    with zipfile.ZipFile(saved) as before, zipfile.ZipFile(result, "w") as after:
        for name in before.namelist():
            after.writestr(name, edit(before.read(name)) if "sheet1" in name else before.read(name))
    return result.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{ALIASES}name: *a12", "aliases"),
        ("name: &a [*a]", "alias holds itself"),
        ("name: " + "[" * 3000 + "]" * 3000, "nested too deeply"),
        (f"{SUITE}split_seed: {'9' * 5000}", "not YAML text"),
        (f"{SUITE}name: !!float soon", "not YAML text"),
        (SUITE + "#" * 2**20, "over 1 MiB"),
        (f"{SUITE}methods: {{name: dac, grid_steps: 10000000000}}", "grid_steps from 2 to 10,000"),
        (f"{SUITE}training: {{name: sngp, random_features: 100000000}}", "16384"),
        (f"{SUITE}seeds: {list(range(1001))}", "at most 1000"),
        ("datasets: travel\nmodels: {id: a/b, epochs: 1000000000000}", "less than or equal to 10000"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_suite_past_a_limit(content, message, tmp_path):
    (tmp_path / "s.yaml").write_text(content)
    with pytest.raises(InputError, match=message):
        load_suite(str(tmp_path / "s.yaml"))


def test_dates_and_decimals_in_a_suite_keep_their_spelling(tmp_path):
    content = "name: 2026-13-45\ndatasets: {name: t, file: t.csv, out_of_scope: 1.10}\nmodels: a/b\noos_rate: 0.20"
    (tmp_path / "s.yaml").write_text(content)
    suite = load_suite(str(tmp_path / "s.yaml"))
    assert (suite.name, suite.datasets[0].out_of_scope, suite.oos_rate) == ("2026-13-45", ["1.10"], 0.2)
    assert type(suite.oos_rate) is float


PAST_A_LIMIT = {
    "far.xlsx": (lambda: edited_workbook(lambda xml: xml.replace(b'r="3"', b'r="2000000000"')), "rows past"),
    "cut.xlsx": (lambda: edited_workbook(lambda xml: xml[:-200]), "not readable as .xlsx"),
    "digits.jsonl": (lambda: b'{"text": "a", "label": ' + b"9" * 5000 + b"}", "too many digits"),
    "aliases.yml": (lambda: f"{ALIASES}nlu: *a12".encode(), "aliases"),
    "long.csv": (lambda: b"text,label\n" + b"a,b\n" * 10_000_001, "over 10,000,000 rows"),
    "wide.csv": (lambda: b"text,label\n" + b"," * 2**25 + b"\n", "line 2 has over"),
    "ids.csv": (lambda: b"text,label\n" + b"".join(b"a,%d\n" % i for i in range(31_000)) + b'"', "over 10,000 classes"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_table_past_a_limit(name, tmp_path):
    make, message = PAST_A_LIMIT[name]
    (tmp_path / name).write_bytes(make())
    with pytest.raises(InputError, match=message):
        load(tmp_path / name)


def test_parquet_is_refused_by_its_footer(tmp_path):
    pq.write_table(pa.table({"text": pa.nulls(10_000_001), "label": pa.nulls(10_000_001)}), tmp_path / "t.parquet")
    with pytest.raises(InputError, match="over 10,000,000 rows"):
        load(tmp_path / "t.parquet")


def test_line_breaks_in_cells_do_not_count_as_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("calibrant.data.tables.own.MOST_ROWS", 4)
    rows = b'"a\n\n""b""\nc",x\n"d\n\ne",y\n' * 2
    (tmp_path / "t.csv").write_bytes(b"text,label\n" + rows)
    assert load(tmp_path / "t.csv").label_names == ("x", "y")
    (tmp_path / "t.csv").write_bytes(b"text,label\n" + rows + b"too short\n")
    with pytest.raises(InputError, match="over 4 rows"):
        load(tmp_path / "t.csv")


@pytest.mark.parametrize(("noise", "max_words"), [("drop", None), ("drop", 10), ("punctuation", None)])
def test_a_long_texts_edit_rate_comes_from_short_pieces(noise, max_words, monkeypatch):
    generator = random.Random(0)
    clean = " ".join("".join(generator.choices("abcdefgh", k=generator.randint(1, 5))) for _ in range(10_000))
    (noisy,) = NOISES.get(noise).apply([clean], 3, 0, max_words)
    lengths = []
    spy = SimpleNamespace(distance=lambda *pair: lengths.extend(map(len, pair)) or OSA.distance(*pair))
    monkeypatch.setattr(rates, "OSA", spy)
    found = rates.edit_rates([clean], [noisy])
    assert found["character_edit_rate"] == pytest.approx(OSA.distance(clean, noisy) / len(clean), rel=0.01)
    assert found["word_edit_rate"] == pytest.approx(Levenshtein.distance(clean.split(), noisy.split()) / 1e4, rel=0.01)
    assert max(lengths) < 10_000


def test_one_huge_cell_is_refused_before_any_row_is_made(tmp_path):
    pool = pa.default_memory_pool()
    before = pool.total_bytes_allocated()
    with pytest.raises(InputError, match="a cell has over 1,000,000 characters"):
        next(read_table(Path(__file__).parents[1] / "data/vendors/one_huge_cell.parquet", text_columns(None)))
    assert pool.total_bytes_allocated() - before < 100 * 2**20


def test_a_workbooks_huge_cell_is_refused_before_it_is_parsed(tmp_path, monkeypatch):
    (tmp_path / "t.xlsx").write_bytes(edited_workbook(lambda xml: xml.replace(b"<row", b"x" * 18_000_000 + b"<row", 1)))
    monkeypatch.delattr(openpyxl, "load_workbook")
    with pytest.raises(InputError, match="a cell has over 1,000,000 characters"):
        load(tmp_path / "t.xlsx")

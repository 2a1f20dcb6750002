"""Files as people save them give the clean file's rows, or a message that names the place."""

import csv
import gzip
import re

import duckdb
import numpy as np
import openpyxl
import pytest
from tables import HEADER, PUBLIC, as_text, load, patients, save, scenario

from fedgd.data import fingerprint, load_federation
from fedgd.errors import InputError

ROWS = patients()
ROWS[4][2] = ""
KEYS = {"target": "outcome", "client_column": "site"}
CLEAN = as_text([HEADER, *ROWS])
LINES = CLEAN.splitlines(keepends=True)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def cells(change):
    return [[change(cell) for cell in row] for row in ROWS]


def with_cell(row, column, value, rows=ROWS):
    changed = [list(each) for each in (HEADER, *rows)]
    changed[row - 1][HEADER.index(column)] = value
    return changed


SAME = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": EUROPEAN,
    "quoted decimal commas": as_text([HEADER, *cells(lambda cell: str(cell).replace(".", ","))]),
    "byte-order mark": "\ufeff" + CLEAN,
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 7),
    "no last line end": CLEAN.rstrip(),
    "spaces": CLEAN.replace(",", " , "),
    "all quoted": as_text([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "blank rows": "".join(["\n", *LINES[:9], "\n  \n,,,,\n", *LINES[9:], "\n\n"]),
    "title": "Trial results, 2024\n\n" + CLEAN,
    "title after a mark": "\ufeff\r\nTrial\r\n \r\n" + CLEAN.replace("\n", "\r\n"),
    "padded title": "outcome;;;;\n;;;;\n" + EUROPEAN,
    "separator line": "sep=;\n" + EUROPEAN,
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "unnamed index": as_text([["", *HEADER], *([i, *row] for i, row in enumerate(ROWS))]),
    "header in capitals": LINES[0].upper() + "".join(LINES[1:]),
    "names in single quotes": as_text([[f"'{name}'" for name in HEADER], *ROWS]),
    "typographic minus": CLEAN.replace("-", "−"),
    "labels with a full stop": CLEAN.replace("yes", "yes.", 5),
    **{
        f"{mark} for missing": as_text(with_cell(6, "dose", mark))
        for mark in ("?", "NA", "n/a", "NaN", "null", " ")
    },
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return fingerprint(load(save(tmp_path_factory.mktemp("clean") / "t.csv", CLEAN), **KEYS))


def test_a_small_file_is_coded_as_by_hand(tmp_path):
    text = "a,kind,y\n0,x,no\n10,z,yes\n?,y,no\n2,,yes\n"
    ours = load(save(tmp_path / "t.csv", text), target="y", test_fraction=0.0, clients={"count": 1})
    expected = [[-1, -1, -1], [1, -1, 1], [-0.2, 1, -1], [-0.6, 0, 0]]
    assert ours.train.x == pytest.approx(np.array(expected))
    assert ours.train.y.tolist() == [0, 1, 0, 1]
    assert ours.facts.labels == ("no", "yes")
    assert "Filled 2 missing values, in 'a', 'kind'." in ours.notes


@pytest.mark.parametrize("form", SAME)
def test_a_messy_file_reads_like_the_clean_one(tmp_path, clean, form):
    assert fingerprint(load(save(tmp_path / "t.csv", SAME[form]), **KEYS)) == clean


@pytest.mark.parametrize("text", [CLEAN, EUROPEAN])
def test_a_file_without_a_header(tmp_path, clean, text):
    path = save(tmp_path / "t.data", text.partition("\n")[2])
    assert fingerprint(load(path, columns=HEADER, **KEYS)) == clean
    assert fingerprint(load(path, target="column5", client_column="column1")) == clean
    assert fingerprint(load(save(tmp_path / "t.csv", text), columns=HEADER, **KEYS)) == clean
    with pytest.raises(InputError, match=r"data\.columns.*column1 to column5"):
        load(path, **KEYS)
    with pytest.raises(InputError, match=r"has 5 columns, but data\.columns names 4"):
        load(path, columns=HEADER[1:], target="outcome")


def test_a_number_in_the_first_row_is_not_taken_for_a_name(tmp_path):
    with pytest.raises(InputError, match="no column '3'"):
        load(save(tmp_path / "t.csv", "0.5,7,3\n0.1,2,4\n"), target="3")
    assert len(load(save(tmp_path / "t.csv", "0,1\n0.5,7\n0.1,2\n"), target="1").train) == 2


def test_other_formats_and_names(tmp_path, clean):
    text = save(tmp_path / "it's [1] *.CSV", CLEAN)
    save(tmp_path / "it's 1 other.CSV", "not,this\n")
    zipped = save(tmp_path / "t.csv.gz", gzip.compress(CLEAN.encode()))
    spaced = save(tmp_path / "t.txt", as_text(with_cell(6, "dose", "?"), delimiter=" "))
    parquet = str(tmp_path / "t.parquet")
    duckdb.read_csv(zipped, dtype={"outcome": "VARCHAR"}).write_parquet(parquet)
    for path in (text, zipped, parquet):
        assert fingerprint(load(path, **KEYS)) == clean
    assert fingerprint(load(spaced, separator=" ", **KEYS)) == clean


def test_a_workbook(tmp_path, clean):
    book, path = openpyxl.Workbook(), str(tmp_path / "t.xlsx")
    book.active.append(["Read me first"])
    sheet = book.create_sheet("rows")
    for row in (["Trial"], [], HEADER, *ROWS[:5], [], *ROWS[5:]):
        sheet.append(row)
    book.save(path)
    assert fingerprint(load(path, **KEYS)) == clean
    book.copy_worksheet(sheet)["B5"] = "old"
    book.save(path)
    with pytest.raises(InputError, match=r"data\.sheet"):
        load(path, **KEYS)
    assert fingerprint(load(path, sheet="rows", **KEYS)) == clean
    with pytest.raises(InputError, match=r"t\.xlsx, row 5, column 'age': 'old'"):
        load(path, sheet="rows Copy", **KEYS)


def test_a_merged_cell_stands_for_each_of_its_rows(tmp_path):
    book, path = openpyxl.Workbook(), str(tmp_path / "t.xlsx")
    for row in (HEADER, *ROWS[::2], *ROWS[1::2]):
        book.active.append(row)
    book.active.merge_cells("A2:A31")
    book.save(path)
    assert load(path, test_fraction=0.0, **KEYS).facts.sizes.tolist() == [30, 30]


def test_one_client_a_file_with_columns_in_any_order(tmp_path, clean):
    folder = tmp_path / "sites [new]"
    folder.mkdir()
    north, south = ([row[1:] for row in [HEADER, *ROWS[i::2]]] for i in (0, 1))
    save(folder / "north.csv", north)
    save(folder / "south.csv", as_text([r[::-1] for r in south], delimiter=";").replace(".", ","))
    keys = {"target": "outcome", "test_fraction": 0.0}
    whole = load(save(tmp_path / "t.csv", CLEAN), client_column="site", **keys)
    for source in ("*.csv", ["south.csv", "north.csv"]):
        anchored = scenario(source, **keys).anchored(folder).anchored(tmp_path)
        parts = load_federation(anchored)
        assert parts.facts.clients == ("north", "south")
        if source == "*.csv":
            assert parts.train.x == pytest.approx(whole.train.x)
    save(folder / "west.csv", [row[1:] for row in north])
    with pytest.raises(InputError, match=r"west\.csv lacks the column 'age'"):
        load_federation(scenario("*.csv", **keys).anchored(folder))


def test_a_test_file_is_no_client_and_keeps_its_clients(tmp_path):
    save(tmp_path / "a.csv", [HEADER, *ROWS[:20]])
    save(tmp_path / "b.csv", [HEADER, *ROWS[20:50]])
    test = save(tmp_path / "test.csv", [HEADER, *ROWS[50:]])
    by_file = load(f"{tmp_path}/*.csv", test=test, target="outcome")
    assert by_file.facts.sizes.tolist() == [20, 30]
    assert (len(by_file.test), by_file.test_clients) == (10, None)
    assert load(f"{tmp_path}/*.csv", test=test, **KEYS).test_clients.tolist() == [0, 1] * 5


MANY = patients(3000)
REFUSED = {
    "empty": ("", "t.csv is empty"),
    "header only": (LINES[0], "t.csv has no rows"),
    "cut off": (CLEAN[:-12], "row 61 has 3 fields, but the table has 5"),
    "cut label": (CLEAN + "north,1,2,red,ye", "row 62, column 'outcome': 'ye' is only the start"),
    "long row": (CLEAN + "north,1,2,5,red,no\n", "row 62 has 6 fields"),
    "open quote": (as_text(with_cell(9, "outcome", "@")).replace("@", '"no'), "row 9: a quotation"),
    "word": ("Title\n\n" + as_text(with_cell(9, "age", "old")), "row 11, column 'age': 'old'"),
    "late word": (with_cell(2900, "age", "old", MANY), "row 2900, column 'age': 'old' is not"),
    "late code": (with_cell(2900, "age", "1_2", MANY), "row 2900, column 'age': '1_2' is not"),
    "late margin": (with_cell(2900, "age", "+-3", MANY), "row 2900, column 'age': '+-3' is not"),
    "infinity": (with_cell(50, "age", "inf"), "row 50, column 'age': 'inf'"),
    "thousands": (with_cell(3, "age", "1,234"), "row 3, column 'age': '1,234'"),
    "two marks": (EUROPEAN.replace(f";{ROWS[0][1]};", ";1.234;", 1), "data.decimal"),
    "points or thousands": ("site;a;outcome\nx;1.234;no\nx;900;yes\n", "data.decimal"),
    "case": (with_cell(7, "outcome", "Yes"), "row 7, column 'outcome': 'Yes' and 'yes' differ"),
    "client's case": (with_cell(2, "site", "NORTH"), "row 2, column 'site': 'NORTH' and 'north'"),
    "client's stop": (with_cell(4, "site", "north."), "row 4, column 'site': 'north.' and 'north'"),
    "totals": (CLEAN + "Total,3000,1,,\n", "row 62, column 'site': this looks like a row of"),
    "twins": (CLEAN.replace("dose", "age"), "2 columns called 'age'"),
    "misspelt": (CLEAN.replace("outcome", "outcomes"), "the nearest is 'outcomes'"),
    "latin-1": (CLEAN.replace("red", "rød").encode("latin-1"), "not UTF-8"),
    "late latin-1": (as_text(with_cell(2900, "colour", "ø", MANY)).encode("latin-1"), "not UTF-8"),
    "one class": (CLEAN.replace("yes", "no"), "only one class, 'no'"),
}


@pytest.mark.parametrize("form", REFUSED)
def test_what_is_wrong_or_ambiguous_is_named(tmp_path, form):
    content, message = REFUSED[form]
    with pytest.raises(InputError, match=re.escape(message)):
        load(save(tmp_path / "t.csv", content), **KEYS)


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "npz", "csv.gz"])
@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 cut", gzip.compress(CLEAN.encode())[:99]])
def test_a_damaged_file_is_named(tmp_path, suffix, content):
    with pytest.raises(InputError, match=f"t.{suffix}"):
        load(save(tmp_path / f"t.{suffix}", content), **KEYS)


def test_a_declared_decimal_mark_admits_thousands(tmp_path):
    keys = {"target": "y", "scale": "none", "test_fraction": 0.0, "clients": {"count": 1}}
    path = save(tmp_path / "t.csv", "a;y\n1.234;0\n1.234,5;1\n2 000;0\n7,5;1\n")
    assert load(path, decimal=",", **keys).train.x[:, 0].tolist() == [1234, 1234.5, 2000, 7.5]


def test_a_prime_makes_another_name(tmp_path):
    path = save(tmp_path / "t.csv", "x,x',y\n" + "1.5,20,A\n3.5,40,A'\n" * 3)
    ours = load(path, target="y", ignore=["x'"], clients={"count": 1})
    assert [feature["name"] for feature in ours.coding["features"]] == ["x"]
    assert ours.facts.labels == ("A", "A'")


def test_clients_that_differ_in_case_are_two_if_both_are_listed(tmp_path):
    path = save(tmp_path / "t.csv", "site,x,y\n" + "aB,1.5,0\nAb,2.5,1\n" * 3)
    keys = {"target": "y", "client_column": "site"}
    assert {*load(path, categories={"site": ["aB", "Ab"]}, **keys).facts.clients} == {"aB", "Ab"}
    with pytest.raises(InputError, match="list both"):
        load(path, categories={"site": ["aB"]}, **keys)


def test_names_stay_text_and_cells_may_hold_line_breaks(tmp_path):
    rows = [[site, "a\nb" if i % 2 else 'c,"', f"0{i % 2}"] for i, site in enumerate(["007", "NA"])]
    path = save(tmp_path / "t.csv", [["site", "kind", "y"], *rows * 3])
    ours = load(path, target="y", client_column="site")
    assert (ours.facts.clients, ours.facts.labels) == (("007", "NA"), ("00", "01"))
    assert ours.coding["features"][0]["levels"] == ["a\nb", 'c,"']


def test_a_missing_code_and_a_listed_level(tmp_path, clean):
    path = save(tmp_path / "t.csv", with_cell(6, "dose", -9))
    assert fingerprint(load(path, missing=[-9], **KEYS)) == clean
    path = save(tmp_path / "t.csv", CLEAN.replace("red", "NA"))
    listed = {**PUBLIC, "categories": {**PUBLIC["categories"], "colour": ["blue", "green", "NA"]}}
    expected = load(save(tmp_path / "u.csv", CLEAN), **PUBLIC)
    assert fingerprint(load(path, **listed)) == fingerprint(expected)


def test_a_wrong_path_gets_the_nearest(tmp_path):
    save(tmp_path / "patients.csv", CLEAN)
    with pytest.raises(InputError, match=r"nearest name is 'patients\.csv'"):
        load(str(tmp_path / "patient.csv"), **KEYS)
    with pytest.raises(InputError, match="nearest name is 'breast-cancer'"):
        load("brest-cancer")
    with pytest.raises(InputError, match=r"\*\.csv"):
        load(str(tmp_path), **KEYS)


def test_a_file_larger_than_memory_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr("fedgd.data.memory.total_memory", lambda: len(CLEAN))
    with pytest.raises(InputError, match=r"rows of t\.csv need about .* GB"):
        load(save(tmp_path / "t.csv", CLEAN), **KEYS)

"""Files and objects that could be read as something else."""

import duckdb
import numpy as np
import pandas as pd
import pytest
import torch

import fedgd
from fedgd.data import load_federation
from fedgd.data.cells import Notation
from fedgd.data.readers.delimited import _number
from fedgd.prediction import predictions

PUBLIC = {
    "ranges": {"a": [0, 100]},
    "categories": {"k": [1, 2]},
    "positive": [1],
    "ignore": ["note"],
}


def load(path, text, privacy=None, **data):
    path.write_bytes(text.encode())
    data = {"source": str(path), "target": "y", "test_fraction": 0.0, **data}
    scenario = {"data": data, "clients": {"count": 1}, "privacy": privacy}
    return load_federation(fedgd.load_scenario(scenario)).train


@pytest.mark.parametrize(
    ("separator", "odd"),
    [(",", '37.5,1.0,1.0,"1,2"'), (",", '"37,5",1.0,1.0,'), (";", "37,5;1,0;1;")],
)
def test_in_a_private_run_no_record_decides_how_another_is_read(separator, odd, tmp_path):
    rows = ["a,k,y,note", *(f"{i}.5,{1 + i % 2}.0,{i % 2}.0," for i in range(40)), "37.5,1.0,1.0,"]
    rows = [row.replace(",", separator) for row in rows]
    clean, changed = (
        load(tmp_path / "t.csv", "\n".join([*rows[:-1], last]), {"epsilon": 1.0}, **PUBLIC)
        for last in (rows[-1], odd)
    )
    assert clean.y.sum() == 21
    np.testing.assert_array_equal(changed.x, clean.x)
    np.testing.assert_array_equal(changed.y, clean.y)


def test_a_private_run_refuses_a_number_that_could_be_thousands(tmp_path):
    with pytest.raises(fedgd.InputError, match=r"row 3.*data\.decimal"):
        load(tmp_path / "t.csv", "a;k;y;note\n1,5;1;0;\n1.234;1;1;\n", {"epsilon": 1.0}, **PUBLIC)


def test_one_decimal_comma_does_not_turn_another_columns_numbers_into_words(tmp_path):
    rows = load(tmp_path / "t.csv", 'a,b,y\n1.5,"1,5",0\n2.5,2,1\n', scale="none")
    assert sorted(rows.x.tolist()) == [[1.5, 1.5], [2.5, 2]]


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("decimal", ".,")
def test_duckdb_reads_a_number_as_python_does_or_leaves_it(decimal, declared):
    marks, rng = Notation(decimal, declared), np.random.default_rng(0)
    cells = ["1.234", "1,234", " 1.234\t", "1.234,5", "0x10", "1e400", "infinity", "NA", "1d"]
    cells += ["".join(rng.choice([*"001239.,_e+-"], 1 + i % 6)) for i in range(3000)]
    query = f"SELECT {_number('cell', marks)} FROM unnest($1) t(cell)"
    found = np.array(duckdb.execute(query, [cells]).fetchall())[:, 0]
    read = ~np.isinf(found)
    assert read.mean() > 0.2
    np.testing.assert_array_equal(
        found[read], np.array([marks.value(c.strip()) for c in cells])[read]
    )


def test_an_ignored_column_does_not_choose_the_decimal_mark(tmp_path):
    rows = load(
        tmp_path / "t.csv", 'a,y,note\n1.5,0,"1,2"\n2.5,1,\n', ignore=["note"], scale="none"
    )
    assert sorted(rows.x[:, 0]) == [1.5, 2.5]


@pytest.mark.parametrize(
    ("text", "data", "message"),
    [
        ('a,n,y\n1,",0\n2,b,1\n3,",0\n4,b,1\n', {}, "row 2: a quotation mark swallows the next 2"),
        ("a,y\nu,no\nv,yes\na,y\nu,no\n", {}, "row 4 repeats the header"),
        ("a,b,y\n1,2,0\n1,5,2,,1\n", {}, "row 3 has 5 field"),
        ("a b y\n1 2 1\n1  2  0\n", {"separator": " "}, "row 3 has extra spaces"),
        ("a,y\r\n11,0\r22,1\r33,0\r", {}, "two kinds of line end"),
    ],
)
def test_rows_are_never_shifted_or_swallowed(text, data, message, tmp_path):
    with pytest.raises(fedgd.InputError, match=message):
        load(tmp_path / "t.csv", text, **data)


def test_a_cell_may_have_line_breaks(tmp_path):
    text = 'a,n,y\n1,"one, two\nthree\n\nfour",0\n2,b,1\n'
    assert len(load(tmp_path / "t.csv", text, ignore=["n"])) == 2


def train(source, **data):
    return fedgd.run({"data": {"source": source, **data}, "rounds": 20, "model": {"l2": 0.01}})


def test_odd_pairs_work_or_are_explained():
    frame = pd.DataFrame({"a": np.arange(40.0), "label": np.arange(40) // 20})
    assert len(train((frame[["a"]], frame[["label"]])).summary["clients"]["sizes"]) == 10
    for source in (
        (frame, np.eye(2)[frame.label]),
        (frame, np.array(1)),
        torch.utils.data.Dataset(),
    ):
        with pytest.raises(fedgd.InputError, match=r"one value for each row|__len__"):
            train(source)


def test_new_rows_of_another_form_are_refused_or_mentioned(tmp_path):
    rng, y = np.random.default_rng(0), np.arange(40) % 2
    x, images = rng.normal(size=(40, 2)), rng.integers(256, size=(40, 3, 3), dtype=np.uint8)
    run = train((x, y))
    with pytest.raises(fedgd.InputError, match="1 more column"):
        fedgd.predict(run, np.column_stack([y, x]))
    with pytest.raises(fedgd.InputError, match="0 to 255"):
        fedgd.predict(train((images, y)), images / 255)
    (tmp_path / "new.csv").write_text("x0,x1\n1,1\n,\n-1,1\n")
    assert "skipped 1 row" in predictions(run, str(tmp_path / "new.csv"), {}).notes[0]


def test_new_rows_have_their_own_decimal_mark_and_keep_long_ids(tmp_path):
    (tmp_path / "t.csv").write_text(
        "id;a;y\n" + "".join(f"{i};{i},5;{i // 20}\n" for i in range(40))
    )
    run = train(str(tmp_path / "t.csv"), target="y", decimal=",", ignore=["id"])
    (tmp_path / "new.csv").write_text("id,a\n1,1.125\n2,38.5\n")
    assert fedgd.predict(run, str(tmp_path / "new.csv")).tolist() == [0, 1]
    duckdb.sql(f"SELECT {10**17 + 1} AS id, 1.5 AS a").write_parquet(str(tmp_path / "new.parquet"))
    assert predictions(run, str(tmp_path / "new.parquet"), {}).marks["id"].at(0) == str(10**17 + 1)


@pytest.mark.slow
def test_a_file_that_is_read_in_parallel_keeps_each_rows_cells_together_and_in_order(tmp_path):
    count, note = 400_000, "x" * 200  # several of DuckDB's 32 MB buffers
    text = "a,note,y\n" + "".join(f"{i},{note},{'uvw'[i % 3]}\n" for i in range(count))
    rows = load(tmp_path / "t.csv", text, scale="none", ignore=["note"])
    np.testing.assert_array_equal(rows.x[:, 0], np.arange(count))
    np.testing.assert_array_equal(rows.y, np.arange(count) % 3)

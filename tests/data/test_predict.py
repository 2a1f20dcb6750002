import csv
import io
import shutil

import numpy as np
import pytest
import torch
from tables import HEADER, as_text, patients, save
from typer.testing import CliRunner

import fedgd
from fedgd import cli
from fedgd.data import load_federation
from fedgd.errors import InputError
from fedgd.prediction import predict

ROWS, NEW = patients(200), patients(50, seed=1)
TRUTH = np.array([row[4] for row in NEW])


def train(path, out=None, model=None, server=None, **data):
    tables = {"model": model or {"l2": 1e-3}, "server": server or {}}
    data = {"source": path, "target": "outcome", **data}
    return fedgd.run({"rounds": 100, "repeats": 1, "data": data, **tables}, out=out)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predict")
    test = save(folder / "test.csv", [HEADER, *NEW])
    return train(
        save(folder / "t.csv", [HEADER, *ROWS]), folder / "run", test=test, ignore=["site"]
    )


def test_predictions_are_the_modules_on_the_runs_own_coding(run, tmp_path):
    coded = load_federation(run.scenario).test.x
    expected = np.where(run.model(torch.tensor(coded).float())[:, 0] > 0, "yes", "no").tolist()
    assert np.mean(expected == TRUTH) == run.summary["final"]["test_accuracy"] > 0.9
    unlabelled = as_text([row[3:0:-1] for row in (HEADER, *NEW)], delimiter=";")
    for rows in ([HEADER, *NEW], unlabelled.replace(".", ",")):
        path = save(tmp_path / "new.csv", rows)
        assert predict(run, path).tolist() == predict(run.folder, path).tolist() == expected
    one = save(tmp_path / "one.csv", [HEADER, NEW[7]])
    assert predict(run, one).tolist() == [expected[7]]


def test_the_command_keeps_ids_as_inert_text_and_reports_odd_cells(run, tmp_path):
    rows = [["007", 79, 3, "mauve"], ["=1+1", 21, "?", "red"]]
    arguments = ["predict", str(run.folder), save(tmp_path / "new.csv", [HEADER[:4], *rows])]
    said = CliRunner().invoke(cli.build(), arguments)
    expected = [["site", "prediction"], ["007", "yes"], ["'=1+1", "no"]]
    assert list(csv.reader(io.StringIO(said.stdout))) == expected
    assert "no known category" in said.stderr
    out = tmp_path / "out.csv"
    CliRunner().invoke(cli.build(), [*arguments, "--out", str(out)])
    assert out.read_text() == said.stdout
    again = CliRunner().invoke(cli.build(), [*arguments, "--out", str(out)])
    assert "exists already" in str(again.exception)


@pytest.mark.parametrize("keys", [{"target": "column1"}, {"target": "y", "columns": list("yab")}])
def test_regression_answers_in_the_targets_units_without_a_header(tmp_path, keys):
    x = np.random.default_rng(0).uniform(size=(100, 2))
    rows = np.c_[1000 + x @ [50, -20], x]
    path = save(tmp_path / "t.csv", rows.tolist())
    result = train(path, model={"l2": 0.0}, test_fraction=0.0, **keys)
    for new in (path, save(tmp_path / "new.csv", x.tolist())):
        assert predict(result, new) == pytest.approx(rows[:, 0], abs=1e-2)


def test_arrays_get_their_own_kind_of_label():
    x = np.random.default_rng(0).normal(size=(90, 3))
    y = 10 * x.argmax(axis=1) - 10
    found = predict(train((x, y), target=None), x)
    assert found.dtype == np.int64
    assert np.mean(found == y) > 0.85


def test_a_missing_column_or_a_damaged_folder_is_named(run, tmp_path):
    with pytest.raises(InputError, match="no column 'dose'"):
        predict(run, save(tmp_path / "new.csv", "age,colour\n1,red\n"))
    new = save(tmp_path / "new.csv", [HEADER, *NEW])
    for name in ("coding.json", "model.safetensors", "summary.json"):
        copy = shutil.copytree(run.folder, tmp_path / name)
        (copy / name).write_text("{]")
        with pytest.raises(InputError, match=name):
            predict(copy, new)


def test_a_network_predicts_from_its_folder_but_its_code_must_be_named_again(tmp_path):
    marker, code = tmp_path / "ran", tmp_path / "net.py"
    code.write_text(
        f"import pathlib, torch\npathlib.Path({str(marker)!r}).touch()\n"
        "def build(shape, outputs):\n    return torch.nn.Linear(shape[0], outputs)\n"
    )
    path, new = (save(tmp_path / f"{len(r)}.csv", [HEADER, *r]) for r in (ROWS, NEW))
    own = {"model.name": f"{code}:build"}
    for name, again in (("mlp", {}), (own["model.name"], own)):
        out = tmp_path / f"run-{len(again)}"
        result = train(path, out, {"name": name}, {"step": 0.5}, test=new)
        accuracy = np.mean(predict(out, new, again) == TRUTH)
        assert accuracy == result.summary["final"]["test_accuracy"] > 0.85
    marker.unlink()
    with pytest.raises(InputError, match="never runs code"):
        predict(out, new)
    assert not marker.exists()

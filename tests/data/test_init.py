import math
import tomllib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tables import HEADER, PRIVATE, as_text, patients, save
from test_arbitrary import seeded, tables
from typer.testing import CliRunner

from fedgd import cli
from fedgd.data import fingerprint, load_federation
from fedgd.data.template import init
from fedgd.errors import InputError
from fedgd.scenario.files import load_scenario

ROWS = patients()


@pytest.fixture
def messy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [
        [1000 + 7 * i, f"name {i}", "test" if i % 5 == 0 else "train", *row]
        for i, row in enumerate(ROWS)
    ]
    rows[1][5], rows[2][-1] = "?", ""
    return save(tmp_path / "trial.csv", [["PatientID", "name", "part", *HEADER], *rows])


def test_the_command_writes_what_it_assumed_and_never_overwrites(messy, tmp_path):
    said = CliRunner().invoke(cli.build(), ["init", "trial.csv", "--target", "outcome"]).output
    text = (tmp_path / "trial.toml").read_text()
    for words in ("'PatientID'", "'name'", "1 missing", "Dropped 1", "2 classes", "'site' names"):
        assert words in said
        assert words in text
    data = tomllib.loads(text)["data"]
    assert (data["source"], data["split_column"]) == ("trial.csv", "part")
    assert data["ignore"] == ["PatientID", "name"]
    assert data["categories"]["colour"] == ["blue", "green", "red"]
    low, high = data["ranges"]["age"]
    ages = [row[1] for i, row in enumerate(ROWS) if i % 5 and i != 2]
    assert min(ages) - 1 <= low <= min(ages) <= max(ages) <= high <= max(ages) + 1
    with pytest.raises(InputError, match="exists already"):
        init(messy, "outcome", "trial.toml")
    assert (tmp_path / "trial.toml").read_text() == text


def test_privacy_is_refused_until_the_draft_is_confirmed(messy, tmp_path):
    out = tmp_path / "elsewhere" / "s.toml"
    init(messy, "outcome", out)
    plain = load_federation(load_scenario(out))
    text, _, privacy = out.read_text().partition("# [privacy]")
    text += "[privacy]" + privacy.replace("\n# ", "\n")
    out.write_text(text)
    with pytest.raises(InputError, match="drafted"):
        load_federation(load_scenario(out))
    out.write_text(text.replace("drafted = true", "drafted = false"))
    assert load_scenario(out).privacy.epsilon == 1
    assert fingerprint(load_federation(load_scenario(out))) == fingerprint(plain)


def test_files_without_a_header_as_clients(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for site, rows in (("a", ROWS[:25]), ("b", ROWS[25:])):
        save(tmp_path / f"{site}.data", [row[1:] for row in rows])
    options = ["--columns", "age, dose,colour,y", "--target", "colour", "--positive", "red,blue"]
    for out, data in (("1.toml", ["*.data"]), ("2.toml", ["a.data", "b.data"])):
        CliRunner().invoke(cli.build(), ["init", *data, *options, "--out", out])
        facts = load_federation(load_scenario(out)).facts
        assert (facts.clients, facts.labels) == (("a", "b"), ("green", "blue or red"))


@pytest.mark.parametrize(
    ("values", "is_id"),
    [
        (np.arange(200), True),
        (np.r_[530_000 + 3 * np.arange(100), 5_280_000 + 5 * np.arange(100)], True),
        (np.random.default_rng(0).integers(10**5, 10**6, 200), False),
        (np.random.default_rng(0).integers(18, 90, 200), False),
    ],
)
def test_serial_numbers_are_ids_but_prices_and_ages_are_not(values, is_id):
    table = {"a": values, "b": np.linspace(0, 1, 200), "y": np.linspace(0, 7, 200)}
    drafted = init(table, "y")
    assert drafted.data.ignore == (("a",) if is_id else ())
    assert drafted.model.name == "least-squares"
    assert tomllib.loads(str(drafted))["data"]["ranges"]["b"] == [0, 1]


@pytest.mark.slow
@seeded
@given(tables(), st.text(min_size=1, max_size=4).filter(lambda name: name.strip() not in "ayc*"))
def test_whatever_is_drafted_loads_with_and_without_privacy(tmp_path, rows, name):
    rows[0][1], out = name, tmp_path / "s.toml"
    out.unlink(missing_ok=True)
    try:
        drafted = init(save(tmp_path / "t.csv", as_text(rows, lineterminator="\r\n")), "y", out)
    except InputError:
        assert not out.exists()
        return
    assert load_scenario(out).model_dump() == drafted.model_dump()
    private = load_scenario(out, {"privacy": PRIVATE, "data.drafted": False})
    federation = load_federation(private)
    assert fingerprint(federation) == fingerprint(load_federation(drafted))
    assert federation.facts.row_norm < math.inf

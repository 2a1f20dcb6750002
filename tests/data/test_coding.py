import itertools
import math
import re

import numpy as np
import pytest
from tables import HEADER, PRIVATE, PUBLIC, load, patients, public_part, save, scenario

from fedgd.data import fingerprint, load_federation
from fedgd.data.nodes import load_node, load_server
from fedgd.errors import InputError
from fedgd.scenario import Scenario

ROWS = patients()
WHOLE = {"test_fraction": 0.0, "clients": {"count": 1}}


def columns(rows=ROWS):
    return {name: np.array(cells) for name, cells in zip(HEADER, zip(*rows), strict=True)}  # noqa: B905


@pytest.mark.parametrize("partition", [None, "dirichlet", "shards"])
@pytest.mark.parametrize("scale", ["auto", "unit-rows", "none"])
def test_one_record_changes_nothing_public_and_no_other_row(tmp_path, partition, scale):
    keys = {**PUBLIC, "privacy": PRIVATE, "scale": scale}
    if partition:
        keys |= {"client_column": None, "ignore": ["site"], "clients": {"partition": partition}}

    def rows(federation):
        return [sorted(map(tuple, part.x.tolist())) for part in (federation.train, federation.test)]

    before = load(save(tmp_path / "t.csv", [HEADER, *ROWS]), **keys)
    flipped = "no" if ROWS[0][4] == "yes" else "yes"
    for record in (["north", 1e300, "?", "mauve", flipped], ["north", "", -7.5, "", flipped]):
        after = load(save(tmp_path / "t.csv", [HEADER, record, *ROWS[1:]]), **keys)
        assert public_part(after) == public_part(before)
        pairs = zip(rows(after), rows(before), strict=True)
        assert sum(len(set(a) - set(b)) for a, b in pairs) == 1


def test_without_privacy_the_same_record_is_reported(tmp_path):
    path = save(tmp_path / "t.csv", [HEADER, ["north", 1e300, "?", "mauve", "no"], *ROWS[1:]])
    assert load(path, **PUBLIC).notes == (
        "Filled 1 missing value, in 'dose'.",
        "Clamped 1 value to the range, in 'age'.",
        "Took 1 value of no known category for missing, in 'colour'.",
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ranges": {}}, "data.ranges or data.categories for 'age', 'dose'"),
        ({"categories": {"colour": ["red", "blue"]}}, "the target 'outcome'"),
        ({"drafted": True}, "data.drafted = false"),
        ({"ranges": {"agee": [0, 1]}}, "the nearest is 'age'"),
        ({"ignore": ["dosee"]}, "the nearest is 'dose'"),
        ({"positive": ["yess"]}, "the nearest is 'yes'"),
        ({"categories": {"colour": ["red"], "outcome": ["no", "si"]}}, "not one of the labels"),
        ({"clients": {"count": 5}}, "name 2 clients"),
        ({"clients": {"partition": "shards"}}, "no rows to deal"),
    ],
)
@pytest.mark.parametrize("epsilon", [1.0, math.inf])
def test_a_private_run_names_what_it_lacks(change, message, epsilon):
    with pytest.raises(InputError, match=re.escape(message)):
        load(columns(), privacy={"epsilon": epsilon}, **{**PUBLIC, **change})


def test_a_row_without_a_target_is_dropped_aloud_but_not_in_private():
    table = columns([*ROWS, ["north", 30, 1.0, "red", "?"]])
    plain = load(table, **PUBLIC)
    assert len(plain.train) + len(plain.test) == 60
    assert "Dropped 1 row with no 'outcome'; the first: data.source, row 61." in plain.notes
    with pytest.raises(InputError, match=r"row 61.*data\.unlabelled"):
        load(table, privacy=PRIVATE, **PUBLIC)
    allowed = load(table, privacy=PRIVATE, unlabelled="drop", **PUBLIC)
    assert fingerprint(allowed) == fingerprint(plain)


@pytest.mark.parametrize("scale", ["auto", "unit-rows", "none"])
@pytest.mark.parametrize("count", [1, 2, 4, 5, 30])
def test_the_public_bounds_are_met_and_never_passed(scale, count):
    grid = itertools.product([-1e9, 0.3, np.nan, 1e9], [-1e9, 1e9], range(count + 1), [-99, 99])
    table = dict(zip("abky", np.array(list(grid)).T, strict=True))
    ranges = {"a": [0.1, 0.7], "b": [-3, 2], "y": [-20, 10]}
    keys = {"ranges": ranges, "categories": {"k": list(range(count))}, "scale": scale}
    ours = load(table, privacy=PRIVATE, **keys, **WHOLE)
    longest = np.linalg.norm(ours.train.x, axis=1).max()
    assert longest == pytest.approx(ours.facts.row_norm, rel=1e-13)
    assert np.abs(ours.train.y).max() == ours.facts.target_bound == (20 if scale == "none" else 1)
    assert longest <= 1 or scale != "unit-rows"


def test_unscaled_numbers_have_no_public_bound():
    table = {"a": np.array([3.0, -4.0]), "y": np.array([0.5, -7.0])}
    keys = {"scale": "none", "model": "least-squares", **WHOLE}
    private, plain = load(table, privacy=PRIVATE, **keys).facts, load(table, **keys).facts
    assert (private.row_norm, private.target_bound) == (math.inf, math.inf)
    assert (plain.row_norm, plain.target_bound) == (4, 7)


@pytest.mark.parametrize("count", [2, 3, 5, 9])
def test_with_an_intercept_each_level_can_have_its_own_score(count):
    table = {"k": np.arange(count), "y": np.arange(count) % 2}
    x = load(table, categories={"k": list(range(count))}, **WHOLE).train.x
    assert np.linalg.matrix_rank(np.c_[x, np.ones(count)]) == count


@pytest.mark.parametrize(
    ("keys", "width"),
    [({}, 4), ({"scale": "none"}, 2), ({"ranges": {"kind": [1, 4]}}, 2), ({"model": "mlp"}, 2)],
)
def test_a_few_recurring_whole_values_are_codes_unless_said_otherwise(keys, width):
    table = {"kind": 1 + np.arange(60) % 4, "count": np.arange(60) % 7, "y": np.arange(60) % 2}
    ours = load(table, **keys)
    assert ours.facts.shape == (width,)
    assert any("categories: 'kind'" in note for note in ours.notes) == (width == 4)


def test_constant_and_huge_columns():
    table = {"same": np.full(3, 7), "huge": np.array([-1.7e308, 0, 1.7e308]), "y": np.arange(3) % 2}
    assert load(table, **WHOLE).train.x.tolist() == [[0, -1], [0, 0], [0, 1]]
    with pytest.raises(InputError, match="row 1, column 'huge'"):
        load(table, scale="none", **WHOLE)


def test_scaling_comes_from_training_rows_and_test_targets_stay_whole():
    split = np.array(["train", "Train", "test"])
    table = {"a": np.array([0.0, 2, 9]), "y": np.array([0.5, 1.5, 3]), "split": split}
    ours = load(table, split_column="split")
    assert (ours.train.x.tolist(), ours.train.y.tolist()) in (
        ([[-1], [1]], [-1, 1]),
        ([[1], [-1]], [1, -1]),
    )
    assert (ours.test.x.tolist(), ours.test.y.tolist()) == ([[1]], [4])


@pytest.mark.parametrize(
    ("y", "model", "labels"),
    [
        ([10, 2, 1] * 20, None, ("1", "2", "10")),
        ([1, -1] * 30, "hinge", ("-1", "1")),
        ([True, False] * 30, None, ("0", "1")),
        ([10, 2, 1] * 20, "huber", None),
        (np.linspace(0, 1, 60), None, None),
        (np.arange(60) ** 2, None, None),
        (np.arange(300) % 100, None, tuple(map(str, range(100)))),
    ],
)
def test_the_task_follows_the_model_or_else_the_target(y, model, labels):
    assert load((np.arange(len(y)), np.array(y)), model=model).facts.labels == labels


def test_the_task_follows_a_networks_loss():
    rows = {"source": (np.arange(60), np.arange(60) % 3)}
    regression = Scenario(data=rows, model={"name": "mlp", "loss": "L1Loss"})
    assert load_federation(regression).facts.labels is None


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"target": "colour", "model": "logistic"}, "data.positive"),
        ({"target": "colour", "model": "huber"}, "holds labels"),
        ({"target": "dose", "model": "softmax"}, "too many for classes"),
        ({"target": "outcome", "positive": ["yes", "no"]}, "leaves one class"),
    ],
)
def test_a_model_that_does_not_fit_the_target(keys, message):
    with pytest.raises(InputError, match=message):
        load(columns(), **keys)


def test_a_label_that_only_test_rows_have():
    test = columns([["north", 30, 1.0, "red", "maybe"]])
    ours = load(columns(), test=test, target="outcome")
    assert ours.facts.labels == ("maybe", "no", "yes")
    assert any("Only test rows have the label 'maybe'" in note for note in ours.notes)


def test_ids_dates_and_empty_columns_are_left_out_aloud():
    extra = {
        "name": np.array([f"p{i}" for i in range(60)]),
        "seen": np.array(["2024-03-01", "2024-03-02"] * 30),
        "void": np.full(60, np.nan),
    }
    ours = load(columns() | extra, target="outcome")
    assert fingerprint(ours) == fingerprint(load(columns(), target="outcome"))
    assert [note.split("'")[1] for note in ours.notes if "Left out" in note] == list(extra)


@pytest.mark.parametrize("privacy", [None, PRIVATE])
def test_nodes_and_a_server_agree_with_the_pooled_rows(tmp_path, privacy):
    test = save(tmp_path / "test.csv", [HEADER, *patients(9, seed=1)])
    pooled = load(save(tmp_path / "t.csv", [HEADER, *ROWS]), test=test, privacy=PRIVATE, **PUBLIC)
    remote = scenario("elsewhere.csv", test=test, privacy=privacy, **PUBLIC)
    paths = {
        "north": save(tmp_path / "north.csv", [HEADER, *ROWS[::2]]),
        "south": save(tmp_path / "south.csv", [row[::-1] for row in (HEADER, *ROWS[1::2])]),
    }
    nodes = [load_node(remote, name, path) for name, path in paths.items()]
    assert np.array_equal(np.vstack([node.train.x for node in nodes]), pooled.train.x)
    assert np.array_equal(np.hstack([node.train.y for node in nodes]), pooled.train.y)
    sizes = {"north": 30, "south": 30}
    server = load_server(remote, sizes)
    assert np.array_equal(server.test.x, pooled.test.x)
    assert len(server.train) == 0
    blind = load_server(scenario("elsewhere.csv", privacy=privacy, **PUBLIC), sizes)
    assert public_part(blind) == public_part(server) == public_part(pooled)
    with pytest.raises(InputError, match="'age', 'dose'"):
        load_node(scenario("x", **{**PUBLIC, "ranges": {}}), "north", paths["north"])

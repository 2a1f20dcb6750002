import subprocess
import sys

import numpy as np
import pytest
from tables import PRIVATE, load

from fedgd.data import fingerprint
from fedgd.errors import InputError
from fedgd.scenario.built_in import BUILT_IN

TABLES = [name for name in BUILT_IN if name != "quadratic"]


@pytest.mark.parametrize("name", TABLES)
def test_rows_names_and_labels_are_scikit_learns(name):
    from sklearn import datasets

    loader = getattr(datasets, f"load_{name.replace('-', '_')}")
    truth = loader(scaled=False) if name == "diabetes" else loader()
    ours = load(name, scale="none", test_fraction=0.0, clients={"count": 1})
    assert np.array_equal(ours.train.x, truth.data)
    assert np.array_equal(ours.train.y, truth.target)
    assert [feature["name"] for feature in ours.coding["features"]] == list(truth.feature_names)
    if name != "diabetes":
        assert ours.facts.labels == tuple(map(str, truth.target_names))
    assert ours.facts.public
    assert ours.credit


@pytest.mark.parametrize("scale", ["auto", "unit-rows"])
@pytest.mark.parametrize("name", TABLES)
def test_privacy_changes_the_bounds_but_not_the_rows(name, scale):
    plain, private = load(name, scale=scale), load(name, scale=scale, privacy=PRIVATE)
    assert fingerprint(plain) == fingerprint(private)
    longest = np.linalg.norm(plain.train.x, axis=1).max()
    assert plain.facts.row_norm == pytest.approx(longest, rel=1e-12)
    width = plain.facts.shape[0]
    assert private.facts.row_norm == pytest.approx(1 if scale == "unit-rows" else width**0.5)
    assert longest <= private.facts.row_norm


def test_a_scenario_may_override_a_range_or_merge_classes():
    wine = load("wine", ranges={"alcohol": [0, 100]}, positive=["class_1"], ignore=["ash"])
    assert wine.train.x[:, 0] == pytest.approx(13 / 50 - 1, abs=0.05)
    assert wine.facts.shape == (12,)
    assert wine.facts.labels == ("class_0 or class_2", "class_1")
    assert wine.train.y.sum() + wine.test.y.sum() == 71


def test_underscores_name_the_same_table():
    assert fingerprint(load("breast_cancer")) == fingerprint(load("breast-cancer"))


@pytest.mark.parametrize(("start", "error"), [(3.0, [3**0.5] * 3), ((1.0, -2.0, 0.0), [1, -2, 0])])
def test_the_quadratic_has_the_stated_hessian_and_optimum(start, error):
    bowl = load("quadratic", dimension=3, condition=100.0, start=start, clients={"count": 4})
    assert bowl.facts.sizes.tolist() == [3] * 4
    for x, y in zip(np.split(bowl.train.x, 4), np.split(bowl.train.y, 4), strict=True):
        assert x.T @ x / 3 == pytest.approx(np.diag([1, 0.1, 0.01]))
        assert x @ -np.array(error) == pytest.approx(y)
    assert not bowl.facts.intercept
    assert len(bowl.test) == 0


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"start": (1.0, 2.0)}, "data.dimension is 10"),
        ({"condition": 0.5}, "at least 1"),
        ({"dimension": 10**7}, "GB"),
    ],
)
def test_an_impossible_quadratic_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        load("quadratic", **keys)


def test_a_built_in_table_loads_no_heavy_library():
    code = (
        "import sys; from fedgd.data import load_federation; from fedgd.scenario import Scenario;"
        "load_federation(Scenario(data={'source': 'wine'}));"
        "print(*{'sklearn', 'pandas', 'duckdb', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""

"""Public files as people get them. They are not part of the project: put them in ../shared/data."""

from pathlib import Path

import numpy as np
import pytest
from tables import load

DATA = Path(__file__).parents[3] / "shared" / "data"
FASHION = Path("/usr/share/datasets/fashion-mnist")
HEART = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal num"
ADULT = (
    "age workclass fnlwgt education years marital occupation relationship race sex gain loss"
    " hours country income"
)
needs_files = pytest.mark.skipif(not DATA.is_dir(), reason="the public files are absent")


def accuracy(federation):
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(tol=1e-3).fit(federation.train.x, federation.train.y)
    return model.score(federation.test.x, federation.test.y)


@needs_files
def test_the_hospitals_with_their_published_split():
    keys = {"target": "disease", "client_column": "hospital", "split_column": "split"}
    ours = load(DATA / "heart/flamby-split.csv", **keys)
    assert ours.facts.sizes.tolist() == [199, 172, 30, 85]
    assert np.bincount(ours.test_clients).tolist() == [104, 89, 16, 45]
    assert accuracy(ours) > 0.78


@needs_files
def test_the_four_raw_hospital_files():
    keys = {"columns": HEART.split(), "target": "num", "positive": [1, 2, 3, 4]}
    ours = load(DATA / "heart/processed.*.data", test_fraction=0.0, **keys)
    assert ours.facts.sizes.tolist() == [303, 294, 123, 200]
    assert ours.train.y.sum() == 509


@needs_files
def test_adult_by_country():
    keys = {"columns": ADULT.split(), "target": "income", "client_column": "country"}
    ours = load(DATA / "tables/adult-train.csv", test=DATA / "tables/adult-test.csv", **keys)
    assert (ours.facts.sizes.min(), ours.facts.sizes.max()) == (1, 29_170)
    assert (len(ours.train), len(ours.test), ours.test.y.sum()) == (32_561, 16_281, 3846)
    assert accuracy(ours) > 0.845


@needs_files
def test_horse_colic_and_abalone():
    colic = load(DATA / "tables/horse-colic.csv", target="column24")
    assert (len(colic.train), len(colic.test), colic.facts.labels) == (240, 60, ("1", "2"))
    abalone = load(DATA / "tables/abalone.csv", target="column9")
    assert (len(abalone.train) + len(abalone.test), abalone.facts.labels) == (4177, None)


@pytest.mark.slow
@pytest.mark.skipif(not FASHION.is_dir(), reason="Debian's dataset-fashion-mnist is absent")
def test_fashion_mnist():
    ours = load(FASHION)
    assert (ours.train.x.shape, len(ours.test)) == ((60_000, 1, 28, 28), 10_000)
    assert np.bincount(ours.train.y).tolist() == [6000] * 10
    assert ours.train.x.mean(dtype=float) == pytest.approx(0.2860, abs=1e-4)

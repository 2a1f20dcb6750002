"""Small problems with known answers, built past the data readers."""

import math
from pathlib import Path

import numpy as np
import pytest

from fedgd.data.federation import Facts, Federation, Rows
from fedgd.models import build_model
from fedgd.planning import make_plan
from fedgd.scenario.files import load_scenario
from fedgd.simulation import local_grid
from fedgd.training import Training

HOSPITALS = Path(__file__).parents[2] / "shared/data/heart/flamby-split.csv"
needs_hospitals = pytest.mark.skipif(not HOSPITALS.exists(), reason="the hospitals' file is absent")


def federation(x, y, sizes=None, classes=0, intercept=False):
    x, y = np.array(x, float), np.array(y, np.int64 if classes else float)
    sizes = np.array([len(y)] if sizes is None else sizes)
    facts = Facts(
        shape=x.shape[1:],
        labels=tuple(map(str, range(classes))) or None,
        row_norm=float(np.linalg.norm(x, axis=1).max()),
        target_bound=math.inf if classes else float(np.abs(y).max()),
        clients=tuple(map(str, range(len(sizes)))),
        sizes=sizes,
        intercept=intercept,
    )
    return Federation(facts, Rows(x, y), Rows(x[:0], y[:0]))


def random_federation(sizes, features=3, classes=2, seed=0):
    """Clients whose rows differ in their means, so that a wrong weight shows as a bias."""
    rng, rows = np.random.default_rng(seed), sum(sizes)
    x = rng.normal(size=(rows, features)) + np.repeat(
        rng.normal(size=(len(sizes), features)), sizes, 0
    )
    y = rng.integers(classes, size=rows) if classes else rng.normal(size=rows)
    return federation(x / np.linalg.norm(x, axis=1).max(), y, sizes, classes)


def plan_for(data, settings):
    scenario = load_scenario({"data": {"source": "rows"}, "seed": 0}, settings)
    return make_plan(scenario, data.facts, build_model(scenario, data.facts), data.train)


def train(data, settings, plan=None):
    training = Training(plan or plan_for(data, settings), data, None)
    return training, training.run(lambda stack: local_grid(data, stack))


def toy():
    x = [[1, 0], [0, 1], [-1, 0], [0.6, 0.8], [0, -1], [-0.6, 0.8]]
    return federation(x, [1, 1, 0, 0, 0, 1], classes=2, intercept=True)


def assert_mean(samples, expected, errors=4.5):
    """From both sides."""
    samples = np.asarray(samples, float)
    error = samples.std(axis=0, ddof=1) / math.sqrt(len(samples))
    np.testing.assert_array_less(np.abs(samples.mean(axis=0) - expected), errors * error + 1e-6)

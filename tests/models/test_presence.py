"""In a secret sample, one client's presence moves the sum by its own message and no more."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binom

from fedgd.gradient.batches import Batches
from fedgd.gradient.cohorts import ABSENT
from fedgd.node.block import Block
from fedgd.node.tiers import Tiers
from fedgd.randomness import Randomness, Stream
from fedgd.rounds.stack import Stack
from fedgd.scenario.files import load_scenario
from fedgd.simulation import prepare

CLIP = 0.01
STEPS = {"local_steps": 2, "local_step_size": 0.1}
EPOCH = {"local_epochs": 1, "local_step_size": 0.1}


@pytest.fixture(autouse=True)
def unshuffled(monkeypatch):
    """So that the others have the same batches with the client and without."""
    monkeypatch.setattr(
        Stream, "shuffles", lambda _, sizes: np.concatenate([*map(np.arange, sizes)])
    )


@pytest.fixture(params=[0, 10**12], ids=["tiers apart", "one tier"])
def clips_moved(request):
    def moved(other, rows, count=30, repeats=1, classes=2, **clients):
        """In the first repeat, as a client of so many rows joins `count` others in the last."""
        data = {"source": [*[other] * count, client_of(rows)], "scale": "none"}
        data |= {"test_fraction": 0.0, "categories": {"y": range(classes)}}
        privacy = {"unit": "client", "trust": "central", "noise_multiplier": 0.0, "clip": CLIP}
        values = {"data": data, "model": {"name": "mlp", "hidden": [50]}, "privacy": privacy}
        values |= {"clients": clients | {"per_round": 20, "sampling": "poisson"}}
        values |= {"server": {"step": 0.1}, "repeats": repeats, "rounds": 2, "seed": 0}
        plan, federation = prepare(load_scenario(values))
        plan.model.flops_per_call = request.param
        block = Block(Stack([plan]), federation.train, range(count + 1), Randomness(0))
        w = np.tile(plan.model.start(), (repeats, 1))
        members = np.tile([*range(count), ABSENT], (repeats, 1))
        without = block.answer(1, w, members)[0]
        members[-1, -1] = count
        shift = np.linalg.norm(block.answer(1, w, members)[0] - without)
        return shift / (CLIP * plan.estimator.cohorts.weights[count])

    return moved


def client_of(rows):
    return np.random.default_rng(rows).uniform(-1, 1, (rows, 40)), np.arange(rows) % 2


ONE = pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    "clients", [{}, STEPS, EPOCH | {"batch": 8}], ids=["once", "steps", "epoch"]
)
@pytest.mark.parametrize(("rows", "cell"), [(5, 1e20), (10, 1e20), (10, 1e15)])
@pytest.mark.parametrize("label", [0, 1])
def test_it_does_not_decide_whether_those_with_a_huge_cell_count(
    clips_moved, clients, rows, cell, label
):
    x, y = client_of(rows)
    x[0, 0], y[0] = cell, label
    assert clips_moved((x, y), 48, **clients) == ONE


@pytest.mark.parametrize("clients", [STEPS, EPOCH | {"batch": 2, "local_epochs": 2}], ids=len)
def test_nor_what_is_left_of_terms_that_cancel(clips_moved, clients):
    x, y = client_of(2)
    x[:, 0] = 1e10
    assert clips_moved((x, y), 30, classes=10, **clients) == ONE


def test_nor_how_far_a_thousand_others_are_clipped(clips_moved):
    """They hold each row under both labels, so their terms partly cancel."""
    x, y = client_of(20)
    x[1::2] = x[::2]
    assert clips_moved((x, y), 30, count=1000) == ONE


@pytest.mark.parametrize("label", [0, 1])
def test_nor_anything_in_another_repeat(clips_moved, label):
    x, y = client_of(8)
    x[0, 0], y[0] = 1e15, label
    assert clips_moved((x, y), 48, repeats=2, **EPOCH, batch=8) < 1e-3


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 50), min_size=1, max_size=30), st.integers(0, 99), st.integers(1, 4))
def test_every_client_keeps_its_place_in_a_tier_that_holds_it(sizes, spare, runs):
    sizes, first, rng = np.array(sizes), 7, np.random.default_rng(spare)
    rows, steps = np.minimum(sizes, 10), -(-sizes // 10)
    tiers = Tiers.of(sizes, rows, steps, spare)
    assert (tiers.rows >= rows).all()
    assert (tiers.steps >= steps).all()
    assert np.bincount(tiers.number, tiers.rows - rows).max() <= spare
    drawn = rng.random((runs, len(sizes))) < 0.5
    members = np.where(drawn, first + np.argsort(-sizes, kind="stable"), ABSENT)
    aligned, units = tiers.align(members, first)
    assert (np.diff(units.number) >= 0).all()
    for before, after in zip(members, aligned, strict=True):
        there = after != ABSENT
        assert after[there].tolist() == before[before != ABSENT].tolist()
        for name in ("number", "rows", "steps"):
            assert (getattr(units, name)[there] == getattr(tiers, name)[after[there] - first]).all()


@pytest.mark.parametrize("batch", [1, 10, 1000])
def test_a_poisson_batch_all_but_never_outgrows_its_tier(batch):
    batches = Batches(np.array([1, 5, 30, 2000, 10**6]), batch, "poisson")
    assert binom.sf(batches.longest, batches.sizes, batches.rates).max() < 1e-15
    assert batches.longest.max() < 30 + 5 * batch

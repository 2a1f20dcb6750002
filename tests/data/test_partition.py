import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tables import load

from fedgd.data import fingerprint
from fedgd.data.partition import deal, hold_out
from fedgd.errors import InputError
from fedgd.scenario import Clients

PARTITIONS = ["iid", "dirichlet", "shards", "quantity"]
DIGITS = np.arange(20_000) % 10


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    st.sampled_from(PARTITIONS),
    st.integers(1, 40),
    st.integers(0, 200),
    st.sampled_from([1e-30, 1e-3, 0.5, 100.0, 1e30]),
    st.sampled_from([None, 2, 7]),
    st.integers(0, 100),
)
def test_every_row_is_dealt_and_sizes_ignore_the_labels(kind, count, extra, alpha, classes, seed):
    clients = Clients(count=count, partition=kind, alpha=alpha)
    labels = np.random.default_rng(seed).integers(classes or 1000, size=count + extra)
    sizes = np.bincount(deal(labels, classes, clients, seed), minlength=count)
    assert len(sizes) == count
    assert sizes.min() >= 1
    assert np.array_equal(sizes, np.bincount(deal(0 * labels, classes, clients, seed)))


@pytest.mark.parametrize("kind", PARTITIONS)
def test_rows_keep_their_labels_and_the_seed_fixes_the_deal(kind):
    def rows(federation):
        parts = [np.c_[part.x, part.y] for part in (federation.train, federation.test)]
        return sorted(np.vstack(parts).tolist())

    clients = {"partition": kind, "count": 7}
    dealt = load("wine", clients=clients)
    assert rows(dealt) == rows(load("wine", test_fraction=0.0, clients={"count": 1}))
    assert fingerprint(dealt) == fingerprint(load("wine", clients=clients))
    assert fingerprint(dealt) != fingerprint(load("wine", clients=clients, seed=1))


def held(**keys):
    counts = np.zeros((50, 10))
    np.add.at(counts, (deal(DIGITS, 10, Clients(count=50, **keys), 0), DIGITS), 1)
    return counts


@pytest.mark.parametrize("alpha", [0.1, 1.0, 10.0])
def test_dirichlet_shares_have_the_distributions_second_moment(alpha):
    shares = held(partition="dirichlet", alpha=alpha) / 2000
    assert (shares**2).sum(axis=0).mean() == pytest.approx((alpha + 1) / (50 * alpha + 1), rel=0.2)


def test_shards_give_each_client_few_labels_and_iid_gives_it_all():
    assert (held(partition="shards") > 0).sum(axis=1).max() == 2
    assert held().min() > 15
    assert set(held().sum(axis=1)) == {400}


def test_quantity_skews_sizes_and_not_labels():
    counts = held(partition="quantity")
    sizes = counts.sum(axis=1)
    assert sizes.max() > 50 * sizes.min()
    assert counts[sizes.argmax()] / sizes.max() == pytest.approx(0.1, abs=0.03)


def test_the_split_leaves_every_client_a_training_row():
    owners = np.array([0, 1, 2, 2, *[3] * 96])
    test = hold_out(100, 0.9, 0, owners)
    assert test.sum() == 90
    assert set(owners[~test]) == {0, 1, 2, 3}


def test_more_clients_than_rows_are_refused():
    with pytest.raises(InputError, match="only 142 training rows"):
        load("wine", clients={"count": 143})

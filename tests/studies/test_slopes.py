"""Measured rates against theory, on f(w) ≈ h|w − w*|, where the convex bound is nearly tight."""

import numpy as np
import pytest

import fedgd
from fedgd.privacy.accounting import gaussian_tau

VALLEY = {
    "rounds": 3000,
    "repeats": 40,
    "seed": 1,
    "observe_every": 0,
    "data": {"source": "quadratic", "dimension": 1, "start": 1.0},
    "clients": {"count": 1},
    "model": {"name": "huber", "threshold": 1e-4},
    "server": {"radius": 2.0},
}


def gaps(over, fixed):
    """The mean gap over the rounds, which the bound is on. The averaged model's is lower still."""
    table = fedgd.sweep(VALLEY, over, fixed)
    assert (table["verdict"] != "violated").all()
    return table.groupby(list(over))["measured"].mean()


def slope(x, y):
    return np.polyfit(np.log(x), np.log(y), 1)[0]


def test_under_noise_the_gap_falls_as_one_over_root_t():
    found = gaps({"rounds": [100, 400, 1600]}, {"noise.scale": 1e-4})
    assert slope(found.index, found) == pytest.approx(-0.5, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("clients", [4, 9])
def test_local_noise_costs_root_n_times_central_and_distributed_costs_nothing(clients):
    trusts = {"privacy.trust": ["local", "distributed", "central"]}
    found = gaps(trusts, {"clients.count": clients, "privacy.epsilon": {4: 30, 9: 11}[clients]})
    assert found["local"] / found["central"] == pytest.approx(clients**0.5, rel=0.2)
    assert found["distributed"] == pytest.approx(found["central"], rel=0.2)


@pytest.mark.slow
def test_the_floor_falls_as_one_over_epsilon_and_more_rounds_do_not_lower_it():
    central = {"clients.count": 30, "privacy.trust": "central", "repeats": 200}
    found = gaps({"privacy.epsilon": [0.5, 1, 2]}, central)
    taus = [gaussian_tau(epsilon, 1e-5) for epsilon in found.index]
    assert slope(taus, found) == pytest.approx(-1, abs=0.12)
    assert slope(found.index, found) == pytest.approx(-1, abs=0.2)  # τ grows as about ε^0.9
    fewer = gaps({"rounds": [1000]}, central | {"privacy.epsilon": 1})
    assert fewer[1000] == pytest.approx(found[1], rel=0.2)

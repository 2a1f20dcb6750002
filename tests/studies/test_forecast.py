"""The forecast of `fedgd plan`, against closed forms and real runs."""

import numpy as np
import pytest

import fedgd

BASE = {"rounds": 100, "repeats": 40, "seed": 1, "observe_every": 0, "data": {}}
SQUARES = {"data.source": "diabetes"}
LOGISTIC = {"data.source": "breast-cancer", "model.l2": 0.01}
FREE = {"server.radius": float("inf")}


def forecast(keys):
    return fedgd.plan(BASE, keys)["forecast"]


def ratio(keys):
    return forecast(keys)["gap"] / fedgd.sweep(BASE, {"seed": [1]}, keys)["gap"].mean()


def test_it_is_exact_on_a_quadratic_with_additive_noise():
    d, step, scale, clients = 5, 1.5, 0.2, 10  # past 1/M, so the last iterate is saved
    keys = {"data.source": "quadratic", "data.dimension": d, "noise.scale": scale, "rounds": 7}
    h = np.geomspace(1, 0.1, d)
    decay = (1 - step * h) ** 14
    floor = step**2 * scale**2 / clients / (1 - (1 - step * h) ** 2)
    expected = h @ (decay / d + floor * (1 - decay)) / 2
    assert forecast(keys | {"server.step": step})["gap"] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    "keys",
    [
        {"noise.scale": 0.3},
        {"noise.scale": 0.3, "server.schedule": "1/sqrt(t)", "noise.kind": "laplace"},
        {"clients.batch": 1, "clients.count": 1, "server.step": 0.2} | FREE,
        {"clients.per_round": 2, "clients.partition": "quantity", "server.step": 0.3} | FREE,
        {"noise.kind": "rand-k", "server.step": 0.5} | FREE,
        {"privacy.epsilon": 50.0, "privacy.clip": 20.0, "server.step": 0.1} | FREE,
    ],
)
def test_least_squares_is_within_a_quarter(keys):
    assert ratio(SQUARES | keys) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize(
    "keys",
    [
        {"rounds": 10},
        {"noise.scale": 0.3},
        {"clients.batch": 2},
        {"privacy.epsilon": 1.0} | FREE,
        {"privacy.epsilon": 4.0, "privacy.trust": "central", "data.scale": "unit-rows"},
        {"data.source": "wine", "noise.scale": 0.3},
    ],
)
def test_logistic_is_within_a_factor_of_two(keys):
    assert 0.5 < ratio(LOGISTIC | keys) < 2


@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ({"privacy.epsilon": 1.0, "privacy.clip": 0.5}, "the clip acts"),
        ({"server.radius": 0.5}, "the projection acts"),
        ({"noise.scale": 5.0, "server.step": 0.2, "server.radius": 4.0}, "projection would act"),
        ({"model.name": "hinge"}, "kink"),
        ({"model.name": "sigmoid"}, "not convex"),
        ({"server.optimizer": "adam"}, "adam"),
        ({"model.l2": 0.0, "server.step": 0.1} | FREE, "no minimiser"),
        ({"server.step": 30.0}, "stable limit"),
    ],
)
def test_elsewhere_it_gives_no_figure_and_says_why(keys, why):
    found = forecast(LOGISTIC | keys)
    assert found["gap"] is None
    assert why in found["reason"]


@pytest.mark.parametrize("clip", ["unbiased", "accurate"])
def test_a_private_plan_reads_a_users_rows_only_when_asked(tmp_path, clip):
    path, plans, asked = tmp_path / "rows.csv", [], []
    data = {"source": str(path), "target": "y", "test_fraction": 0.0}
    data |= {"ranges": {"x": [0, 9]}, "categories": {"y": [0, 1]}}
    scenario = {"rounds": "auto", "data": data, "model": {"l2": 0.1}, "clients": {"count": 2}}
    rows = "".join(f"{i % 10},{int(i % 10 + i % 3 > 5)}\n" for i in range(200))
    for first in ("0,0", "90,1"):
        path.write_text(f"x,y\n{first}\n{rows}")
        plans.append(fedgd.plan(scenario, {"privacy.epsilon": 2.0, "privacy.clip": clip}))
        asked.append(fedgd.plan(scenario, {"privacy.epsilon": 2.0}, forecast=True)["forecast"])
    assert plans[0] == plans[1]
    assert "--forecast" in plans[0]["forecast"]["reason"]
    assert asked[0]["observed"]
    assert asked[0]["gap"] != asked[1]["gap"]

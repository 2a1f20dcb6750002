"""A stack of plans gives what each plan gives alone."""

import numpy as np
import pytest

from fedgd import load_scenario
from fedgd.data import load_federation
from fedgd.errors import DivergenceError
from fedgd.rounds.stack import MAX_RUNS, stackable
from fedgd.studies import batch
from fedgd.studies.sweeping import Planner

BASE = {"rounds": 20, "repeats": 2, "seed": 1, "data": {"source": "wine"}, "clients": {"count": 4}}
PRIVATE = {"privacy.epsilon": 1.0}
SILENT = {"privacy.epsilon": float("inf")}
LOCAL = {"clients.local_steps": 3, "clients.local_step_size": 0.1}


def planned(shared, varied):
    scenarios = [load_scenario(BASE, shared | keys) for keys in varied]
    planner = Planner(load_federation(scenarios[0]))
    return planner.federation, [planner.plan(scenario) for scenario in scenarios]


def outcomes(federation, plans):
    (found,) = batch.Batcher(federation).outcomes(dict(enumerate(plans)))
    return [found[index] for index in range(len(plans))]


@pytest.mark.parametrize(
    ("shared", "varied"),
    [
        ({}, [{"server.step": 0.1, "model.l2": 0.1}, {"server.step": 0.3, "server.radius": 0.5}]),
        ({"model.l2": 0.1}, [{"server.schedule": "1/t"}, {"server.schedule": "constant"}]),
        (SILENT | {"server.step": 0.2}, [{"privacy.clip": 0.1}, {"privacy.clip": 2.0}]),
        (SILENT | {"privacy.unit": "client"}, [{"privacy.clip": 0.05}, {"privacy.clip": 0.5}]),
        ({"server.optimizer": "adam"}, [{"server.step": 0.01}, {"server.step": 0.1}]),
        (LOCAL, [{"model.l2": 0.3}, {"clients.local_step_size": 0.3, "clients.proximal": 1.0}]),
        ({"model.name": "mlp", "model.hidden": [4]}, [{"server.step": 0.1}, {"server.step": 0.3}]),
    ],
)
def test_without_noise_each_plan_reaches_the_model_that_it_reaches_alone(shared, varied):
    federation, plans = planned(shared, varied)
    together = outcomes(federation, plans)
    assert not np.allclose(together[0].models, together[1].models, atol=1e-3)
    for plan, stacked in zip(plans, together, strict=True):
        (alone,) = outcomes(federation, [plan])
        np.testing.assert_allclose(stacked.models, alone.models, atol=1e-5)
        assert stacked.summary(False)["guarantee"] == pytest.approx(
            alone.summary(False)["guarantee"]
        )


@pytest.mark.parametrize(
    "shared",
    [
        {},
        {"privacy.trust": "central"},
        {"privacy.trust": "distributed"},
        {"privacy.mechanism": "laplace"},
        {"privacy.unit": "client", "clients.per_round": 2},
        LOCAL,
    ],
)
def test_each_plan_gets_its_own_amount_of_noise(shared):
    fixed = {"rounds": 3, "repeats": 100, "server.step": 0.01, "server.radius": float("inf")}
    varied = [
        {"privacy.noise_multiplier": 30.0, "privacy.clip": 1.0},
        {"privacy.noise_multiplier": 200.0, "privacy.clip": 0.5},
    ]
    federation, plans = planned(shared | fixed, varied)
    spreads = [outcome.models.var(axis=0).mean() for outcome in outcomes(federation, plans)]
    alone = [outcomes(federation, [plan])[0].models.var(axis=0).mean() for plan in plans]
    assert spreads == pytest.approx(alone, rel=0.15)
    assert spreads[1] / spreads[0] == pytest.approx((100 / 30) ** 2, rel=0.15)


@pytest.mark.parametrize(
    "change",
    [
        {"rounds": 21},
        {"repeats": 3},
        {"seed": 2},
        {"clients.per_round": 2},
        {"clients.dropout": 0.1},
        {"clients.batch": 8},
        {"clients.weights": "equal"},
        LOCAL,
        {"privacy.unit": "client", "clients.weights": "rows"},
        {"privacy.trust": "central"},
        {"privacy.trust": "distributed"},
        {"privacy.mechanism": "laplace"},
        SILENT,
        {"noise.kind": "qsgd"},
        {"server.optimizer": "momentum"},
        {"model.intercept": False},
    ],
)
def test_plans_that_differ_in_more_than_numbers_do_not_stack(change):
    numbers = {"privacy.epsilon": 2.0, "privacy.clip": 0.5, "model.l2": 0.1, "server.radius": 3.0}
    _, plans = planned(PRIVATE, [{}, change, numbers])
    assert stackable(plans) == [[0, 2], [1]]


def test_a_stack_has_a_bounded_number_of_runs():
    _, plans = planned(PRIVATE | {"repeats": MAX_RUNS // 2}, [{}] * 5)
    assert stackable(plans) == [[0, 1], [2, 3], [4]]


def test_a_plan_that_diverges_loses_no_other():
    bowl = {"data.source": "quadratic", "rounds": 60}
    federation, plans = planned(bowl, [{"server.step": step} for step in (0.5, 50.0, 1.0)])
    first, diverged, last = outcomes(federation, plans)
    assert isinstance(diverged, DivergenceError)
    assert "from 50" in str(diverged)
    np.testing.assert_allclose(first.models, outcomes(federation, plans[:1])[0].models)
    np.testing.assert_allclose(last.models, outcomes(federation, plans[2:])[0].models)


def test_a_stack_that_exhausts_memory_runs_in_halves(monkeypatch):
    real = batch.descend

    def cramped(descent, *rest):
        if descent.stack.runs > 2 or descent.stack.first.problem.step == 0.3:
            raise MemoryError
        real(descent, *rest)

    monkeypatch.setattr(batch, "descend", cramped)
    found = outcomes(*planned({}, [{"server.step": step} for step in (0.1, 0.2, 0.3)]))
    assert [outcome.descent.round for outcome in found[:2]] == [20, 20]
    assert "MemoryError" in str(found[2])

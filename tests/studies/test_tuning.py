"""The automatic settings. benchmarks/tuning.py compares them with a grid."""

import math

import pytest

import fedgd
from fedgd.simulation import prepare
from fedgd.theory import tuning

AUTO = {
    "rounds": "auto",
    "seed": 1,
    "observe_every": 0,
    "data": {"source": "breast-cancer"},
    "clients": {"count": 5},
    "privacy": {"epsilon": 1.0},
}
ROWS, TAU = 455, 0.2680511232
BY_CLIENT = {"privacy.unit": "client"}


def planned(keys):
    return prepare(fedgd.load_scenario(AUTO, keys))[0]


@pytest.mark.parametrize(
    ("keys", "units"),
    [
        ({}, ROWS / math.sqrt(5)),
        ({"privacy.trust": "central"}, ROWS),
        ({"privacy.trust": "distributed"}, ROWS),
        (BY_CLIENT | {"privacy.trust": "central"}, 5),
        (BY_CLIENT, math.sqrt(5) / 2),
    ],
)
def test_the_horizon_is_tau_times_the_effective_number_of_units(keys, units):
    plan = planned(keys)
    assert tuning.horizon(plan.estimator, plan.rounds) == pytest.approx(units * TAU, rel=1e-3)
    assert plan.rounds == pytest.approx(max(6 * units * TAU, 10), abs=1)


@pytest.mark.parametrize(
    "keys",
    [
        {"model.name": "hinge"},
        {"model.l2": 5.0},
        {"data.source": "diabetes"},
        {"data.source": "diabetes", "model.name": "huber"},
        {"clients.per_round": 2},
        BY_CLIENT | {"privacy.mechanism": "duchi"},
        {"privacy.epsilon": math.inf},
    ],
)
def test_unbiased_settings_keep_the_guarantee_and_the_budget(keys):
    plan = planned(keys)
    assert plan.guarantee is not None
    assert plan.privacy.epsilon <= plan.scenario.privacy.epsilon
    assert plan.problem.step * plan.problem.l2 <= 1


@pytest.mark.parametrize(
    ("keys", "score", "clip"),
    [
        ({}, "test_accuracy", "accurate"),
        ({}, "test_accuracy", "unbiased"),
        pytest.param({"model.name": "hinge"}, "test_accuracy", "accurate", marks=pytest.mark.slow),
        ({"data.source": "diabetes"}, "test_r2", "accurate"),
    ],
)
def test_no_step_ten_times_longer_or_shorter_is_much_better(keys, score, clip):
    keys = keys | {"privacy.clip": clip, "repeats": 40}
    step = planned(keys).problem.step
    table = fedgd.sweep(AUTO, {"server.step": [step / 10, step, step * 10]}, keys)
    means = table.groupby("server.step")[score].mean()
    assert means[step] > means.max() - 0.02


def test_an_unbiased_plan_names_the_other_choice():
    from fedgd.reporting.findings import notes

    assert any('"accurate"' in note for note in notes(fedgd.plan(AUTO)))

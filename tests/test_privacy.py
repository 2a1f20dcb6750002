"""The noise that is added is the noise that is accounted for, and nothing leaks around it."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import (
    HOSPITALS,
    assert_mean,
    federation,
    needs_hospitals,
    plan_for,
    random_federation,
    train,
)

import fedgd
from fedgd.node.block import Block
from fedgd.observer.bias import Probe
from fedgd.privacy.accounting import Release, epsilon
from fedgd.privacy.mechanism import choose_delta
from fedgd.randomness import Randomness
from fedgd.reporting.findings import upward
from fedgd.rounds.stack import Stack
from fedgd.scenario import Privacy

SIZES = np.array([10, 20, 30, 40])
BASE = {"privacy.noise_multiplier": 3.0, "privacy.clip": 0.5, "server.step": 0.1, "rounds": 20}
CLIENT = {"privacy.unit": "client"}
CENTRAL, SHARED = {"privacy.trust": "central"}, {"privacy.trust": "distributed"}
HALF = {"clients.per_round": 2}


def silent():
    """Rows whose gradients are all 0."""
    data = federation(np.zeros((100, 2)), np.zeros(100), SIZES, classes=2)
    return replace(data, facts=replace(data.facts, row_norm=1.0))


# The deviation of each coordinate of g is worked out by hand, for z = 3 and c = 0.5.
@pytest.mark.parametrize(
    ("settings", "deviation", "release"),
    [
        ({}, 1.5 * 2 / 100, Release("gaussian", 3)),
        ({"clients.batch": 5}, 1.5 / 5 * math.sqrt(0.3), Release("gaussian", 3, 0.5)),
        ({"privacy.mechanism": "laplace"}, 1.5 * 2 * 2 / 100, Release("laplace", 3)),
        (CENTRAL, 1.5 / 100, Release("gaussian", 3)),
        (CENTRAL | {"clients.batch": 5}, 1.5 * 0.4 / 5, Release("gaussian", 3, 5 / 40)),
        (SHARED, 1.5 / 100, Release("gaussian", 3)),
        (SHARED | {"privacy.min_clients": 2}, 1.5 / 100 * math.sqrt(2), Release("gaussian", 3)),
        (CLIENT, 3 / 2, Release("gaussian", 3)),
        (CLIENT | {"clients.batch": 5}, 3 / 2, Release("gaussian", 3)),
        (CLIENT | CENTRAL, 1.5 / 4, Release("gaussian", 3)),
        (CLIENT | CENTRAL | HALF, 1.5 / 2, Release("gaussian", 3, 0.5)),
        (CLIENT | CENTRAL | HALF | {"clients.dropout": 0.5}, 1.5, Release("gaussian", 3, 0.5)),
        (
            CLIENT | CENTRAL | HALF | {"clients.sampling": "fixed"},
            3 / 2,
            Release("gaussian", 3, 0.5, 4),
        ),
        (CLIENT | CENTRAL | {"clients.weights": "rows"}, 1.5 * 0.4, Release("gaussian", 3)),
        (CLIENT | SHARED, 1.5 / 4, Release("gaussian", 3)),
    ],
)
def test_each_mechanism_adds_the_noise_that_its_account_assumes(settings, deviation, release):
    plan = plan_for(silent(), BASE | settings)
    drawn = Probe(plan, silent().train).gradients(np.zeros(2), 20_000)
    assert_mean(drawn**2, deviation**2)
    assert plan.privacy.epsilon == pytest.approx(epsilon(release, 20, 1e-5))


def test_the_client_rate_never_amplifies_a_record():
    data = random_federation([100] * 10)
    settings = BASE | {"privacy.noise_multiplier": 1.0, "clients.batch": 10, "clients.per_round": 1}
    training, result = train(data, settings | {"rounds": 300, "privacy.trust": "central"})
    busiest = max(result.summary["clients"]["rounds_taken"])
    assert 30 < busiest <= training.plan.privacy.cap
    spent = result.summary["privacy"]
    assert spent["epsilon"] == pytest.approx(epsilon(Release("gaussian", 1, 0.1), busiest, 1e-5))
    for taken, own in zip(
        result.summary["clients"]["rounds_taken"], spent["by_client"], strict=True
    ):
        assert own >= epsilon(Release("gaussian", 1, 0.1), taken, 1e-5) - 1e-3
    assert result.columns["epsilon"][-1] == spent["epsilon"]
    assert (np.diff(result.columns["epsilon"]) >= 0).all()


def test_replacing_a_client_doubles_the_sensitivity():
    plan = plan_for(silent(), BASE | CLIENT | {"privacy.noise_multiplier": 0.5, "rounds": 1})
    assert plan.estimator.stages[0].scales == pytest.approx(0.5)  # the noise equals the clip
    assert plan.privacy.epsilon == pytest.approx(9.997256146)


def test_every_local_step_counts_for_a_record():
    local = {"clients.local_steps": 5, "clients.local_step_size": 0.1}
    spent = plan_for(silent(), BASE | local).privacy.epsilon
    assert spent == pytest.approx(epsilon(Release("gaussian", 3), 100, 1e-5))


@pytest.mark.parametrize(
    "settings", [{}, {"clients.batch": 5}, HALF, CLIENT | {"privacy.mechanism": "duchi"}]
)
def test_a_target_is_spent_and_not_passed(settings):
    settings = {"privacy.epsilon": 1.0, "rounds": 30} | settings
    training, result = train(random_federation(SIZES), settings)
    assert 0.995 < training.plan.privacy.epsilon <= 1
    assert result.summary["privacy"]["epsilon"] <= training.plan.privacy.epsilon
    assert result.summary["unbiasedness"]["verdict"] == "no bias detected"
    assert result.summary["clipping"]["share"] == 0
    assert result.summary["guarantee"]["verdict"] == "holds"


def test_with_noise_and_a_budget_the_run_stops_before_passing_it():
    summary = train(silent(), BASE | {"privacy.epsilon": 5.0, "rounds": 100})[1].summary
    rounds = summary["rounds"]
    assert summary["privacy"]["epsilon"] <= 5 < epsilon(Release("gaussian", 3), rounds + 1, 1e-5)
    with pytest.raises(fedgd.BudgetError, match="one round"):
        plan_for(silent(), BASE | {"privacy.epsilon": 0.5})


def test_a_run_ends_before_a_client_passes_its_cap():
    plan = plan_for(silent(), BASE | HALF | {"repeats": 5})
    training, result = train(silent(), None, replace(plan, privacy=replace(plan.privacy, cap=3)))
    assert training.descent.participation.max() == 3
    assert result.summary["rounds"] < 20
    assert result.summary["privacy"]["epsilon"] == pytest.approx(
        epsilon(Release("gaussian", 3), 3, 1e-5)
    )


def test_empty_rounds_and_empty_batches_get_noise_and_count():
    rare = {"clients.per_round": 1, "clients.dropout": 0.9, "repeats": 1}
    result = train(silent(), BASE | CLIENT | CENTRAL | rare)[1]
    assert (result.columns["clients"] == 0).any()
    assert (result.columns["second_moment"] > 0).all()
    assert result.summary["privacy"]["epsilon"] == pytest.approx(
        epsilon(Release("gaussian", 3, 0.25), 20, 1e-5)
    )
    alone = federation(np.zeros((50, 2)), np.zeros(50), classes=2)
    result = train(alone, BASE | {"clients.batch": 1, "repeats": 1})[1]
    assert (result.columns["second_moment"] > 0).all()


@pytest.mark.parametrize("unit", ["record", "client"])
@pytest.mark.parametrize("classes", [0, 3])
@pytest.mark.parametrize("extra", [{}, {"privacy.mechanism": "laplace"}])
@pytest.mark.parametrize("poison", [math.nan, math.inf, 3e38])
def test_what_is_not_finite_never_passes_the_clip(unit, classes, extra, poison):
    data = random_federation([1, 1], classes=classes)
    settings = BASE | extra | {"privacy.noise_multiplier": 0.0, "privacy.unit": unit, "repeats": 1}
    plan = plan_for(data, settings)
    block = Block(Stack([plan]), data.train, range(2), Randomness(0))
    w = np.full((1, plan.model.size), poison) * (-1) ** np.arange(plan.model.size)
    assert np.linalg.norm(block.answer(1, w, None)) <= 0.5 * (1 + 1e-6)


@pytest.mark.parametrize("unit", ["record", "client"])
def test_a_zero_gradient_clips_to_zero_and_zero_noise_has_no_epsilon(unit):
    result = train(silent(), BASE | {"privacy.noise_multiplier": 0.0, "privacy.unit": unit})[1]
    assert not result.model.weight.any()
    assert result.summary["privacy"]["epsilon"] is None
    assert "no finite ε" in result.summary["privacy"]["statement"][0]


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        (CENTRAL | {"privacy.mechanism": "laplace"}, 'privacy.trust = "local"'),
        ({"privacy.mechanism": "duchi"}, 'privacy.unit = "client"'),
        (SHARED | {"noise.kind": "rand-k"}, "sensitivity"),
        ({"clients.batching": "fixed"}, '"poisson"'),
        (CENTRAL | {"clients.local_steps": 2, "clients.local_step_size": 0.1}, "local steps"),
        ({"privacy.delta": 0.01}, "too large for 100 records"),
        (CLIENT | {"privacy.delta": 0.2}, "too large for 4 clients"),
        (SHARED | HALF | {"privacy.min_clients": 4}, "called off"),
        ({"privacy.noise_multiplier": math.nan}, "noise_multiplier"),
    ],
)
def test_what_cannot_be_accounted_for_is_refused(settings, remedy):
    with pytest.raises(fedgd.InputError, match=remedy):
        plan_for(silent(), BASE | settings)


def test_one_changed_record_leaves_the_plan_the_same(tmp_path):
    data = {"source": str(tmp_path / "rows.csv"), "target": "y", "ranges": {"x": [0, 10]}}
    data["categories"] = {"kind": ["a", "b"], "y": ["no", "yes"]}
    scenario = {"data": data, "privacy": {"epsilon": 1.0}, "rounds": "auto", "model": {"l2": 0.01}}
    plans = []
    for odd in ("3,a,no", "1e9,other,yes", ",,no"):
        rows = [f"{i % 9},{'ab'[i % 2]},{('no', 'yes')[i % 3 > 0]}" for i in range(60)]
        (tmp_path / "rows.csv").write_text("\n".join(["x,kind,y", odd, *rows]))
        plans.append(fedgd.plan(scenario))
    assert plans[0] == plans[1] == plans[2]


def test_the_default_run_is_private_unbiased_informative_and_accurate(tmp_path):
    result = fedgd.run(None, {"seed": 0}, out=tmp_path)
    summary = result.summary
    assert summary["privacy"]["epsilon"] <= 3
    assert (summary["guarantee"]["verdict"], summary["guarantee"]["informative"]) == ("holds", True)
    assert summary["final"]["test_accuracy"] > summary["final"]["commonest_class"] + 0.2
    said = " ".join(summary["privacy"]["statement"])
    assert "only simulates ε" in said
    assert "other 9 are outside ε" in said
    assert "guarantee" in summary["privacy"]["outside_epsilon"]
    assert "outside epsilon: second_moment objective" in (tmp_path / "rounds.csv").read_text()
    assert "outside ε" in (tmp_path / "report.html").read_text()


def test_an_unseeded_private_run_keeps_no_seed_and_cannot_be_repeated(tmp_path):
    torch.manual_seed(0)
    first = fedgd.run(None, {"rounds": 3}, out=tmp_path)
    torch.manual_seed(0)
    again = fedgd.run(tmp_path / "scenario.toml")
    assert json.loads((tmp_path / "summary.json").read_text())["seed"] is None
    assert not first.summary["privacy"]["simulated"]
    assert not torch.equal(first.model.weight, again.model.weight)


def test_a_printed_epsilon_is_rounded_up():
    assert [upward(e) for e in (1.0, 0.99999999, 1.0001, 0.012341, 1234.1)] == [
        "1",
        "1",
        "1.01",
        "0.0124",
        "1,240",
    ]


@needs_hospitals
@pytest.mark.parametrize(("budget", "accuracy"), [(1.0, 0.78), (0.1, 0.70)])
def test_the_hospitals_beat_the_published_accuracy(budget, accuracy):
    summary = fedgd.run(
        "hospitals", {"data.source": str(HOSPITALS), "privacy.epsilon": budget, "seed": 0}
    ).summary
    assert summary["final"]["mean_client_accuracy"] >= accuracy
    assert summary["privacy"]["epsilon"] <= budget


def test_a_secret_sample_is_not_reported_and_a_light_client_is_no_safer_in_a_fixed_one():
    fixed = {"clients.sampling": "fixed", "clients.weights": "rows", "repeats": 2}
    summary = train(silent(), BASE | CLIENT | CENTRAL | HALF | fixed)[1].summary
    assert summary["clients"]["rounds_taken"] is summary["clients"]["rounds_asked"] is None
    assert {"clients", "second_moment"} <= set(summary["privacy"]["outside_epsilon_columns"])
    assert summary["privacy"]["by_client"] == [summary["privacy"]["epsilon"]] * 4


@pytest.mark.parametrize(("rows", "delta"), [(10_000, 1e-5), (10_001, 1e-6), (10**6, 1e-7)])
def test_the_default_delta_is_well_below_one_over_the_units(rows, delta):
    assert choose_delta(Privacy(epsilon=1.0), np.array([rows])) == pytest.approx(delta)


@pytest.mark.parametrize("radius", [1.0, math.inf])
def test_a_networks_start_counts_in_its_second_moment(radius):
    settings = {"model.name": "mlp", "model.l2": 0.1, "privacy.clip": 0.01, "server.radius": radius}
    result = fedgd.run("default", settings | {"server.step": 0.1, "rounds": 3, "seed": 0})
    assert result.summary["second_moment"]["verdict"] == "holds"


def test_a_poisson_batch_can_pass_a_message_clip_of_g():
    poisson = BASE | CLIENT | {"clients.batch": 5, "clients.batching": "poisson"}
    assert "Poisson batch" in plan_for(silent(), poisson | {"privacy.clip": 1.0}).problem.clipping
    unbiased = plan_for(silent(), poisson | {"privacy.clip": "unbiased"})
    assert (unbiased.privacy.clip, unbiased.problem.clipping) == (pytest.approx(40 / 5), None)

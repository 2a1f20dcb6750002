"""Whole runs through Flower, against closed forms, and with faults planted in them."""

import inspect
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord
from support import (
    HOSPITALS,
    assert_mean,
    federation,
    needs_hospitals,
    plan_for,
    random_federation,
    toy,
    train,
)

import fedgd
from fedgd.gradient.cohorts import Cohorts
from fedgd.gradient.perturbations import Gaussian
from fedgd.observer.bias import Probe
from fedgd.randomness import Randomness
from fedgd.reporting.findings import as_text
from fedgd.rounds import wire
from fedgd.rounds.descent import Descent
from fedgd.rounds.server import NoisyDescent
from fedgd.rounds.stack import Stack
from fedgd.scenario.files import load_scenario
from fedgd.simulation import local_grid, prepare
from fedgd.theory import bounds

QUADRATIC = {
    "data": {"source": "quadratic", "dimension": 2, "condition": 10.0, "start": [1.0, 2.0]},
    "clients": {"count": 4},
    "noise": {"scale": 1.0},  # a variance of 1/4 on the mean of four clients
    "server": {"step": 0.5},
    "seed": 0,
}


@pytest.mark.parametrize(
    ("rounds", "expected"),
    [
        (1, (0.339875, 3.985, 0.7, 0.339875, 1.04)),
        (10, (0.1339256369, 1.92850487, 0.2453330701, 0.1887256338, 0.2340665091)),
        (100, (0.07372383577, 0.7244767154, 0.09705396556, 0.09079120392, 0.1054107931)),
    ],
)
@pytest.mark.parametrize("observe_every", [0, 7])
def test_the_noisy_quadratic_matches_its_closed_form_from_both_sides(
    rounds, expected, observe_every
):
    settings = {"rounds": rounds, "repeats": 8000, "observe_every": observe_every}
    plan, data = prepare(load_scenario(QUADRATIC, settings))
    trace = train(data, None, plan)[0].trace
    quantities = (
        bounds.LAST_GAP,
        bounds.LAST_DISTANCE,
        bounds.MEAN_GAP,
        bounds.MEAN_GAP_AFTER,
        bounds.MEAN_GRADIENT,
    )
    for quantity, value in zip(quantities, expected, strict=True):
        assert_mean(trace.curve(quantity)[1][-1], value)


@pytest.mark.parametrize("schedule", ["constant", "1/sqrt(t)", "1/t", "2/(t+1)"])
def test_steps_projection_and_averaging_equal_a_plain_loop(schedule):
    data = random_federation([5, 20, 11])
    settings = {"rounds": 12, "model.name": "hinge", "model.l2": 0.5, "server.radius": 0.1}
    training, result = train(data, settings | {"server.step": 2.0, "server.schedule": schedule})
    x, signs, points = data.train.x, 2.0 * data.train.y - 1, [np.zeros(3)]
    factors = [
        {"constant": 1, "1/sqrt(t)": t**-0.5, "1/t": 1 / t, "2/(t+1)": 2 / (t + 1)}[schedule]
        for t in range(1, 13)
    ]
    for factor in factors:
        w = points[-1]
        w = w - 2 * factor * (-(signs * (signs * (x @ w) < 1)) @ x / len(x) + 0.5 * w)
        points.append(w * min(1, 0.1 / np.linalg.norm(w)))
    np.testing.assert_allclose(training.descent.w[0], points[-1], atol=1e-12)
    weights = {
        "mean gap": np.ones(12),
        "step-weighted mean gap": factors,
        "round-weighted mean gap": range(1, 13),
    }
    average = np.average(
        points[:-1], axis=0, weights=weights[result.summary["guarantee"]["quantity"]]
    )
    np.testing.assert_allclose(result.model.weight.detach()[0], average, atol=1e-7)


@pytest.mark.parametrize("optimizer", ["momentum", "adam"])
def test_server_optimizers_equal_torchs_and_claim_no_bound(optimizer):
    data = random_federation([10, 20], classes=0)
    _, result = train(data, {"rounds": 20, "server.optimizer": optimizer, "server.step": 0.1})
    w = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    theirs = torch.optim.Adam([w], 0.1) if optimizer == "adam" else torch.optim.SGD([w], 0.1, 0.9)
    for _ in range(20):
        theirs.zero_grad()
        ((torch.tensor(data.train.x) @ w - torch.tensor(data.train.y)) ** 2 / 2).mean().backward()
        theirs.step()
    torch.testing.assert_close(result.model.weight[0], w.float())
    assert result.summary["guarantee"]["verdict"] == "not applicable"
    assert optimizer in result.summary["guarantee"]["reason"]


def test_huber_attains_the_last_iterate_bound():
    settings = {"model.name": "huber", "model.threshold": 1 / 11, "server.step": 0.5, "rounds": 10}
    summary = train(federation([[1]], [1]), settings | {"server.radius": 5.0})[1].summary
    assert summary["guarantee"]["name"] == "exact convex, last iterate"
    assert summary["guarantee"]["measured"] == pytest.approx(1 / 22, rel=1e-8)
    assert summary["guarantee"]["bound"] == pytest.approx(1 / 22, rel=1e-8)
    assert summary["guarantee"]["verdict"] == "holds"


def tight_instance(repeats):
    """f = |w − 1| with unit Gaussian noise: Huber's loss, scaled down by its tiny threshold."""
    scale = 1e-6
    settings = {
        "model.name": "huber",
        "model.threshold": scale,
        "noise.scale": scale,
        "server.radius": 50.0,
    }
    return (
        federation([[1]], [1]),
        settings | {"rounds": 1000, "repeats": repeats, "observe_every": 1},
        scale,
    )


def test_the_convex_bound_is_nearly_attained_and_single_runs_pass_it():
    data, settings, scale = tight_instance(1000)
    training, result = train(data, settings)
    entry = result.summary["second_moment_guarantee"]
    assert result.summary["server"]["step"] * scale == pytest.approx(0.02236067977, rel=1e-4)
    assert entry["bound"] / scale == pytest.approx(0.04472135955, rel=1e-4)
    each = training.trace.curve(bounds.MEAN_GAP)[1][-1] / scale
    assert_mean(each, 0.044704)
    assert_mean(each > 0.04472135955, 0.46)
    assert entry["verdict"] != "violated"


def test_clipping_converges_to_the_wrong_point_and_says_so():
    settings = {
        "privacy.epsilon": math.inf,
        "privacy.clip": 1.0,
        "server.step": 0.1,
        "server.radius": 4.0,
    }
    training, result = train(federation([[1]] * 3, [0, 0, 9]), settings | {"rounds": 500})
    summary = result.summary
    assert training.descent.w[0, 0] == pytest.approx(0.5, abs=1e-8)
    assert summary["final"]["gap"] == pytest.approx(3.125, abs=1e-6)
    assert summary["clipping"]["bias"] == pytest.approx(2.5, abs=1e-8)
    assert summary["clipping"]["share"] == pytest.approx(1 / 3)
    assert summary["unbiasedness"]["verdict"] == "bias detected"
    assert summary["guarantee"]["verdict"] == "not applicable"
    assert summary["guarantee"]["bound"] is None
    assert summary["guarantee"]["reason"] == "clip 1 < G = 13"
    assert summary["extended_bound"]["bound"] == pytest.approx(16 / 100 + 0.05 + 2 * 12 * 4)
    assert summary["extended_bound"]["verdict"] == "holds"


SAMPLED = {"rounds": 50, "clients.per_round": 2, "clients.dropout": 0.3, "model.l2": 0.1}


def test_a_planted_bias_is_caught(monkeypatch):
    data = random_federation([3, 9, 20, 40])
    assert train(data, SAMPLED)[1].summary["unbiasedness"]["verdict"] == "no bias detected"
    monkeypatch.setattr(Cohorts, "weights", property(lambda self: self.shares / self.rate))
    summary = train(data, SAMPLED)[1].summary
    assert summary["unbiasedness"]["verdict"] == "bias detected"
    assert summary["guarantee"]["verdict"] == "not applicable"


def test_an_understated_second_moment_is_caught(monkeypatch):
    data, settings, _ = tight_instance(10)
    honest = train(data, settings | {"rounds": 200})[1].summary
    assert honest["second_moment"]["verdict"] != "violated"
    monkeypatch.setattr(Gaussian, "energy", lambda self, size: 0.01 * size)
    summary = train(data, settings | {"rounds": 200, "repeats": 20})[1].summary
    assert summary["second_moment"]["verdict"] == "violated"


def test_an_understated_smoothness_violates_an_exact_bound():
    plan = plan_for(toy(), {"model.l2": 0.1, "rounds": 20})
    wrong = replace(plan.problem, smoothness=0.19, step=1 / 0.19)
    summary = train(toy(), None, replace(plan, problem=wrong))[1].summary
    assert {b["name"]: b["verdict"] for b in summary["bounds"]}["descent lemma"] == "violated"


def test_the_price_of_a_ball_is_reported_apart():
    optimum = train(toy(), {"model.l2": 0.1, "server.radius": 0.5, "rounds": 1})[1].summary[
        "optimum"
    ]
    assert optimum["price_of_ball"] == pytest.approx(0.6314646432 - 0.6198744429, abs=1e-7)


def test_one_noisy_run_gives_no_verdict():
    guarantee = fedgd.run(QUADRATIC, {"repeats": 1, "rounds": 20}).summary["guarantee"]
    assert guarantee["verdict"] == "inconclusive"
    assert "10 repeats" in guarantee["reason"]


def test_least_squares_minibatches_are_bounded_by_the_noise_at_the_optimum():
    data = random_federation([10, 30, 20], classes=0)
    settings = {
        "clients.batch": 3,
        "clients.per_round": 2,
        "server.radius": math.inf,
        "rounds": 200,
    }
    training, result = train(data, settings)
    assert "noise at w*" in result.summary["guarantee"]["name"]
    assert result.summary["guarantee"]["verdict"] == "holds"
    assert result.summary["second_moment"]["verdict"] == "not applicable"
    drawn = Probe(training.plan, data.train).gradients(training.plan.optimum.point, 20_000)
    assert_mean((drawn**2).sum(1), training.plan.problem.variance_at_optimum)


def test_divergence_names_the_round_and_the_remedy():
    with pytest.raises(
        fedgd.DivergenceError, match=r"round \d\d\. Lower server.step from 3 to under 2/M = 2"
    ):
        fedgd.run(QUADRATIC, {"server.step": 3.0})


def test_flowers_own_loop_drives_the_strategy_to_the_same_weights():
    plan, data = prepare(load_scenario(QUADRATIC, {"rounds": 5, "clients.per_round": 2}))
    strategy = NoisyDescent(Descent(Stack([plan]), Randomness(0)))
    with local_grid(data, Stack([plan])) as grid:
        result = strategy.start(grid, strategy.iterate(), num_rounds=5)
    assert isinstance(result.arrays, ArrayRecord)
    np.testing.assert_allclose(
        wire.unpack(result.arrays["w"]), train(data, None, plan)[0].descent.w, rtol=1e-6
    )


def test_observing_does_not_change_the_run():
    seen = []
    watched = fedgd.run(QUADRATIC, {"rounds": 25, "observe_every": 10}, on_round=seen.append)
    assert [now.round for now in seen] == list(range(1, 26))
    assert [now.round for now in seen if now.objective is not None] == [10, 20, 25]
    assert watched.history.dropna(subset="objective")["round"].tolist() == [10, 20, 25]
    assert (
        fedgd.run(QUADRATIC, {"rounds": 25, "observe_every": 0}).summary["final"]
        == watched.summary["final"]
    )


@pytest.mark.parametrize(
    ("name", "bound"),
    {
        "noisy-convex": "convex",
        "exact-convex": "exact convex, last iterate",
        "non-convex": "non-convex, by variance",
        "strongly-convex": "strongly convex, 2/(t+1) steps",
        "non-iid": "smooth convex",
        "compression": "smooth convex",
    }.items(),
)
def test_each_teaching_scenario_shows_its_bound(name, bound):
    summary = fedgd.run(name).summary
    guarantee = summary["guarantee"]
    assert (guarantee["name"], guarantee["verdict"], guarantee["informative"]) == (
        bound,
        "holds",
        True,
    )
    assert summary["second_moment"]["verdict"] == "holds"
    assert {entry["verdict"] for entry in summary["bounds"]} == {"holds", "not applicable"}
    lecture = [entry["verdict"] for entry in summary["bounds"] if "lecture" in entry["name"]]
    assert lecture == ["holds" if name == "exact-convex" else "not applicable"] * 4


@needs_hospitals
def test_the_four_hospitals_train_and_the_bound_is_close():
    data = {
        "source": str(HOSPITALS),
        "target": "disease",
        "client_column": "hospital",
        "split_column": "split",
    }
    scenario = {
        "data": data,
        "model": {"name": "logistic", "l2": 0.01},
        "noise": {"scale": 0.1},
        "seed": 0,
    }
    summary = fedgd.run(scenario).summary
    assert summary["final"]["test_accuracy"] >= 0.78
    assert summary["guarantee"]["verdict"] == "holds"
    assert summary["guarantee"]["bound"] < 3 * summary["guarantee"]["measured"]


@pytest.mark.parametrize("condition", [1.0, 2.0, 10.0])
def test_rounding_never_violates_a_bound_that_falls_to_nothing(condition):
    data = {"source": "quadratic", "dimension": 2, "condition": condition}
    verdicts = {entry["verdict"] for entry in fedgd.run({"data": data}).summary["bounds"]}
    assert verdicts == {"holds", "not applicable"}


def test_a_dropout_too_rare_to_be_drawn_is_not_taken_for_a_bias():
    summary = train(toy(), {"clients.dropout": 1e-5, "model.l2": 0.1, "rounds": 10})[1].summary
    assert summary["guarantee"]["verdict"] == "holds"
    assert "not tested: a heavy client is heard, or missed, too seldom" in as_text(summary)


def test_a_bias_test_that_would_outlast_the_run_says_that_it_was_not_made(monkeypatch):
    monkeypatch.setattr("fedgd.observer.bias.FLOPS", 1)
    short, long = (train(toy(), {"rounds": n, "repeats": 2})[1].summary for n in (159, 160))
    assert "not tested: its draws would take too long" in as_text(short)
    assert long["unbiasedness"]["verdict"] == "no bias detected"


def test_a_mean_over_rounds_is_not_taken_from_a_fixed_grid():
    # With almost no noise the gap is 0.98^(2k)/2, so the first round of each stretch overstates it.
    data = {"source": "quadratic", "dimension": 1, "condition": 1.0}
    settings = {"noise.scale": 1e-6, "server.step": 0.02, "rounds": 100, "repeats": 400, "seed": 0}
    plan, rows = prepare(load_scenario({"data": data, "observe_every": 0}, settings))
    each = train(rows, None, plan)[0].trace.curve(bounds.MEAN_GAP)[1][-1]
    assert_mean(each, np.mean(0.98 ** (2 * np.arange(100))) / 2)


def test_under_noise_even_a_wide_ball_voids_the_bounds_that_allow_none():
    settings = {"model.l2": 0.1, "server.radius": 50.0, "server.step": 0.5}
    bound = bounds.BY_NAME["smooth strongly convex"]
    assert bound.obstacle(plan_for(toy(), settings).problem) is None
    assert "projected" in bound.obstacle(plan_for(toy(), settings | {"noise.scale": 1.0}).problem)


@pytest.mark.parametrize("name", sorted(set(dir(fedgd)) - set(fedgd.__all__)))
def test_a_notebook_can_show_each_public_signature(name):
    assert inspect.signature(getattr(fedgd, name)).return_annotation is not inspect.Signature.empty

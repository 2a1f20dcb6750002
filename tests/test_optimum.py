"""The certified constants and f*, against reference values, autograd and scikit-learn."""

import math

import numpy as np
import pytest
import torch
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.svm import LinearSVC
from support import federation, plan_for, random_federation, toy
from threadpoolctl import threadpool_info, threadpool_limits

from fedgd.losses import LOSSES
from fedgd.planning import pooled_objective
from fedgd.scenario.files import load_scenario
from fedgd.simulation import prepare
from fedgd.theory import optimum
from fedgd.theory.objective import squares


def objective_of(plan, data):
    return pooled_objective(plan.scenario, data.facts, plan.model, data.train)


def test_the_toy_problem_has_the_reference_constants():
    plan = plan_for(toy(), {"model.l2": 0.1})
    p = plan.problem
    assert objective_of(plan, toy()).curvature == pytest.approx((0.4233492067, 1.12331746))
    found = (p.gradient_bound, p.smoothness, p.strong_convexity, p.distance, p.starting_gap)
    assert found == pytest.approx(
        (1.414213562, 0.380829365, 0.1, 0.8390785905, 0.07327273769), abs=1e-6
    )
    assert plan.optimum.point == pytest.approx(
        [0.3165782831, 0.7628234165, -0.1480928999], abs=1e-6
    )


@pytest.mark.parametrize(
    ("settings", "value"),
    [
        ({}, 0.6198744429),
        ({"server.radius": 0.5}, 0.6314646432),
        ({"model.name": "hinge"}, 0.6333333333),
    ],
)
def test_the_certificate_brackets_the_reference_optimum(settings, value):
    found = plan_for(toy(), {"model.l2": 0.1} | settings).optimum
    assert value - 1e-6 < found.lower_bound < value + 1e-9
    assert value - 1e-9 < found.objective < value + 1e-6
    assert found.on_boundary == ("server.radius" in settings)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("breast-cancer", "logistic"),
        ("wine", "softmax"),
        ("diabetes", "least-squares"),
        ("breast-cancer", "hinge"),
    ],
)
def test_the_optimum_is_scikit_learns(source, name):
    plan, data = prepare(
        load_scenario({"data": {"source": source}, "model": {"name": name, "l2": 0.01}})
    )
    x, y = np.column_stack([data.train.x, np.ones(len(data.train))]), data.train.y
    common = {"fit_intercept": False, "tol": 1e-10, "max_iter": 100_000}
    theirs = {
        "least-squares": Ridge(0.01 * len(y), fit_intercept=False),
        "hinge": LinearSVC(loss="hinge", C=1 / (0.01 * len(y)), random_state=0, **common),
    }.get(name, LogisticRegression(alpha=0.01 * len(y), **common))
    w = theirs.fit(x, y).coef_.ravel()
    np.testing.assert_allclose(plan.optimum.point, w, atol=2e-3 if name == "hinge" else 1e-5)
    reached = objective_of(plan, data).value(w[None])[0]
    assert plan.optimum.lower_bound <= reached + 1e-15
    assert plan.optimum.slack < 1e-6


def test_raw_columns_are_solved_as_well_as_scaled_ones():
    x, y = load_breast_cancer(return_X_y=True)
    assert plan_for(federation(x, y, classes=2), {"model.l2": 0.01}).optimum.slack < 1e-8


@pytest.mark.parametrize("settings", [{"model.l2": 0.01}, {"server.radius": 2.0}])
def test_a_solver_that_stops_early_still_has_a_true_certificate(settings, monkeypatch):
    data = random_federation([30, 50], classes=3)
    solved = plan_for(data, settings).optimum
    monkeypatch.setattr(optimum, "_solve", lambda objective, whiten, w, radius: 0.9 * solved.point)
    rough = plan_for(data, settings).optimum
    assert 0 < rough.lower_bound < solved.objective < rough.objective
    assert np.linalg.norm(rough.point - solved.point) <= rough.error


def test_a_search_that_starts_on_the_surface_finds_a_minimiser_inside():
    plan = plan_for(toy(), {"model.l2": 0.1, "server.radius": 2.0})
    found = optimum._solve(objective_of(plan, toy()), None, np.array([2.0, 0, 0]), 2.0)
    assert found == pytest.approx([0.3165782831, 0.7628234165, -0.1480928999], abs=1e-6)


def test_the_solver_holds_back_other_threads_only_while_it_works(monkeypatch):
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    seen = []
    monkeypatch.setattr(optimum, "_solve", lambda f, _, w, radius: seen.append(threads()) or w + 1)
    with threadpool_limits(2, "blas"):
        plan_for(toy(), {"model.l2": 0.1})
        assert (seen, threads()) == ([{1}], {2})


def test_without_a_ball_or_penalty_no_minimiser_is_claimed():
    plan = plan_for(toy(), {"server.radius": math.inf})
    assert plan.optimum is None
    assert plan.guarantee.quantity.measure == "gradient"


@pytest.mark.parametrize("name", LOSSES)
def test_slopes_and_constants_agree_with_autograd(name):
    classes = {"least-squares": 0, "huber": 0, "softmax": 3}.get(name, 2)
    data = random_federation([25, 15], classes=classes)
    plan = plan_for(
        data,
        {
            "model.name": name,
            "model.intercept": True,
            "model.threshold": 0.5,
            "server.radius": 30.0,
        },
    )
    model, objective = plan.model, objective_of(plan, data)
    constants = model.constants(30.0, objective.curvature)
    rng = np.random.default_rng(0)
    w = rng.normal(size=(400, model.size))
    w *= 30 * rng.random((400, 1)) ** 3 / np.linalg.norm(w, axis=1, keepdims=True)
    values, gradients = objective.value_and_gradient(w)
    nudge = 1e-6 * rng.normal(size=w.shape)
    moved, turned = objective.value_and_gradient(w + nudge)
    np.testing.assert_allclose(moved - values, (gradients * nudge).sum(1), atol=1e-8)
    bending = ((turned - gradients) * nudge).sum(1) / (nudge**2).sum(1)
    assert np.abs(bending).max() <= constants.smoothness * (1 + 1e-6)
    assert not constants.convex or bending.min() >= constants.strong_convexity - 1e-6

    x, y = torch.tensor(data.train.x), torch.tensor(data.train.y)
    norms = model.gradients(
        torch.tensor(w), model.batch(x[None, None], y[None, None])
    ).record_norms()
    assert 0.7 < norms.max() / constants.gradient_bound <= 1 + 1e-12
    scores = torch.randn(1, model.outputs, len(y), dtype=torch.float64, requires_grad=True)
    model.loss.value(scores, y.double()[None, None]).sum().backward()
    torch.testing.assert_close(
        model.loss.slope(scores.detach().clone(), y.double()[None, None]), scores.grad
    )
    assert objective.value(np.zeros((1, model.size)))[0] <= constants.starting_loss + 1e-12


@pytest.mark.parametrize("shape", [(5,), (3, 8192), (8193,), (2, 16_384), (2, 3, 20_001)])
def test_squares_counts_every_entry_once(shape):
    w = np.random.default_rng(0).normal(size=shape)
    np.testing.assert_allclose(squares(w), np.square(w).sum(-1), rtol=1e-12)

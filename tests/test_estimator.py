"""E g = ∇f, and the L² and σ² that a plan states, against enumerated values and simulation."""

import numpy as np
import pytest
import torch
from support import assert_mean, federation, plan_for, random_federation

from fedgd.gradient.batches import Batches
from fedgd.gradient.cohorts import Cohorts
from fedgd.gradient.estimator import Estimator
from fedgd.gradient.moments import Moments
from fedgd.gradient.perturbations import (
    Duchi,
    Gaussian,
    Laplace,
    Qsgd,
    RandK,
    Sphere,
    Stage,
    Uniform,
)
from fedgd.models.linear import Linear
from fedgd.observer.bias import Probe
from fedgd.planning import pooled_objective
from fedgd.randomness import Randomness

VECTORS = np.array([[1, 0], [0, 2], [-1, 1], [3, 1.0]])
SHARES = np.array([0.1, 0.2, 0.3, 0.4])


@pytest.mark.parametrize(
    ("scheme", "variance"), [("replacement", 1.34375), ("fixed", 0.8958333333), ("poisson", 1.0625)]
)
def test_batch_variance_matches_enumeration_and_the_draws(scheme, variance):
    batches, mean = Batches(np.array([4]), 2, scheme), VECTORS.mean(0)
    moments = batches.moments(np.array([mean @ mean]), np.array([(VECTORS**2).sum(1).mean()]))
    assert moments.variance[0] == pytest.approx(variance)
    counts, starts, positions = batches.draw(Randomness(0).stream("x"), np.zeros(50_000, int))
    picks = positions.take(starts[:, None] + np.arange(4), mode="clip")
    real = np.arange(4) < counts[:, None]
    drawn = (VECTORS[picks * real] * real[..., None]).sum(1) / 2
    assert_mean(drawn, mean)
    assert_mean(((drawn - mean) ** 2).sum(1), variance)


@pytest.mark.parametrize("scheme", ["replacement", "fixed", "poisson"])
def test_small_clients_use_each_row_once_and_take_no_room(scheme):
    sizes = np.array([3, 5000, 100, *[2] * 1000, 400])
    counts, starts, positions = Batches(sizes, 100, scheme).draw(
        Randomness(0).stream("x"), np.arange(len(sizes))
    )
    assert len(positions) < 400
    for size, count, start in zip(sizes, counts, starts, strict=True):
        batch = positions[start : start + count]
        if size <= 100:
            assert batch.tolist() == list(range(size))
        else:
            assert 0.8 * size < batch.max() < size
            assert abs(count - 100) < 40 if scheme == "poisson" else count == 100


@pytest.mark.parametrize(("survival", "variance"), [(1, 2.283333333), (0.8, 3.363333333)])
def test_fixed_cohort_variance_matches_enumeration(survival, variance):
    squares, own = (VECTORS**2).sum(1), np.array([1, 0.5, 2, 0])
    cohorts, mean = Cohorts(SHARES, 2, True, survival), SHARES @ VECTORS
    # The plan cannot know ‖mean‖², so it leaves out this one term of the exact variance.
    unknown = (4 - 2) / (2 * 3) * mean @ mean
    assert cohorts.variance(Moments(squares, own, squares + own)) - unknown == pytest.approx(
        variance
    )


@pytest.mark.parametrize(
    ("perturbation", "scale", "exact"),
    [
        (Gaussian(), 0.5, 1.75),
        (Laplace(), 0.5, 3.0),
        (Uniform(), 0.5, 0.9166666667),
        (Sphere(), 0.5, 0.75),
        (RandK(2), 0, 1.25),
        (Qsgd(2), 0, 0.5985281374),
        (Duchi(1.0), 1, 33.29916001),
    ],
)
def test_a_perturbation_is_unbiased_with_its_stated_second_moment(perturbation, scale, exact):
    x = np.array([0.6, -0.3, 0.2, 0, 0.1])
    many, scales = (
        torch.tensor(x).repeat(200_000, 1, 1),
        torch.full((1, 1, 1), scale, dtype=torch.float64),
    )
    drawn = perturbation.apply(many, scales, Randomness(0).stream("x"))[:, 0].numpy()
    assert_mean(drawn, x)
    assert_mean((drawn**2).sum(1), exact, errors=5)
    square = np.array([x @ x])
    stated = perturbation.moments(Moments(square, 0 * square, square), np.array([scale]), 5).second
    if isinstance(perturbation, Qsgd):  # its exact moment depends on x, so the plan has the worst
        assert stated[0] == pytest.approx(0.5 * (1 + 5 / 16))
    else:
        assert stated[0] == pytest.approx(exact)


@pytest.mark.parametrize("perturbation", [RandK(1), Qsgd(2)])
def test_compression_keeps_zero_at_zero(perturbation):
    assert not perturbation.apply(torch.zeros(2, 1, 3), torch.ones(1), Randomness(0).stream()).any()


def test_duchi_radius():
    radii = [Duchi(1.0).radius(size) for size in (1, 2, 5, 100)]
    assert radii == pytest.approx([2.163953414, 3.399130074, 5.770542437, 27.05341703])


def test_stages_compose_to_the_reference_values():
    def estimator(fixed):
        cohorts, batches = Cohorts(SHARES, 2, fixed, 0.8), Batches(np.full(4, 50), 10, "poisson")
        return Estimator(
            cohorts, batches, np.ones(4), 5, stages=(Stage(Gaussian(), np.full(4, 0.1)),)
        )

    poisson, fixed = estimator(False), estimator(True)
    assert poisson.second_moment(poisson.worst_messages(1)) == pytest.approx(1.5475)
    assert poisson.variance(poisson.worst_messages(1)) == pytest.approx(0.5475)
    assert fixed.second_moment(fixed.worst_messages(1)) == pytest.approx(1.314166667)


PRIVATE = {"privacy.noise_multiplier": 1.0, "server.radius": 1.0}
SETTINGS = [
    {"noise.kind": "gaussian", "clients.per_round": 2, "clients.dropout": 0.2},
    {
        "noise.kind": "laplace",
        "clients.per_round": 2,
        "clients.sampling": "fixed",
        "clients.dropout": 0.3,
    },
    {"noise.kind": "uniform", "clients.batch": 4, "clients.batching": "poisson"},
    {"noise.kind": "rand-k", "noise.k": 2, "clients.batch": 4, "clients.per_round": 3},
    {
        "clients.batch": 4,
        "clients.batching": "replacement",
        "clients.weights": "equal",
        "clients.dropout": 0.5,
    },
    {**PRIVATE, "clients.batch": 4, "clients.per_round": 2},
    {**PRIVATE, "privacy.mechanism": "laplace", "noise.kind": "rand-k"},
    {**PRIVATE, "privacy.trust": "central", "clients.batch": 4, "clients.dropout": 0.2},
    {**PRIVATE, "privacy.trust": "distributed", "clients.batch": 4},
    {**PRIVATE, "privacy.unit": "client", "clients.per_round": 2},
    {**PRIVATE, "privacy.unit": "client", "privacy.mechanism": "duchi"},
    {**PRIVATE, "privacy.unit": "client", "privacy.trust": "central", "clients.per_round": 1},
]
CALLED_OFF = {
    **PRIVATE, "privacy.noise_multiplier": 0.1, "privacy.trust": "distributed",
    "privacy.min_clients": 3, "clients.per_round": 3,
}  # fmt: skip


def draw(data, settings, w, count=20_000):
    plan = plan_for(data, {"server.step": 0.1} | settings)
    return plan, Probe(plan, data.train).gradients(np.array(w), count)


@pytest.mark.parametrize("settings", [*SETTINGS, CALLED_OFF, {"noise.kind": "qsgd"}])
def test_the_aggregate_is_unbiased_under_unequal_clients(settings):
    data, w = random_federation([3, 9, 20, 40]), [0.5, -0.3, 0.2]
    plan, drawn = draw(data, settings | {"model.l2": 0.1, "server.radius": 1.0}, w)
    x, y, sizes = data.train.x, data.train.y, data.facts.sizes
    equal = settings.get("clients.weights") == "equal" or settings.get("privacy.unit") == "client"
    weights = np.repeat(1 / sizes / 4, sizes) if equal else np.full(len(y), 1 / len(y))
    truth = (weights * (1 / (1 + np.exp(-x @ w)) - y)) @ x + 0.1 * np.array(w)
    assert_mean(drawn, truth)
    assert (drawn**2).sum(1).mean() < plan.problem.second_moment * 1.02
    assert ((drawn - truth) ** 2).sum(1).mean() < plan.problem.variance * 1.02
    objective = pooled_objective(plan.scenario, data.facts, plan.model, data.train)
    np.testing.assert_allclose(objective.value_and_gradient(np.array([w]))[1][0], truth)


@pytest.mark.parametrize("settings", SETTINGS)
def test_rows_that_share_one_longest_gradient_attain_the_second_moment(settings):
    data = federation(np.tile([0.6, 0.8, 0], (72, 1)), np.ones(72), [3, 9, 20, 40], classes=2)
    plan, drawn = draw(data, {"server.radius": 1.0} | settings | {"model.name": "hinge"}, [0.0] * 3)
    assert_mean((drawn**2).sum(1), plan.problem.second_moment)


@pytest.mark.parametrize("settings", SETTINGS)
def test_the_chunk_size_changes_nothing(settings, monkeypatch):
    data, w = random_federation([3, 9, 20, 40]), [0.5, -0.3, 0.2]
    whole = draw(data, settings, w, 100)[1]
    monkeypatch.setattr(Linear, "chunk_floats", 4000)
    np.testing.assert_allclose(draw(data, settings, w, 100)[1], whole, atol=2e-5)

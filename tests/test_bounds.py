import math
from dataclasses import replace

import numpy as np
import pytest

from fedgd.theory import bounds
from fedgd.theory.bounds import BOUNDS, BY_NAME
from fedgd.theory.problem import Problem
from fedgd.theory.verdict import examine_errors, judge_repeats, judge_rounds, log_evidence

REFERENCE = Problem(
    rounds=100, step=0.1, convex=True, smoothness=2, strong_convexity=0.5, distance=2,
    starting_gap=3, variance=4, loss_second_moment=9, expected_smoothness=3,
    variance_at_optimum=1.5,
)  # fmt: skip


@pytest.mark.parametrize(
    ("name", "value"),
    {
        "gradient sum, lecture form": 24,
        "exact convex, lecture form": 0.19,
        "exact non-convex, lecture form": 0.24,
        "gradient sum": 33.33333333,
        "exact convex": 0.23,
        "exact non-convex": 0.3333333333,
        "exact convex, last iterate": 0.09756097561,
        "convex": 0.65,
        "smooth convex": 0.45,
        "non-convex, by variance": 0.7777777778,
        "non-convex": 1.2,
        "contraction": 0.4103966209,
        "smooth strongly convex": 0.8177615877,
        "strongly convex, 1/t steps": 0.4668639766,
        "strongly convex, 2/(t+1) steps": 0.3564356436,
        "strongly convex, 1/t steps, distance": 0.36,
        "convex, noise at w*": 0.875,
        "strongly convex, noise at w*": 0.6236821169,
    }.items(),
)
def test_formulas_match_the_reference_values(name, value):
    assert BY_NAME[name].final(REFERENCE) == pytest.approx(value, rel=1e-8)


def test_the_bound_for_any_steps(monkeypatch):
    monkeypatch.setitem(bounds.SCHEDULES, "1/t", lambda t: 0.5 ** (t - 1))
    problem = replace(REFERENCE, rounds=3, step=0.4, schedule="1/t")
    assert BY_NAME["convex, falling steps"].final(problem) == pytest.approx(4.207142857)


def test_the_tuned_step_gives_bl_over_root_t():
    tuned = bounds.with_best_step(Problem(100, convex=True, distance=2, loss_second_moment=9), None)
    assert tuned.step == pytest.approx(0.06666666667)
    assert bounds.tightest(tuned).final(tuned) == pytest.approx(0.6)


def test_the_penalty_enters_the_second_moment_on_a_ball():
    problem = Problem(1, loss_second_moment=1.5475, gradient_bound=1, l2=0.1, radius=2)
    assert problem.second_moment == pytest.approx(1.9875)


def expectation(quantity, problem, curvatures, errors, noise):
    """Exactly, on a quadratic with additive noise, after each round."""
    moments = [errors**2]
    for step in problem.steps():
        moments.append((1 - step * curvatures) ** 2 * moments[-1] + step**2 * noise)
    gap, gradient = np.array(moments) @ curvatures / 2, np.array(moments) @ curvatures**2
    with np.errstate(all="ignore"):
        descent = np.maximum.accumulate(np.where(gap[1:] > 1e-20, gradient[:-1] / -np.diff(gap), 0))
    values = {
        "gap": gap, "gradient": gradient, "distance": np.sum(moments, axis=1),
        "gradient sum": np.append(0, gradient[:-1].cumsum()), "descent": np.append(0, descent),
    }[quantity.measure]  # fmt: skip
    if quantity.weights is None:
        return values[1:], gradient.max()
    span = np.arange(problem.rounds) + quantity.shift
    weights = quantity.weights(problem, span)
    return (weights * values[span]).cumsum() / weights.cumsum(), gradient.max()


def test_no_bound_is_below_the_exact_expectation_on_random_quadratics():
    rng, closest = np.random.default_rng(0), {b.name: 0.0 for b in BOUNDS if not b.extended}
    for _ in range(600):
        size = rng.integers(1, 4)
        curvatures, errors = (
            10 ** rng.uniform(-2, 1, size),
            rng.normal(size=size) * 10 ** rng.uniform(-2, 1),
        )
        noise = 10 ** rng.uniform(-3, 2, size) * (rng.random() < 0.6)
        most, least = curvatures.max(), curvatures.min()
        problem = Problem(
            rounds=40, convex=True, smoothness=most, strong_convexity=least,
            step=rng.choice([1 / (2 * most), 1 / most, 1 / least, rng.uniform(0, 2.2) / most]),
            schedule=rng.choice(["constant"] * 3 + list(bounds.SCHEDULES)),
            distance=np.linalg.norm(errors), starting_gap=curvatures @ errors**2 / 2,
            waypoints=tuple(
                (share * np.linalg.norm(errors), curvatures @ ((1 - share) * errors) ** 2 / 2)
                for share in (0.1, 0.5, 0.9)
            ),
            variance=noise.sum(), expected_smoothness=most, variance_at_optimum=noise.sum(),
        )  # fmt: skip
        for bound in BOUNDS:
            if bound.obstacle(replace(problem, loss_second_moment=1.0)):
                continue
            true, steepest = expectation(bound.quantity, problem, curvatures, errors, noise)
            known = replace(problem, loss_second_moment=steepest + noise.sum())
            ratio = (true / (bound.value(known, np.arange(1, 41)) + 1e-25)).max()
            closest[bound.name] = max(closest[bound.name], ratio)
    assert max(closest.values()) <= 1 + 1e-6
    assert min(closest.values()) > 0.15, closest  # each was tried, and none is slack by design


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("convex", {"convex": False}, "not convex"),
        ("convex", {"distance": math.inf}, "no minimiser"),
        ("convex", {"loss_second_moment": math.inf}, "no finite L²"),
        ("convex", {"l2": 20.0}, "1/λ"),
        ("convex", {"schedule": "1/t"}, "schedule"),
        ("convex", {"clipping": "clip 0.5 < G = 1.41"}, "clip 0.5"),
        ("convex", {"departure": "5 local steps"}, "5 local steps"),
        ("smooth convex", {"step": 0.51}, "> 1/M"),
        ("smooth convex", {"smoothness": math.inf}, "smoothness"),
        ("non-convex, by variance", {"step": 1.0}, "≥ 2/M"),
        ("non-convex", {"projects": True}, "projected"),
        ("exact convex", {}, "noisy"),
        ("exact convex, lecture form", {"variance": 0}, "1/(2M)"),
        ("contraction, as a gap", {"interior": False}, "surface"),
        ("contraction", {"strong_convexity": 0}, "strongly convex"),
    ],
)
def test_a_failed_assumption_is_named(name, change, reason):
    assert reason in BY_NAME[name].obstacle(replace(REFERENCE, **change))


@pytest.mark.parametrize(
    ("ratios", "evidence", "outcome"),
    [
        ([2] * 10, 363.6594216, "violated"),
        ([200], 117.0833333, "violated"),
        ([1.5] * 10, 23.40852861, "inconclusive"),
        ([0.5, 1.5, 1.2, 0.9], 0.9324804688, "inconclusive"),
        ([0.3], 0.5916666667, "inconclusive"),
        ([0.4, 0.6] * 5, 0.1059576633, "holds"),
        ([0.7, 1.2] * 5, 0.6656950566, "inconclusive"),
    ],
)
def test_verdicts_match_the_reference_cases(ratios, evidence, outcome):
    assert math.exp(log_evidence(np.array(ratios))) == pytest.approx(evidence)
    assert judge_repeats(3 * np.array(ratios), 3).outcome == outcome


def test_a_deterministic_run_is_violated_by_one_round():
    rounds, limits = np.arange(1, 4), np.ones(3)
    assert judge_rounds(rounds, np.array([1, 0.5, 0.1]), limits).outcome == "holds"
    assert "round 2" in judge_rounds(rounds, np.array([1, 1.01, 0.1]), limits).reason
    assert judge_rounds(rounds, np.array([1, np.nan, 0.1]), limits).outcome == "violated"


@pytest.mark.parametrize(
    ("bias", "low", "high"), [(0, 0, 0.01), (0.1, 0.12, 0.29), (0.25, 0.98, 1)]
)
def test_the_bias_test_has_the_reference_level_and_power(bias, low, high):
    rng, shift = np.random.default_rng(0), np.eye(10)[0] * bias
    rate = np.mean(
        [examine_errors(rng.normal(size=(2000, 10)) + shift, 0).detected for _ in range(300)]
    )
    assert low <= rate <= high

"""Settings that a scenario leaves to fedgd, where no bound dictates them.

All come from public quantities alone. The rules are empirical, and benchmarks/tuning.py measures
them. They rest on one number, the horizon: how far descent can travel before the noise that it
gathers on the way outweighs its progress. The horizon reads the variance of the mechanism that will
run, so one rule serves every unit, trust, mechanism, cohort and batch.
"""

import math
from collections.abc import Callable

from fedgd.bounds import Problem
from fedgd.estimator import Estimator
from fedgd.models.linear import Linear
from fedgd.scenario import Scenario

FEWEST_ROUNDS, MOST_ROUNDS = 10, 2000
PACE = 0.3
"""The automatic number of rounds is the one that crosses the horizon in steps of this over M₀."""
CLIP_SHARE = 1 / 7
REACH = {"clipped": 1.0, "unbiased": 1.5}
"""An unbiased run can go further, since it saves an average."""
FASTEST = {"clipped": 2.0, "unbiased": 1.0}
"""The longest step, over 1/M₀."""


def scales(model: Linear) -> tuple[float, float]:
    """G₀ and M₀: the longest gradient at the start, and a smoothness that the hinge has too."""
    start = model.constants(0.0)
    kinked = start.smoothness == math.inf
    return start.gradient_bound, model.row_norm**2 / 2 if kinked else start.smoothness


def wide_radius(model: Linear) -> float:
    """A ball that leaves room for a good model when rows have length X."""
    if model.loss.task == "regression":
        return 2 * model.target_bound * math.sqrt(model.size) / model.row_norm
    return 20 * math.sqrt(model.size) / model.row_norm


def accurate_clip(model: Linear) -> float:
    return scales(model)[0] * CLIP_SHARE


def _horizon(model: Linear, estimator: Estimator, rounds: int) -> float:
    variance = estimator.variance(estimator.worst_messages(estimator.clip)) / model.size
    if not variance:
        return math.inf
    k = REACH["clipped" if estimator.clip < scales(model)[0] else "unbiased"]
    return k * estimator.clip * math.sqrt(rounds / variance)


def rounds(scenario: Scenario, model: Linear, estimator_for: Callable[[int], Estimator]) -> int:
    terms = scenario.privacy
    if terms is None or terms.noise_multiplier is not None:
        return MOST_ROUNDS
    count = 100
    for _ in range(6):
        estimator = estimator_for(count)
        wanted = _horizon(model, estimator, count) / PACE
        before, count = count, round(min(max(wanted, FEWEST_ROUNDS), MOST_ROUNDS))
        if 0.7 < count / before < 1.4:
            break
    return count


def private_step(
    scenario: Scenario, model: Linear, estimator: Estimator, problem: Problem
) -> float | None:
    """For a private run whose ball is too wide, or clip too low, for a bound to choose the step."""
    if scenario.privacy is None or not (problem.clipping or scenario.server.radius == "auto"):
        return None
    longest, smoothness = scales(model)
    if smoothness == math.inf:
        return None
    share = estimator.clip / longest
    pace = _horizon(model, estimator, problem.rounds) / problem.rounds / share
    limit = FASTEST["clipped" if problem.clipping else "unbiased"] / min(max(share, CLIP_SHARE), 1)
    return 1 / (smoothness / min(pace, limit) + problem.l2)

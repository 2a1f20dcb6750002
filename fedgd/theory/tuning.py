"""Settings that a scenario leaves to fedgd, where no bound dictates them.

All come from public quantities alone. The rules are empirical: benchmarks/tuning.py measures them.
They rest on the horizon s, which reads the variance of the mechanism that will run, so that one
rule serves every unit, trust, mechanism, cohort and batch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from fedgd.gradient.estimator import Estimator
from fedgd.models.linear import Linear
from fedgd.scenario import Scenario
from fedgd.theory.problem import Problem

FEWEST_ROUNDS, MOST_ROUNDS = 10, 2000
ROUNDS_PER_HORIZON = 6
CLIP_SHARE = 1 / 7


@dataclass(frozen=True)
class Pace:
    reach: float
    """How far a run travels, ηT, in units of s·(G₀/c)/M₀."""
    fastest: float
    """The longest step, over 1/M₀."""


# The last iterate keeps all the noise that it gathers, so it should stop sooner than an average.
# Where the noise drowns the gradient, the mean of an iterate that crosses its ball many times still
# points the right way, which is all that a class needs. A regression forgives less noise.
PACES = {
    ("classes", "last"): Pace(0.9, 2.0),
    ("classes", "average"): Pace(1.2, 1.0),
    ("classes", "drowned"): Pace(24.0, 4.0),
    ("regression", "last"): Pace(0.3, 1.8),
    ("regression", "average"): Pace(1.0, 1.0),
    ("regression", "drowned"): Pace(1.0, 1.0),
}
DROWNED = 14.0
"""Of s/√d."""


def _task(model: Linear) -> str:
    return "regression" if model.loss.task == "regression" else "classes"


def scales(model: Linear) -> tuple[float, float]:
    """G₀ and M₀: the longest gradient at the start, and a smoothness that the hinge has too."""
    start = model.constants(0.0)
    kinked = start.smoothness == math.inf
    return start.gradient_bound, model.row_norm**2 / 2 if kinked else start.smoothness


def wide_radius(model: Linear) -> float:
    """A ball that leaves room for a good model when rows have length X."""
    room = 2 * model.target_bound if _task(model) == "regression" else 20
    return room * math.sqrt(model.size) / model.row_norm


def radius(scenario: Scenario, model: Linear) -> float:
    """Narrower in an unbiased private run, where the ball is what holds the noise in."""
    if scenario.privacy is None or scenario.privacy.clip != "unbiased":
        return wide_radius(model)
    noise_grows_with_ball = model.constants(math.inf).gradient_bound == math.inf
    return wide_radius(model) / (4 if noise_grows_with_ball else 2)


def accurate_clip(model: Linear) -> float:
    return scales(model)[0] * CLIP_SHARE


def horizon(estimator: Estimator, rounds: int) -> float:
    """s = c√T/σ, for noise σ on each coordinate of g: the signal-to-noise ratio of a whole run.

    With N equal clients that add Gaussian noise for each of their n records in all, s = nτ/√N.
    """
    variance = estimator.variance(estimator.worst_messages(estimator.clip)) / estimator.size
    return estimator.clip * math.sqrt(rounds / variance) if variance else math.inf


def rounds(scenario: Scenario, estimator_for: Callable[[int], Estimator]) -> int:
    """T = 6s. Only unsampled Gaussians have the same s for every T, so this is a fixed point."""
    terms = scenario.privacy
    if terms is None or terms.noise_multiplier is not None:
        return MOST_ROUNDS  # no number is too many, or else the budget ends the run
    count = 100
    for _ in range(6):
        estimator = estimator_for(count)
        wanted = ROUNDS_PER_HORIZON * horizon(estimator, count)
        wanted /= math.sqrt(estimator.local_steps.max())
        before, count = count, round(min(max(wanted, FEWEST_ROUNDS), MOST_ROUNDS))
        if 0.7 < count / before < 1.4:
            break
    return count


def private_step(
    scenario: Scenario, model: Linear, estimator: Estimator, problem: Problem
) -> float | None:
    """For a private run whose ball is too wide, or clip too low, for a bound to choose the step."""
    longest, smoothness = scales(model)
    by_bound = not problem.clipping and scenario.server.radius != "auto"
    if scenario.privacy is None or by_bound or smoothness == math.inf:
        return None
    averaged = problem.projects and not (problem.clipping or problem.departure)
    s, share = horizon(estimator, problem.rounds), estimator.clip / longest
    regime = "drowned" if s < DROWNED * math.sqrt(model.size) else "average"
    pace = PACES[_task(model), regime if averaged else "last"]
    # A clip flattens a loss on classes everywhere, but a regression's only far from the fit.
    flattening = min(max(share, CLIP_SHARE), 1) if _task(model) == "classes" else 1
    length = min(pace.reach * s / problem.rounds / share, pace.fastest / flattening)
    step = 1 / (smoothness / length + problem.l2)
    if problem.l2 and not averaged:  # by then the penalty has forgotten the start
        step = min(step, math.log1p(s) / (2 * problem.l2 * problem.rounds))
    return step

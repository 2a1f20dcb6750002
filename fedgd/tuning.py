"""Settings that a scenario leaves to fedgd, where no bound dictates them.

All come from public quantities alone. The rules are empirical.
"""

import math

from fedgd.bounds import Problem
from fedgd.data.federation import Facts
from fedgd.models.linear import Linear
from fedgd.privacy.accounting import gaussian_tau
from fedgd.privacy.mechanism import choose_delta
from fedgd.scenario import Scenario


def wide_radius(model: Linear) -> float:
    """A ball that leaves room for a good model when rows have length X."""
    if model.loss.task == "regression":
        return 2 * model.target_bound * math.sqrt(model.size) / model.row_norm
    return 20 * math.sqrt(model.size) / model.row_norm


def accurate_clip(gradient_bound: float) -> float:
    return gradient_bound / 5


def _horizon(scenario: Scenario, facts: Facts, model: Linear, clipped: bool) -> float:
    """s: how many steps of size 1/M the budget is worth before noise outweighs progress."""
    terms = scenario.privacy
    if terms is None or terms.epsilon is None:
        return math.inf
    tau = gaussian_tau(terms.epsilon, choose_delta(terms, facts.sizes))
    spread = math.sqrt(len(facts.sizes) * model.outputs)
    return (3 if clipped else 2) * float(facts.sizes.sum()) * tau / spread


def rounds(scenario: Scenario, facts: Facts, model: Linear, clipped: bool) -> int:
    return round(min(max(_horizon(scenario, facts, model, clipped) / 2, 10), 2000))


def private_step(scenario: Scenario, facts: Facts, model: Linear, problem: Problem) -> float | None:
    """For a private run whose ball is too wide, or clip too low, for a bound to choose the step."""
    terms = scenario.privacy
    if terms is None or problem.departure or problem.smoothness == math.inf:
        return None
    if not problem.clipping and scenario.server.radius != "auto":
        return None
    pace = _horizon(scenario, facts, model, bool(problem.clipping)) / problem.rounds
    if not problem.clipping:
        return min(1, pace) / problem.smoothness
    unclipped = model.constants(problem.radius).gradient_bound
    return min(2, pace) * min(unclipped / problem.gradient_bound, 5) / problem.smoothness

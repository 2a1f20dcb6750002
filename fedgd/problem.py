"""The constants that the bounds need, from public facts and, where allowed, from the rows."""

import math
from dataclasses import replace

import numpy as np

from fedgd.bounds import ROUNDING, Problem
from fedgd.estimator import Estimator
from fedgd.models.base import Model
from fedgd.objective import Objective
from fedgd.optimum import SOLVED, Optimum
from fedgd.scenario import Scenario

FLAT = 1e-100
"""Stands for M where f is constant, as step rules divide by it."""


def describe_problem(
    scenario: Scenario, model: Model, estimator: Estimator, rounds: int, radius: float,
    pooled: Objective | None, optimum: Optimum | None,
) -> Problem:  # fmt: skip
    """All but the step."""
    l2, constants = scenario.model.l2, model.constants(radius, pooled.curvature if pooled else None)
    longest, start = constants.gradient_bound, model.start()
    messages = estimator.worst_messages(longest)
    local = scenario.clients.trains_locally
    clipping, bias = _clipping(estimator, longest)
    # Losses are at least 0, so λ‖w*‖² ≤ f(0), and λ‖w*‖ ≤ G at the minimiser.
    by_penalty = min(math.sqrt(constants.starting_loss / l2), longest / l2) if l2 else math.inf
    problem = Problem(
        rounds=rounds,
        convex=constants.convex,
        smoothness=max(constants.smoothness + l2, FLAT),
        strong_convexity=constants.strong_convexity + l2 if constants.convex else 0.0,
        distance=min(radius, by_penalty) if constants.convex else math.inf,
        starting_gap=constants.starting_loss,
        variance=math.inf if local else estimator.variance(messages),
        loss_second_moment=math.inf if local else estimator.second_moment(messages),
        gradient_bound=min(longest, estimator.clip),
        l2=l2,
        radius=radius,
        start_norm=float(np.linalg.norm(start)),
        projects=radius < math.inf,
        interior=radius == math.inf or by_penalty < radius,
        departure=_departure(scenario),
        clipping=clipping,
        bias=bias,
    )
    if pooled is None:
        return problem
    starting_value = float(pooled.value(start[None])[0])
    if optimum is None:
        return replace(problem, starting_gap=starting_value)

    solved = optimum.slack < SOLVED
    # Without strong convexity the bounds are against ŵ itself, which they allow.
    error = optimum.error if problem.strong_convexity else 0.0
    distance = min(problem.distance, float(np.linalg.norm(start - optimum.point)) + error)
    # An exact step under 2/M, as every bound without projection needs, never moves away from w*.
    inside = solved and float(np.linalg.norm(optimum.point)) + distance < 0.99 * radius
    problem = replace(
        problem,
        distance=distance,
        starting_gap=starting_value - optimum.lower_bound,
        projects=problem.projects and not (problem.exact and inside),
        interior=problem.interior or (solved and not optimum.on_boundary),
    )
    sampling = estimator.sampling_smoothness
    if (
        problem.projects
        or not solved
        or not 0 < sampling < math.inf
        or math.isinf(problem.smoothness)
    ):
        return problem
    batch = estimator.batches.moments(
        *pooled.client_moments(optimum.point, estimator.batches.sizes)
    )
    return replace(
        problem,
        expected_smoothness=problem.smoothness + constants.record_smoothness * sampling,
        variance_at_optimum=estimator.variance(estimator.messages(batch)),
    )


def _departure(scenario: Scenario) -> str | None:
    clients, optimizer = scenario.clients, scenario.server.optimizer
    if clients.trains_locally:
        epochs = clients.local_epochs
        work = f"{epochs} local epoch{'s' * (epochs > 1)}" if epochs else None
        return f"with {work or f'{clients.local_steps} local steps'}, an update is not a gradient"
    return None if optimizer == "gd" else f"the server uses {optimizer}, not a plain gradient step"


def _clipping(estimator: Estimator, gradient_bound: float) -> tuple[str | None, float]:
    """Why the clip may act, and the bound b = G − c on the bias that it causes."""
    overshoot = estimator.batches.overshoot if estimator.message_clip < math.inf else 1.0
    longest, clip = gradient_bound * overshoot, estimator.clip
    if clip * ROUNDING >= longest:
        return None, 0.0
    if longest == math.inf:
        return f"clip {clip:.3g} may act, as gradients have no certified bound", math.inf
    if overshoot > 1:
        return f"clip {clip:.3g} < G/q = {longest:.3g}, which a Poisson batch can reach", math.inf
    return f"clip {clip:.3g} < G = {longest:.3g}", longest - clip

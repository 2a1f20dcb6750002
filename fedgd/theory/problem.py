"""The constants that the bounds need, from public facts and, where allowed, from the rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fedgd.gradient.estimator import Estimator
from fedgd.models.base import Model
from fedgd.randomness import Floats, Ints
from fedgd.scenario import Scenario
from fedgd.scenario.training import ScheduleName
from fedgd.theory.objective import Objective, squares
from fedgd.theory.optimum import SOLVED, Optimum

FLAT = 1e-100
"""Stands for M where f is constant, as step rules divide by it."""
ROUNDING = 1 + 1e-12

SCHEDULES: dict[ScheduleName, Callable[[Ints], Floats]] = {
    "constant": lambda t: np.ones(t.shape),
    "1/sqrt(t)": lambda t: 1 / np.sqrt(t),
    "1/t": lambda t: 1 / t,
    "2/(t+1)": lambda t: 2 / (t + 1),
}


@dataclass(frozen=True)
class Problem:
    """Everything that a bound may depend on. A constant that is not certified is inf."""

    rounds: int
    """T"""
    step: float = math.nan
    """η"""
    schedule: ScheduleName = "constant"
    convex: bool = False
    smoothness: float = math.inf
    """M"""
    strong_convexity: float = 0.0
    """μ"""
    distance: float = math.inf
    """B ≥ ‖w₀ − w*‖"""
    waypoints: tuple[tuple[float, float], ...] = ()
    """Of points u on the way to a far w*: ‖u − w₀‖, and a bound on f(u) − f*."""
    starting_gap: float = math.inf
    """C ≥ f(w₀) − f*"""
    variance: float = math.inf
    """σ²"""
    loss_second_moment: float = math.inf
    """L₀², before the server adds λw."""
    gradient_bound: float = math.inf
    """G, after any clip."""
    l2: float = 0.0
    """λ"""
    radius: float = math.inf
    """R"""
    start_norm: float = 0.0
    """‖w₀‖, which a network may have outside the ball."""
    projects: bool = False
    """Whether the projection may ever act."""
    interior: bool = True
    """Whether ∇f(w*) = 0 is known."""
    expected_smoothness: float = math.inf
    """𝓛"""
    variance_at_optimum: float = math.inf
    """σ*²"""
    departure: str | None = None
    """Why the update is not a plain step along an estimate of the gradient."""
    clipping: str | None = None
    """Why the clip may act."""
    bias: float = 0.0
    """b ≥ ‖E g − ∇f‖"""

    @property
    def second_moment(self) -> float:
        """L² ≥ E‖g‖²"""
        if not self.l2:
            return self.loss_second_moment
        if self.radius < math.inf:
            pull = self.l2 * max(self.radius, self.start_norm)
            return self.loss_second_moment + 2 * self.gradient_bound * pull + pull**2
        if self.departure or self.step * self.l2 > ROUNDING:
            return math.inf
        # Steps with ηλ ≤ 1 keep √E‖λw‖² under the larger of λ‖w₀‖ and L₀ (Minkowski).
        length = math.sqrt(self.loss_second_moment)
        return (length + max(self.l2 * self.start_norm, length)) ** 2

    @property
    def exact(self) -> bool:
        return self.variance == 0

    def steps(self) -> Floats:
        """η₀ … η_{T−1}"""
        return self.step * SCHEDULES[self.schedule](np.arange(1, self.rounds + 1))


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
        start_norm=math.sqrt(squares(start)),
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


def with_waypoints(problem: Problem, pooled: Objective, optimum: Optimum) -> Problem:
    """Where f falls ever more slowly, a point far short of w* is nearly as good."""
    start = pooled.model.start()
    points = start + 0.7 ** np.arange(1, 13)[:, None] * (optimum.point - start)
    distances = np.linalg.norm(points - start, axis=1).tolist()
    gaps = (pooled.value(points) - optimum.lower_bound).tolist()
    return replace(problem, waypoints=tuple(zip(distances, gaps, strict=True)))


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

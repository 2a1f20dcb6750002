"""The one plan, made before round one, that clients, server, accountant and report all read."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedgd.data.federation import Facts, Rows
from fedgd.errors import InputError
from fedgd.gradient.batches import Batches
from fedgd.gradient.cohorts import Cohorts
from fedgd.gradient.estimator import Estimator
from fedgd.gradient.perturbations import noise_stage
from fedgd.models.base import Model
from fedgd.models.linear import Linear
from fedgd.privacy.mechanism import Mechanism, build_mechanism, check_combination, with_quorum
from fedgd.randomness import Floats
from fedgd.scenario import Scenario
from fedgd.theory import bounds, tuning
from fedgd.theory.bounds import Bound
from fedgd.theory.objective import Objective
from fedgd.theory.optimum import Optimum, find_optimum
from fedgd.theory.problem import Problem, describe_problem, with_waypoints
from fedgd.theory.verdict import REPEATS_FOR_A_VERDICT

MAX_NUMBERS = 250_000_000
"""The largest table that a run keeps: repeats × parameters, × clients or × rounds."""
Solve = Callable[[Objective, float], Optimum | None]
"""Finds f* in the ball of a radius."""


@dataclass(frozen=True, eq=False)
class Plan:
    scenario: Scenario
    facts: Facts
    model: Model
    estimator: Estimator
    """How ĝ is made: cohorts, batches, clips and noise."""
    privacy: Mechanism | None
    problem: Problem
    """The rounds, the steps, the ball, and the constants of the bounds."""
    guarantee: Bound | None
    """The tightest bound that applies."""
    repeats: int
    optimum: Optimum | None
    """Known beforehand only where the plan may read the rows."""

    @property
    def rounds(self) -> int:
        return self.problem.rounds

    @property
    def shown_bound(self) -> Bound | None:
        """The guarantee, or where a clip acts, the extended bound."""
        return self.guarantee or bounds.tightest(self.problem, extended=True)

    @property
    def dtype(self) -> type[np.floating]:
        """Clients use single precision wherever its rounding is lost in the run's own noise."""
        p = self.problem
        scale = max(x for x in (p.gradient_bound, p.smoothness * p.distance, 0) if x < math.inf)
        noisy = min(p.variance, p.variance_at_optimum) > (1e-4 * scale) ** 2
        return np.float32 if noisy or not isinstance(self.model, Linear) else np.float64

    @cached_property
    def iterate_weights(self) -> Floats:
        """Of w₀ … w_T in the final model. All zero where that is simply the last iterate."""
        weights = np.zeros(self.rounds + 1)
        if self.guarantee and (q := self.guarantee.quantity).weights and q.measure == "gap":
            span = np.arange(self.rounds) + q.shift
            weights[span] = q.weights(self.problem, span)
        return weights


def pooled_objective(scenario: Scenario, facts: Facts, model: Model, rows: Rows) -> Objective:
    weights = np.repeat(_shares(scenario, facts) / facts.sizes, facts.sizes)
    return Objective(model, rows, weights, scenario.model.l2)


def make_plan(
    scenario: Scenario, facts: Facts, model: Model, rows: Rows | None = None,
    solve: Solve = find_optimum,
) -> Plan:  # fmt: skip
    """`rows`, everyone's training rows, sharpen the constants. A private plan never reads them."""
    check_combination(scenario)
    if rows and scenario.privacy is None:
        model.calibrate(rows)
    readable = rows is not None and scenario.privacy is None and isinstance(model, Linear)
    pooled = pooled_objective(scenario, facts, model, rows) if rows and readable else None
    radius = _radius(scenario, model, pooled, solve)
    estimator, privacy, rounds = _estimator(scenario, facts, model, radius)
    lengths = {"parameters": model.size, "clients": len(facts.sizes), "rounds": rounds}
    _check_size(scenario.repeats or 1, **lengths)  # before the wait for f*
    optimum = solve(pooled, radius) if pooled else None
    problem = describe_problem(scenario, model, estimator, rounds, radius, pooled, optimum)
    problem = _with_step(scenario, model, estimator, problem)
    if pooled and optimum and scenario.server.radius == "auto" and problem.projects:
        problem = with_waypoints(problem, pooled, optimum)
    guarantee = bounds.tightest(problem)
    repeats = scenario.repeats or (REPEATS_FOR_A_VERDICT if guarantee and not problem.exact else 1)
    _check_size(repeats, **lengths)
    return Plan(scenario, facts, model, estimator, privacy, problem, guarantee, repeats, optimum)


def _check_size(repeats: int, **lengths: int) -> None:
    for name, length in lengths.items():
        if repeats * length > MAX_NUMBERS:
            raise InputError(
                f"{repeats:,} repeats × {length:,} {name} need about "
                f"{repeats * length * 32 / 1e9:,.0f} GB of memory. The limit on that product is "
                f"{MAX_NUMBERS:,}: lower one of the two."
            )


def _shares(scenario: Scenario, facts: Facts) -> Floats:
    by_client = scenario.privacy is not None and scenario.privacy.unit == "client"
    equal = (scenario.clients.weights or ("equal" if by_client else "rows")) == "equal"
    sizes = np.ones(len(facts.sizes)) if equal else facts.sizes
    return sizes / float(sizes.sum())


def _radius(scenario: Scenario, model: Model, pooled: Objective | None, solve: Solve) -> float:
    """A ball only where it buys a bound: a minimiser, a public B, or a finite G."""
    if scenario.server.radius != "auto":
        return scenario.server.radius
    free = model.constants(math.inf, pooled.curvature if pooled else None)
    if not (isinstance(model, Linear) and free.convex and 0 < model.row_norm < math.inf):
        return math.inf
    if free.gradient_bound < math.inf:
        has_minimiser = scenario.model.l2 > 0 and scenario.privacy is None
        return math.inf if has_minimiser else tuning.radius(scenario, model)
    if pooled is None:
        return tuning.radius(scenario, model)
    # Least squares. A ball would hide a chosen step that diverges, and disturb known answers.
    if scenario.server.step != "auto" or scenario.data.source == "quadratic":
        return math.inf
    found = solve(pooled, 1e3 * tuning.wide_radius(model) or 1.0)
    assert found is not None
    return float(f"{2.5 * np.linalg.norm(found.point):.2g}") or 1.0


def _estimator(
    scenario: Scenario, facts: Facts, model: Model, radius: float
) -> tuple[Estimator, Mechanism | None, int]:
    clients, terms, count = scenario.clients, scenario.privacy, len(facts.sizes)
    if (clients.per_round or 0) > count:
        raise InputError(
            f"clients.per_round = {clients.per_round} is more than the {count} clients"
        )
    record = terms is not None and terms.unit == "record"
    scheme = clients.batching or ("poisson" if record else "fixed")
    batches = Batches(facts.sizes, clients.batch, scheme)
    fixed = clients.sampling == "fixed"
    cohorts = Cohorts(
        _shares(scenario, facts), clients.per_round or count, fixed, 1 - clients.dropout
    )
    steps = np.full(count, clients.local_steps)
    if clients.local_epochs:
        steps = clients.local_epochs * -(-facts.sizes // batches.divisors)
    stages = (noise_stage(scenario.noise, model.size, count),) if scenario.noise else ()
    estimator = Estimator(cohorts, batches, steps, model.size, stages=stages)
    if terms is None:
        return estimator, None, _rounds(scenario, model, lambda rounds: estimator)

    longest = model.constants(radius).gradient_bound * (1 if record else batches.overshoot)
    if not isinstance(terms.clip, str):
        clip = terms.clip
    elif longest == math.inf or (clients.trains_locally and not record):
        raise InputError(
            f'privacy.clip = "{terms.clip}" needs a certified bound on what is clipped, and this '
            "scenario has none. Give privacy.clip a number, such as 1.0."
        )
    elif terms.clip == "accurate" and isinstance(model, Linear):
        clip = tuning.accurate_clip(model)
    else:
        clip = longest
    cohorts = with_quorum(terms, cohorts)

    def private(rounds: int) -> tuple[Estimator, Mechanism, int]:
        privacy = build_mechanism(terms, clip, cohorts, batches, steps, model.size, rounds)
        noisy = replace(
            estimator,
            cohorts=cohorts,
            record_clip=clip if record else math.inf,
            message_clip=math.inf if record else clip,
            stages=(privacy.stage, *stages) if privacy.stage else stages,
            central_noise=privacy.central_noise,
        )
        return noisy, privacy, privacy.rounds

    return private(_rounds(scenario, model, lambda rounds: private(rounds)[0]))


def _rounds(scenario: Scenario, model: Model, estimator_for: Callable[[int], Estimator]) -> int:
    if scenario.rounds != "auto":
        return scenario.rounds
    if not isinstance(model, Linear):
        raise InputError('rounds = "auto" is for linear models; give rounds a number')
    return tuning.rounds(scenario, estimator_for)


def _with_step(scenario: Scenario, model: Model, estimator: Estimator, problem: Problem) -> Problem:
    server, clients = scenario.server, scenario.clients
    problem = replace(problem, schedule=server.schedule or "constant")
    if clients.trains_locally:
        unit = 1.0
    elif clients.local_step_size:
        unit = clients.local_step_size  # one local step is a plain gradient step of that size
    else:
        unit = None
    if not isinstance(server.step, str):
        return replace(problem, step=server.step * (unit or 1))
    if server.step != "auto":
        if not 0 < problem.smoothness < math.inf:
            raise InputError(f'server.step = "{server.step}": this model has no certified M')
        return replace(problem, step=(1 if server.step == "1/M" else 0.5) / problem.smoothness)
    if server.optimizer == "adam":
        return replace(problem, step=0.01)
    # Momentum sums about 1/(1 − β) gradients into each step.
    damping = 1 - server.momentum if server.optimizer == "momentum" else 1.0
    if unit:
        return replace(problem, step=unit * damping)
    if not isinstance(model, Linear):
        raise InputError("a network has no automatic step; give server.step a number, such as 0.1")
    if step := tuning.private_step(scenario, model, estimator, problem):
        return replace(problem, step=step * damping)
    plain = replace(problem, departure=None, clipping=None, bias=0.0)
    # A ball can void every bound of a non-convex loss, whose step is still a good one.
    for trial in (plain, replace(plain, projects=False)):
        if best := bounds.with_best_step(trial, server.schedule):
            return replace(problem, step=best.step * damping, schedule=best.schedule)
    raise InputError(
        f'server.step = "auto" needs a bound, and none applies: '
        f"{bounds.second_moment_bound(plain).obstacle(plain, any_step=True) or 'w₀ is optimal'}. "
        "Or give server.step a number."
    )

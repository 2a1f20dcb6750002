"""The convergence bounds. Each is one entry: assumptions, formula and step rule.

w₀ is the start, and round t queries g at w_{t−1} and yields w_t. Δ_k = f(w_k) − f*.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Literal, get_args

import numpy as np
from scipy.special import digamma

from fedgd.randomness import Floats, Ints
from fedgd.scenario.training import ScheduleName
from fedgd.theory.problem import ROUNDING, SCHEDULES, Problem

Measure = Literal["gap", "distance", "gradient", "gradient sum", "descent"]
"""Of one iterate, from the one that says most of a model to the one that says least."""


@dataclass(frozen=True)
class Quantity:
    """What a bound limits after t rounds: the last value of a measure, or a weighted mean."""

    words: str
    measure: Measure
    weights: Callable[[Problem, Ints], Floats] | None = None
    """Of iterate k in the mean."""
    shift: int = 0
    """The mean is over shift ≤ k < t + shift: 0 for the points queried, 1 for those produced."""


def _even(p: Problem, k: Ints) -> Floats:
    return np.ones(k.shape)


MEAN_GAP = Quantity("mean gap", "gap", _even)
MEAN_GAP_AFTER = Quantity("mean gap after each step", "gap", _even, shift=1)
STEP_WEIGHTED_GAP = Quantity(
    "step-weighted mean gap", "gap", lambda p, k: SCHEDULES[p.schedule](k + 1)
)
LATE_WEIGHTED_GAP = Quantity("round-weighted mean gap", "gap", lambda p, k: k + 1.0)
LAST_GAP = Quantity("final gap", "gap")
LAST_DISTANCE = Quantity("final ‖w − w*‖²", "distance")
MEAN_GRADIENT = Quantity("mean ‖∇f‖²", "gradient", _even)
GRADIENT_SUM = Quantity("Σ‖∇f‖²", "gradient sum")
DESCENT = Quantity("largest ‖∇f‖² over the drop in f", "descent")

Assumption = Callable[[Problem], str | None]
"""Says how the assumption fails, or None if it is certified."""


def _assume(holds: Callable[[Problem], bool], otherwise: str) -> Assumption:
    return lambda p: None if holds(p) else otherwise


def _step_limit(name: str, limit: Callable[[Problem], float], strict: bool = False) -> Assumption:
    def check(p: Problem) -> str | None:
        if p.step < limit(p) if strict else p.step <= limit(p) * ROUNDING:
            return None
        return f"η = {p.step:.3g} {'≥' if strict else '>'} {name} = {limit(p):.3g}"

    return check


def _step_equal(name: str, value: Callable[[Problem], float]) -> Assumption:
    def check(p: Problem) -> str | None:
        equal = math.isclose(p.step, value(p), rel_tol=1e-9)
        return None if equal else f"η = {p.step:.3g} is not {name} = {value(p):.3g}"

    return check


def finite_second_moment(p: Problem) -> str | None:
    if p.second_moment < math.inf:
        return None
    if p.departure:
        return p.departure
    if p.loss_second_moment < math.inf:
        return f"η = {p.step:.3g} > 1/λ = {1 / p.l2:.3g}, so w has no bound; set server.radius"
    return "gradients have no certified bound, so no finite L² holds; set server.radius or a clip"


CONVEX = _assume(lambda p: p.convex, "the loss is not convex")
MINIMISER = _assume(
    lambda p: p.distance < math.inf, "f may have no minimiser; set model.l2 or server.radius"
)
STRONG = _assume(lambda p: p.strong_convexity > 0, "f is not strongly convex; set model.l2")
SMOOTH = _assume(lambda p: p.smoothness < math.inf, "f has no certified smoothness M")
EXACT = _assume(lambda p: p.exact, "the gradients are noisy")
VARIANCE = _assume(lambda p: p.variance < math.inf, "the variance has no bound; set server.radius")
FREE = _assume(lambda p: not p.projects, "the iterate is projected onto a ball")
INTERIOR = _assume(lambda p: p.interior, "the minimiser may lie on the ball's surface")
START = _assume(lambda p: p.starting_gap < math.inf, "f(w₀) has no certified bound")
AT_OPTIMUM = _assume(
    lambda p: p.expected_smoothness + p.variance_at_optimum < math.inf,
    "the variance at w* is known only for additive noise, on data that the plan may read",
)
WAYPOINTS = _assume(
    lambda p: bool(p.waypoints), "it is for an automatic ball, on data that the plan may read"
)
BIAS = _assume(lambda p: p.bias < math.inf, "the clip's bias has no bound")
BALL = _assume(lambda p: p.radius < math.inf, "there is no ball to bound the effect of the bias")
UP_TO_1_M = _step_limit("1/M", lambda p: 1 / p.smoothness)
BELOW_2_M = _step_limit("2/M", lambda p: 2 / p.smoothness, strict=True)
LECTURE_STEP = _step_equal("1/(2M)", lambda p: 1 / (2 * p.smoothness))
STEP_1_MU = _step_equal("1/μ", lambda p: 1 / p.strong_convexity)


@dataclass(frozen=True)
class Bound:
    name: str
    formula: str
    quantity: Quantity
    needs: tuple[Assumption, ...]
    value: Callable[[Problem, Ints], Floats]
    """After t rounds."""
    rule: Callable[[Problem], float]
    """The step that it recommends for T rounds."""
    step_needs: tuple[Assumption, ...] = ()
    schedules: tuple[ScheduleName, ...] = ("constant",)
    extended: bool = False
    """Whether it is for a clip that acts, which puts the run outside the guarantee."""

    def obstacle(self, p: Problem, any_step: bool = False) -> str | None:
        """The first assumption that fails."""
        clipping = (None if p.clipping else "the clip never acts") if self.extended else p.clipping
        if (
            reason := p.departure
            or clipping
            or next(filter(None, (f(p) for f in self.needs)), None)
        ):
            return reason
        if p.schedule not in self.schedules:
            return f'it needs the schedule "{self.schedules[0]}"'
        return None if any_step else next(filter(None, (f(p) for f in self.step_needs)), None)

    def final(self, p: Problem) -> float:
        return float(self.value(p, np.array([p.rounds]))[0])


def _over(top: float, bottom: float) -> float:
    """A step rule's ratio. With no noise, or no distance to go, the rule sets no limit."""
    return top / bottom if top and bottom else math.inf


def _log_rule(p: Problem, factor: float) -> float:
    return _over(0 if p.exact else math.log(p.rounds), factor * p.strong_convexity * p.rounds)


def descent_rate(p: Problem) -> float:
    """An exact step lowers f by at least this times ‖∇f‖²."""
    return p.step * (1 - p.smoothness * p.step / 2)


def _travel(p: Problem, t: Ints) -> Floats:
    return p.distance**2 / (2 * p.step * t)


def _decay(p: Problem, rate: float, t: Ints) -> Floats:
    return np.power(max(1 - rate * p.step * p.strong_convexity, 0.0), t)


def _any_steps(p: Problem, t: Ints) -> Floats:
    steps = p.steps()
    moved, jitter = steps.cumsum()[t - 1], (steps**2).cumsum()[t - 1]
    return np.asarray((p.distance**2 + p.second_moment * jitter) / (2 * moved))


def _as_gap(bound: Bound) -> Bound:
    """Where f is smooth and ∇f(w*) = 0, Δ ≤ (M/2)‖w − w*‖²."""
    return replace(
        bound,
        name=f"{bound.name}, as a gap",
        formula=f"(M/2)({bound.formula})",
        quantity=LAST_GAP,
        needs=(*bound.needs, SMOOTH, INTERIOR),
        value=lambda p, t: p.smoothness / 2 * bound.value(p, t),
    )


def _with_bias(bound: Bound) -> Bound:
    return replace(
        bound,
        name=f"{bound.name}, extended",
        formula=f"{bound.formula} + 2bR",
        needs=(*bound.needs, BIAS, BALL),
        value=lambda p, t: bound.value(p, t) + 2 * p.bias * p.radius,
        extended=True,
    )


def _by_waypoint(bound: Bound) -> Bound:
    """For a bound whose proof compares with any point u of the ball, and not only with w*."""

    def value(p: Problem, t: Ints) -> Floats:
        each = (gap + bound.value(replace(p, distance=far), t) for far, gap in p.waypoints)
        return reduce(np.minimum, each)

    return replace(
        bound,
        name=f"{bound.name}, by a nearer point",
        formula=f"f(u) − f* + {bound.formula.replace('B²', '‖u‖²')}",
        needs=(*bound.needs, WAYPOINTS),
        value=value,
    )


_EXACT_SMOOTH = (EXACT, SMOOTH, FREE, START)


def _exact_constant(
    name: str, formula: str, quantity: Quantity, step: Assumption, value: Callable[[Problem], float]
) -> Bound:
    """For exact descent on a smooth f, and the same in every round."""
    return Bound(
        name, formula, quantity, _EXACT_SMOOTH, lambda p, t: np.full(t.shape, value(p)),
        lambda p: 1 / p.smoothness, (step,),
    )  # fmt: skip


# fmt: off
_CONVEX = Bound(
    "convex", "B²/(2ηt) + ηL²/2", MEAN_GAP, (CONVEX, MINIMISER, finite_second_moment),
    lambda p, t: _travel(p, t) + p.step * p.second_moment / 2,
    lambda p: _over(p.distance, math.sqrt(p.second_moment * p.rounds)),
)
_CONVEX_FALLING = Bound(
    "convex, falling steps", "(B² + L²Ση²)/(2Ση)", STEP_WEIGHTED_GAP, _CONVEX.needs, _any_steps,
    lambda p: _over(p.distance, math.sqrt(p.second_moment)),
    schedules=("1/sqrt(t)", "1/t", "2/(t+1)"),
)
# An exact projected step never raises f, so the mean's bound covers the last iterate.
_EXACT_PROJECTED = Bound(
    "exact convex, projected", "B²/(2ηt)", LAST_GAP, (EXACT, CONVEX, MINIMISER, SMOOTH),
    _travel, lambda p: 1 / p.smoothness, (UP_TO_1_M,),
)
_SMOOTH_CONVEX = Bound(
    "smooth convex", "B²/(2ηt) + ησ²/max(1, 2 − 2Mη)", MEAN_GAP_AFTER,
    (CONVEX, MINIMISER, SMOOTH, VARIANCE),
    lambda p, t: _travel(p, t) + p.step * p.variance / max(1, 2 - 2 * p.smoothness * p.step),
    lambda p: min(1 / p.smoothness, _over(p.distance, math.sqrt(2 * p.variance * p.rounds))),
    (UP_TO_1_M,),
)
_NON_CONVEX = Bound(
    "non-convex", "C/(ηt) + MηL²/2", MEAN_GRADIENT, (SMOOTH, FREE, START, finite_second_moment),
    lambda p, t: p.starting_gap / (p.step * t) + p.smoothness * p.step * p.second_moment / 2,
    lambda p: math.sqrt(_over(2 * p.starting_gap, p.smoothness * p.rounds * p.second_moment)),
)
_NON_CONVEX_VARIANCE = Bound(
    "non-convex, by variance", "(2C/(ηt) + Mησ²)/(2 − Mη)", MEAN_GRADIENT,
    (SMOOTH, FREE, START, VARIANCE),
    lambda p, t: (p.starting_gap / t + p.smoothness * p.step**2 * p.variance / 2) / descent_rate(p),
    lambda p: min(
        1 / p.smoothness, math.sqrt(_over(2 * p.starting_gap, p.smoothness * p.rounds * p.variance))
    ),
    (BELOW_2_M,),
)
_CONTRACTION = Bound(
    "contraction", "(1 − ημ)^(2t) B² + ησ²/(μ(2 − ημ))", LAST_DISTANCE,
    (CONVEX, STRONG, MINIMISER, SMOOTH, VARIANCE),
    lambda p, t: _decay(p, 1, 2 * t) * p.distance**2
    + p.step * p.variance / (p.strong_convexity * (2 - p.step * p.strong_convexity)),
    lambda p: min(2 / (p.smoothness + p.strong_convexity), _log_rule(p, 2)),
    (_step_limit("2/(M + μ)", lambda p: 2 / (p.smoothness + p.strong_convexity)),),
)
_STRONG_NEEDS = (CONVEX, STRONG, finite_second_moment)
_STRONG_DISTANCE = Bound(
    "strongly convex, 1/t steps, distance", "L²/(μ²t)", LAST_DISTANCE, _STRONG_NEEDS,
    lambda p, t: p.second_moment / (p.strong_convexity**2 * t),
    lambda p: 1 / p.strong_convexity, (STEP_1_MU,), ("1/t",),
)
_AT_OPTIMUM_STRONG = Bound(
    "strongly convex, noise at w*", "(1 − ημ)^t B² + 2ησ*²/μ", LAST_DISTANCE,
    (CONVEX, STRONG, MINIMISER, FREE, AT_OPTIMUM),
    lambda p, t: _decay(p, 1, t) * p.distance**2
    + 2 * p.step * p.variance_at_optimum / p.strong_convexity,
    lambda p: min(1 / (2 * p.expected_smoothness), _log_rule(p, 1)),
    (_step_limit("1/(2𝓛)", lambda p: 1 / (2 * p.expected_smoothness)),),
)
_EXACT_CONVEX = (EXACT, CONVEX, MINIMISER, SMOOTH, FREE)

BOUNDS = (
    _CONVEX,
    _CONVEX_FALLING,
    _EXACT_PROJECTED,
    _SMOOTH_CONVEX,
    *map(_by_waypoint, (_CONVEX, _CONVEX_FALLING, _EXACT_PROJECTED, _SMOOTH_CONVEX)),
    Bound(
        "convex, noise at w*", "(B²/(2ηt) + ησ*²)/(1 − 2η𝓛)", MEAN_GAP,
        (CONVEX, MINIMISER, FREE, AT_OPTIMUM),
        lambda p, t: (_travel(p, t) + p.step * p.variance_at_optimum)
        / (1 - 2 * p.step * p.expected_smoothness),
        lambda p: min(
            1 / (4 * p.expected_smoothness),
            _over(p.distance, math.sqrt(2 * p.variance_at_optimum * p.rounds)),
        ),
        (_step_limit("1/(2𝓛)", lambda p: 1 / (2 * p.expected_smoothness), strict=True),),
    ),
    Bound(
        "smooth strongly convex", "(1 − ημ)^t C + ηMσ²/(2μ)", LAST_GAP,
        (CONVEX, STRONG, SMOOTH, FREE, START, VARIANCE),
        lambda p, t: _decay(p, 1, t) * p.starting_gap
        + p.step * p.smoothness * p.variance / (2 * p.strong_convexity),
        lambda p: min(1 / p.smoothness, _log_rule(p, 1)),
        (UP_TO_1_M,),
    ),
    Bound(
        "strongly convex, 1/t steps", "L²(1 + 1/2 + … + 1/t)/(2μt)", MEAN_GAP, _STRONG_NEEDS,
        lambda p, t: p.second_moment * (digamma(t + 1) + np.euler_gamma)
        / (2 * p.strong_convexity * t),
        lambda p: 1 / p.strong_convexity, (STEP_1_MU,), ("1/t",),
    ),
    Bound(
        "strongly convex, 2/(t+1) steps", "2L²/(μ(t + 1))", LATE_WEIGHTED_GAP, _STRONG_NEEDS,
        lambda p, t: 2 * p.second_moment / (p.strong_convexity * (t + 1)),
        lambda p: 1 / p.strong_convexity, (STEP_1_MU,), ("2/(t+1)",),
    ),
    *(_as_gap(bound) for bound in (_CONTRACTION, _STRONG_DISTANCE, _AT_OPTIMUM_STRONG)),
    _CONTRACTION,
    _STRONG_DISTANCE,
    _AT_OPTIMUM_STRONG,
    Bound(
        "exact convex, lecture form", "(2MB² + C)/t", MEAN_GAP, (*_EXACT_CONVEX, START),
        lambda p, t: (2 * p.smoothness * p.distance**2 + p.starting_gap) / t,
        lambda p: 1 / (2 * p.smoothness), (LECTURE_STEP,),
    ),
    Bound(
        "exact convex", "(B²/(2η) + C)/t", MEAN_GAP, (*_EXACT_CONVEX, START),
        lambda p, t: _travel(p, t) + p.starting_gap / t,
        lambda p: 1 / p.smoothness, (UP_TO_1_M,),
    ),
    Bound(
        "exact convex, last iterate", "MB²/(4Mηt + 2)", LAST_GAP, _EXACT_CONVEX,
        lambda p, t: p.smoothness * p.distance**2 / (4 * p.smoothness * p.step * t + 2),
        lambda p: 1 / p.smoothness, (UP_TO_1_M,),
    ),
    Bound(
        "exact non-convex, lecture form", "4MC/t", MEAN_GRADIENT, _EXACT_SMOOTH,
        lambda p, t: 4 * p.smoothness * p.starting_gap / t,
        lambda p: 1 / (2 * p.smoothness), (LECTURE_STEP,),
    ),
    Bound(
        "exact non-convex", "C/(η(1 − Mη/2)t)", MEAN_GRADIENT, _EXACT_SMOOTH,
        lambda p, t: p.starting_gap / (descent_rate(p) * t),
        lambda p: 1 / p.smoothness, (BELOW_2_M,),
    ),
    _NON_CONVEX_VARIANCE,
    _NON_CONVEX,
    _exact_constant(
        "gradient sum, lecture form", "4MC", GRADIENT_SUM, LECTURE_STEP,
        lambda p: 4 * p.smoothness * p.starting_gap,
    ),
    _exact_constant(
        "gradient sum", "C/(η(1 − Mη/2))", GRADIENT_SUM, BELOW_2_M,
        lambda p: p.starting_gap / descent_rate(p),
    ),
    _exact_constant(
        "descent lemma, lecture form", "4M", DESCENT, LECTURE_STEP, lambda p: 4 * p.smoothness
    ),
    _exact_constant(
        "descent lemma", "1/(η(1 − Mη/2))", DESCENT, BELOW_2_M, lambda p: 1 / descent_rate(p)
    ),
    _with_bias(_CONVEX),
    _with_bias(_CONVEX_FALLING),
    Bound(
        "non-convex, extended", "2C/(ηt) + Mησ² + b²", MEAN_GRADIENT,
        (*_NON_CONVEX_VARIANCE.needs, BIAS),
        lambda p, t: 2 * p.starting_gap / (p.step * t)
        + p.smoothness * p.step * p.variance + p.bias**2,
        _NON_CONVEX_VARIANCE.rule, (UP_TO_1_M,), extended=True,
    ),
)
# fmt: on
BY_NAME = {bound.name: bound for bound in BOUNDS}


def second_moment_bound(p: Problem) -> Bound:
    """The bound that asks only for the guarantee itself: E g = ∇f and E‖g‖² ≤ L²."""
    if not p.convex:
        return _NON_CONVEX
    return _CONVEX if p.schedule == "constant" else _CONVEX_FALLING


def _rank(bound: Bound, p: Problem) -> tuple[int, float]:
    """Only bounds on one measure can be compared, and one on the gap says the most."""
    return get_args(Measure).index(bound.quantity.measure), bound.final(p)


def tightest(p: Problem, extended: bool = False) -> Bound | None:
    usable = [bound for bound in BOUNDS if bound.extended == extended and not bound.obstacle(p)]
    return min(usable, key=lambda bound: _rank(bound, p), default=None)


def with_best_step(p: Problem, schedule: ScheduleName | None) -> Problem | None:
    """The problem with the step rule, and unless given the schedule, whose bound ends lowest."""
    options = []
    for bound in BOUNDS:
        trial = replace(p, step=0.0, schedule=schedule or bound.schedules[0])
        if not bound.obstacle(trial, any_step=True):
            trial = replace(trial, step=bound.rule(trial))
            # Exact steps past 2/M swing to and fro, whatever a loose bound prefers.
            limit = 2 / p.smoothness if p.exact and p.smoothness < math.inf else math.inf
            steady = trial.step < limit or (schedule and trial.step < math.inf)
            if trial.step > 0 and steady and not bound.obstacle(trial):
                options.append((_rank(bound, trial), trial))
    return min(options, key=lambda option: option[0])[1] if options else None

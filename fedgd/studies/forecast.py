"""The final gap without training, from a quadratic model of f.

Along each eigenvector of the Hessian, with eigenvalue h, the error follows e ← (1 − ηh)e − ηξ, so
its mean and variance have a recursion, as have those of the averaged iterate. A loss that is not
quadratic curves differently far from w*, so the model is taken about the expected iterate, afresh
about twenty times in a thousand rounds; it ends as the model at w*. The variance of ξ comes from
the code that a run uses. All this reads everyone's rows: it is the observer's, and outside ε.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from fedgd.data.federation import Rows
from fedgd.models.linear import Linear
from fedgd.observer.draws import Draws, cost_of_a_draw
from fedgd.planning import Plan, pooled_objective
from fedgd.randomness import Floats, Randomness
from fedgd.theory.objective import Objective, squares
from fedgd.theory.optimum import Optimum, find_optimum, torch_threads_only

MAX_PARAMETERS = 1000
MAX_FLOPS = 1e10
"""Of one Hessian."""
DRAWS_FLOPS = 1e9
STRETCH = 1.4
"""The model is taken afresh each time that the round has grown by this factor."""


class NoForecast(Exception):
    """Says which assumption of the quadratic model fails."""


@dataclass(frozen=True, eq=False)
class Spread:
    """The distribution of w − w*, taken as independent along the axes."""

    axes: Floats
    """One in each column."""
    mean: Floats
    variance: Floats

    def gap(self, curvature: Floats) -> float:
        return float(curvature @ (self.mean**2 + self.variance)) / 2

    def along(self, axes: Floats) -> Spread:
        turn = self.axes.T @ axes
        return Spread(axes, self.mean @ turn, self.variance @ turn**2)


@torch_threads_only()
def final_gap(plan: Plan, rows: Rows) -> float:
    """The expected gap of the model that a run would save."""
    model, problem = plan.model, plan.problem
    if problem.departure:
        raise NoForecast(problem.departure)
    if not isinstance(model, Linear) or not problem.convex:
        raise NoForecast("the loss is not convex, so there is no one optimum to expand about")
    if model.loss.curvature[1] == math.inf:
        raise NoForecast("the loss has a kink, so no quadratic model fits it")
    if model.size > MAX_PARAMETERS or 2 * len(rows) * model.size**2 > MAX_FLOPS:
        raise NoForecast(f"the Hessian of {model.size:,} parameters would cost as much as a run")
    objective = pooled_objective(plan.scenario, plan.facts, model, rows)
    optimum = plan.optimum or find_optimum(objective, problem.radius)
    if optimum is None:
        raise NoForecast("f may have no minimiser; set model.l2")
    if optimum.on_boundary:
        raise NoForecast("the projection acts, as the optimum lies on the ball's surface")
    return Forecaster(plan, objective, optimum).final_gap()


class Forecaster:
    def __init__(self, plan: Plan, objective: Objective, optimum: Optimum) -> None:
        self.plan, self.objective, self.optimum = plan, objective, optimum
        self.draws = int(np.clip(DRAWS_FLOPS / cost_of_a_draw(plan), 32, 512))
        # No run uses these draws, and a fixed key gives the same forecast every time.
        self._randomness = Randomness(0)
        self._source = Draws(plan, objective.rows, self.draws, self._randomness)

    def final_gap(self) -> float:
        plan, steps, weights = self.plan, self.plan.problem.steps(), self.plan.iterate_weights
        weights = (
            weights / weights.sum() if weights.any() else np.eye(1, len(weights), len(steps))[0]
        )
        zero, axes = np.zeros(plan.model.size), np.eye(plan.model.size)
        now = Spread(axes, plan.model.start() - self.optimum.point, zero)
        saved, covariance = Spread(axes, weights[0] * now.mean, zero), zero
        at_optimum, first = self._errors(Spread(axes, zero, zero)), 0
        while first < len(steps):
            last = min(math.ceil(STRETCH * first + 0.5), len(steps))
            h, axes, gradient = self._expand(now)
            if steps[first] * h[-1] >= 2:
                raise NoForecast(f"the step is past the stable limit, {2 / h[-1]:.3g}")
            covariance = covariance @ (now.axes.T @ axes) ** 2
            now, saved = now.along(axes), saved.along(axes)
            # Sampling noise grows with the distance from w*, about in proportion to the gap.
            floor, here = (np.square(e @ axes).sum(axis=0) for e in (at_optimum, self._errors(now)))
            growth = (here - floor) / now.gap(h) if now.gap(h) > 1e-9 * floor.sum() else zero
            pull = gradient @ axes - h * now.mean
            for step, weight in zip(steps[first:last], weights[first + 1 : last + 1], strict=True):
                keep, noise = 1 - step * h, np.maximum(floor + growth * now.gap(h), 0)
                variance = keep**2 * now.variance + step**2 * noise
                if not variance.sum() < 1e12 * (1 + plan.problem.distance**2):
                    raise NoForecast("the noise grows faster than this step contracts it")
                now, covariance = (
                    Spread(axes, keep * now.mean - step * pull, variance),
                    keep * covariance,
                )
                if weight:
                    widened = saved.variance + weight * (2 * covariance + weight * variance)
                    saved = Spread(axes, saved.mean + weight * now.mean, widened)
                    covariance = covariance + weight * variance
            first = last
        self._errors(now)
        return self._gap(saved)

    def _centre(self, spread: Spread) -> Floats:
        return np.asarray(self.optimum.point + spread.axes @ spread.mean)

    def _expand(self, spread: Spread) -> tuple[Floats, Floats, Floats]:
        """At its mean: the Hessian's eigenvalues, rising, and eigenvectors, and the gradient."""
        w = self._centre(spread)
        curvature, axes = np.linalg.eigh(_hessian(self.objective, w))
        return np.maximum(curvature, 0), axes, self.objective.value_and_gradient(w[None])[1][0]

    def _points(self, spread: Spread) -> Floats:
        normal = self._randomness.stream("forecast").normal(self.draws, len(spread.mean)).numpy()
        return np.asarray(
            self._centre(spread) + (np.sqrt(spread.variance) * normal) @ spread.axes.T
        )

    def _errors(self, spread: Spread) -> Floats:
        """E, such that EᵀE is the covariance of g where the iterate has this spread."""
        plan, estimator, points = self.plan, self.plan.estimator, self._points(spread)
        if plan.problem.projects and np.mean(squares(points) > plan.problem.radius**2) > 0.1:
            raise NoForecast("the projection would act, as the iterate reaches the ball's surface")
        cohorts = [self._source.cohorts(round) for round in (1, 2)]
        if plan.problem.clipping and self._source.block.probe(1, points, cohorts[0])[0]:
            raise NoForecast("the clip acts, which moves the point that the run converges to")
        sampled = not (estimator.cohorts.everyone and estimator.batches.full)
        if not sampled and all(stage.perturbation.additive for stage in estimator.stages):
            return math.sqrt(plan.problem.variance / estimator.size) * np.eye(estimator.size)
        one, other = (
            self._source.gradients(t, points, asked) for t, asked in enumerate(cohorts, 1)
        )
        return np.asarray((one - other) / math.sqrt(2 * self.draws))

    def _gap(self, saved: Spread) -> float:
        """The true gap at the mean, and the model's for the spread about it."""
        h, axes, _ = self._expand(saved)
        at_mean = float(self.objective.value(self._centre(saved)[None])[0])
        gap = max(at_mean - self.optimum.lower_bound, 0) + float(h @ saved.along(axes).variance) / 2
        true = float(self.objective.value(self._points(saved)).mean()) - self.optimum.lower_bound
        if abs(true - gap) > max(min(true, gap), 1e-9 * at_mean + 1e-15):  # by a factor of 2
            raise NoForecast("the noise carries the model beyond where f is nearly quadratic")
        return gap


def _hessian(objective: Objective, w: Floats) -> Floats:
    """Σ γ_j D_j ⊗ x_j x_jᵀ + λI, with each D_j from central differences of the loss's slope."""
    model, rows = objective.model, objective.rows
    assert isinstance(model, Linear)
    hessian = torch.zeros(model.outputs, model.width, model.outputs, model.width).double()
    nudges = 1e-4 * torch.eye(model.outputs).double()[..., None]
    for part, x, scores in model.scores(w[None], rows.x):
        batch = model.batch(x[None, None], torch.from_numpy(rows.y[part])[None, None])
        ahead, behind = (model.loss.slope(scores + n, batch.y) for n in (nudges, -nudges))
        second = (ahead - behind) / 2e-4 * torch.from_numpy(objective.weights[part])
        for output, curves in enumerate(second):
            hessian[output] += torch.einsum("kr,ri,rj->ikj", curves, batch.x[0, 0], batch.x[0, 0])
    return np.asarray(hessian.view(model.size, -1).numpy() + objective.l2 * np.eye(model.size))

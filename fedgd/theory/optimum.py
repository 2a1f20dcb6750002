"""f* of a convex objective over a ball, with a certificate that holds however the solver did."""

import contextlib
import copy
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import OptimizeResult, minimize
from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

from fedgd.models.linear import Linear
from fedgd.randomness import Floats
from fedgd.theory.objective import Objective

SOLVER_FLOPS = 2e11
"""What one solve may cost. Past it the certificate is wider, and stays true."""
SOLVED = 1e-6
"""Under this slack, ŵ may stand for the minimiser."""
_POOLS, _POOLS_LOCK = ThreadpoolController(), threading.RLock()


@dataclass(frozen=True, eq=False)
class Optimum:
    point: Floats
    """ŵ, inside the ball."""
    objective: float
    """f(ŵ)"""
    slack: float
    """f(ŵ) − slack ≤ f*"""
    error: float
    """‖ŵ − w*‖ is at most this. inf without strong convexity."""
    on_boundary: bool

    @property
    def lower_bound(self) -> float:
        return self.objective - self.slack


def project(w: Floats, radius: float) -> Floats:
    length = float(np.linalg.norm(w))
    return w if length <= radius else w * (radius / length)


@contextlib.contextmanager
def torch_threads_only() -> Iterator[None]:
    """For code that alternates between torch and numpy's or scipy's linear algebra.

    Each has threads that spin while they wait, and together they run thirty times slower.
    """
    with _POOLS_LOCK, _POOLS.limit(limits=1, user_api="blas"):
        yield


@torch_threads_only()
def find_optimum(objective: Objective, radius: float) -> Optimum | None:
    """None where nothing can be certified: f is not convex, or may have no minimiser."""
    model = objective.model
    if not (isinstance(model, Linear) and model.loss.convex):
        return None
    # Reading the rows' curvature is dear, and only a loss that curves everywhere gains by it.
    curvature = objective.curvature if model.loss.curvature[0] else None
    convexity = model.constants(radius, curvature).strong_convexity + objective.l2
    if not convexity and radius == math.inf:
        return None
    w = best = model.start()
    whitening = _whitening(objective)
    upper, lower = math.inf, 0.0  # every loss is at least 0
    for loss in model.loss.minorants():
        smooth_model = copy.copy(model)
        smooth_model.loss = loss
        smooth = replace(objective, model=smooth_model)
        w = _solve(smooth, whitening, w, radius)
        value, gradient = (part[0] for part in smooth.value_and_gradient(w[None]))
        before, lower = lower, max(lower, value - _room_below(w, gradient, convexity, radius))
        if (reached := float(objective.value(w[None])[0])) < upper:
            best, upper = w, reached
        # Each is harder to solve than the last, so after one that fails there is no more to gain.
        if upper - lower < SOLVED or 0 < lower == before:
            break
    slack = max(upper - float(lower), 0.0)
    error = math.sqrt(2 * (slack + math.ulp(upper)) / convexity) if convexity else math.inf
    return Optimum(best, upper, slack, error, bool(np.linalg.norm(best) > radius * (1 - 1e-6)))


def _room_below(w: Floats, gradient: Floats, convexity: float, radius: float) -> float:
    """How far the lower model ⟨∇f, u − w⟩ + (μ/2)‖u − w‖² falls below 0 over the ball."""
    if not convexity:
        return float(gradient @ w + radius * np.linalg.norm(gradient))
    move = project(w - gradient / convexity, radius) - w
    return -float(gradient @ move + convexity / 2 * move @ move)


def _whitening(objective: Objective) -> Floats | None:
    """A, for w = vA. It evens out the curvature, so that raw columns solve like scaled ones."""
    if (gram := objective.gram) is None:
        return None
    identity = torch.eye(len(gram), dtype=gram.dtype)
    ridge = objective.l2 + 1e-10 * float(gram.trace()) + 1e-300
    root = torch.linalg.cholesky(gram + ridge * identity)
    return np.asarray(torch.linalg.solve_triangular(root, identity, upper=False))


def _solve(objective: Objective, whitening: Floats | None, start: Floats, radius: float) -> Floats:
    """L-BFGS over all of space; then, if that leaves the ball, over its surface."""
    evaluations = np.clip(
        SOLVER_FLOPS / (len(objective.rows) * objective.model.flops_per_row), 20, 1000
    )
    options = {"maxfun": int(evaluations), "ftol": 0, "gtol": 1e-13, "maxcor": 30}

    def whiten(v: Floats, back: bool = False) -> Floats:
        if whitening is None:
            return v
        return (v.reshape(-1, len(whitening)) @ (whitening.T if back else whitening)).ravel()

    def descend(origin: Floats, on_surface: bool, limit: float = math.inf) -> Floats:
        def evaluate(v: Floats) -> tuple[float, Floats]:
            w = origin + whiten(v)
            shrink = radius / float(np.linalg.norm(w)) if on_surface else 1.0
            value, gradient = (part[0] for part in objective.value_and_gradient(shrink * w[None]))
            if on_surface:
                gradient = shrink * (gradient - w * (gradient @ w) / (w @ w))
            return value, whiten(gradient, back=True)

        def stop_far_outside(intermediate_result: OptimizeResult) -> None:
            w = origin + whiten(intermediate_result.x)
            if np.linalg.norm(w) > limit:
                raise StopIteration

        found = minimize(
            evaluate, np.zeros_like(origin), jac=True, method="L-BFGS-B", options=options,
            callback=stop_far_outside,
        )  # fmt: skip
        return origin + whiten(found.x)

    w = start
    if np.linalg.norm(w) < radius * (1 - 1e-9):
        w = descend(w, on_surface=False, limit=1.5 * radius)
        if np.linalg.norm(w) <= radius:
            return w
    edge = descend(project(w, radius), on_surface=True)
    edge *= radius / float(np.linalg.norm(edge))
    if objective.value_and_gradient(edge[None])[1][0] @ edge <= 0:
        return edge
    return project(descend(edge, on_surface=False), radius)  # f falls inward, so w* is inside

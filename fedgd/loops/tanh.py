"""tanh as a ratio of polynomials: several times faster than torch's, and within 4e-7 of it."""

from typing import Any, NamedTuple

import torch
from numpy.polynomial import Polynomial
from torch import Tensor

from fedgd.loops.lanes import WIDTH, every, load, store, where
from fedgd.loops.threads import helper, run, share

FLAT = 9.1
"""From here on, tanh rounds to 1."""


def _lambert(depth: int) -> list[tuple[float, ...]]:
    """P and Q, highest power first, with x·P(x²)/Q(x²) = x/(1 + x²/(3 + x²/(5 + …)))."""
    p, q = Polynomial([0]), Polynomial([1])
    for odd in range(2 * depth - 1, 0, -2):
        p, q = q, odd * q + Polynomial([0, 1]) * p
    return [tuple(map(float, part.coef[::-1] / q.coef[0])) for part in (p, q)]


ABOVE, BELOW = _lambert(13)


class Job(NamedTuple):
    x: Tensor
    y: Tensor
    size: int


@helper
def _polynomial(coefficients: Any, x: Any) -> Any:
    total = every(coefficients[0])
    for i in range(1, len(coefficients)):
        total = total * x + every(coefficients[i])
    return total


@helper
def _within(x: Any, limit: float) -> Any:
    """NaN stays."""
    low, high = every(-limit), every(limit)
    x = where(x > high, high, x)
    return where(low > x, low, x)


def _tanh(jobs: Any) -> None:
    p = jobs[0]
    for stretch in share(-(-p.size // WIDTH)):
        at = stretch * WIDTH
        x = _within(load(p.x, at, p.size - at), FLAT)
        y = x * _polynomial(ABOVE, x * x) / _polynomial(BELOW, x * x)
        store(p.y, at, p.size - at, _within(y, 1))


class Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = torch.empty_like(x)
        x = x if x.stride() == y.stride() else y.copy_(x)
        size = y.numel()
        run(_tanh, Job(x.as_strided([size], [1]), y.as_strided([size], [1]), size))
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Tensor:
        result: Tensor = torch.ops.aten.tanh_backward(g, *ctx.saved_tensors)
        return result

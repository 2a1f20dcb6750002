"""Gaussians from random words: √2·erfinv(x) in float64, within 1e-14 of itself."""

import math
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.polynomial import Chebyshev, Polynomial
from torch import Tensor

from fedgd.loops.lanes import after, scratch
from fedgd.loops.threads import helper, run, share
from fedgd.loops.words import as_signed

EDGE = 0.999
"""Up to here the result is x times a polynomial in the 8th root of 1 − x²."""
BLOCK = 128
LOWEST = (1 - EDGE**2) ** (1 / 8)
MIDDLE = (1 + LOWEST) / 2


def _over_x(shifted: float) -> float:
    square = (shifted + MIDDLE) ** 8
    x = math.sqrt(1 - square)
    return -NormalDist().inv_cdf(square / (1 + x) / 2) / x


def _fitted(degree: int) -> tuple[float, ...]:
    fit = Chebyshev.interpolate(np.vectorize(_over_x), degree, [LOWEST - MIDDLE, 1 - MIDDLE])
    powers = fit.convert(kind=Polynomial).coef  # Without the highest, if they are zero.
    return tuple(np.pad(powers, (0, degree + 1 - len(powers)))[::-1].tolist())


COEFFICIENTS = _fitted(19)


class Job(NamedTuple):
    words: Tensor
    result: Tensor
    size: int
    doubles: Tensor = torch.empty(0, dtype=torch.float64, device="cpu")
    """Only gives `scratch` its type."""


_as_signed = helper(as_signed)


@helper
def _polynomial(r: float) -> float:
    odd, even, square = COEFFICIENTS[0], COEFFICIENTS[1], r * r
    for i in range(2, len(COEFFICIENTS), 2):  # Two sums, so that neither waits for the other.
        odd, even = odd * square + COEFFICIENTS[i], even * square + COEFFICIENTS[i + 1]
    return odd * r + even


@helper
def _tail(x: float) -> float:
    """Newton's method on log erfc, which is concave: from above, it never overshoots."""
    target = math.log(1 - abs(x))
    z = math.sqrt(-target)
    for _ in range(5):
        rest = math.erfc(z)
        z += (math.log(rest) - target) * rest * math.exp(z * z) * (math.sqrt(math.pi) / 2)
    return math.copysign(z * math.sqrt(2), x)


def _invert(jobs: Any) -> None:
    p = jobs[0]
    x, roots = scratch(p.doubles, BLOCK), scratch(p.doubles, BLOCK)
    for block in share(-(-p.size // BLOCK)):
        words, result = after(p.words, block * BLOCK), after(p.result, block * BLOCK)
        count, far = min(BLOCK, p.size - block * BLOCK), 0
        for i in range(count):
            x[i] = _as_signed(words[i])
            roots[i] = math.sqrt(math.sqrt(math.sqrt((1 - x[i]) * (1 + x[i]))))
            far += roots[i] < LOWEST
        for i in range(count):
            result[i] = x[i] * _polynomial(roots[i] - MIDDLE)
        for i in range(count if far else 0):
            if roots[i] < LOWEST:
                result[i] = _tail(x[i])


def gaussians(words: Tensor, dtype: torch.dtype) -> Tensor:
    """Those of float64 take the words' memory."""
    result = words.view(dtype) if dtype == torch.float64 else torch.empty_like(words, dtype=dtype)
    run(_invert, Job(words, result, words.numel()))
    return result

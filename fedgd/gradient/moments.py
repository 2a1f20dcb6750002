"""Bounds on the moments of each client's message, carried through the stages that make it."""

from dataclasses import dataclass, replace

import numpy as np

from fedgd.randomness import Floats


def times(factor: Floats | float, moment: Floats | float) -> Floats:
    """A product in which 0 × ∞ is 0: a stage that adds no variance needs no bound on gradients."""
    with np.errstate(invalid="ignore"):
        return np.where(np.equal(factor, 0), 0.0, np.multiply(factor, moment))


@dataclass(frozen=True)
class Moments:
    mean_square: Floats
    """‖E y‖²"""
    variance: Floats
    """v = E‖y − E y‖²"""
    second: Floats
    """ℓ² = E‖y‖²"""

    def perturbed(self, growth: float, added: Floats | float = 0.0) -> Moments:
        """After an unbiased P with E‖P(x)‖² = (1 + ω)‖x‖² + ν, for growth ω and added ν."""
        extra = times(growth, self.second) + added
        return replace(self, variance=self.variance + extra, second=self.second + extra)

    def clipped(self, bound: float) -> Moments:
        parts = (self.mean_square, self.variance, self.second)
        return Moments(*(np.minimum(part, bound**2) for part in parts))

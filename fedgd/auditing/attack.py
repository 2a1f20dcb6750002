"""From an adversary's scores in two worlds to lower bounds that hold with 95% confidence."""

import math
from collections.abc import Callable

import numpy as np
from scipy.special import betaincinv, ndtri

from fedgd.randomness import Floats

QUANTILES = (0.5, 0.7, 0.9, 0.97, 0.99, 0.997, 0.999)


def error_rate(errors: int, trials: int) -> float:
    """The upper end of the Clopper–Pearson interval."""
    return 1.0 if errors == trials else float(betaincinv(errors + 1, trials - errors, 0.975))


def epsilon_from(alpha: float, beta: float, delta: float) -> float:
    """The least ε that allows these rates of false positives and false negatives."""
    ratios = ((1 - delta - beta) / alpha, (1 - delta - alpha) / beta)
    return math.log(max(1, *ratios))


def tau_from(alpha: float, beta: float) -> float:
    """The least distance between two unit Gaussians that allows them."""
    return max(0.0, float(-ndtri(alpha) - ndtri(beta)))


def lower_bound(absent: Floats, present: Floats, bound: Callable[[float, float], float]) -> float:
    """Half of each world's scores choose the threshold, and the other half judge it."""

    def at(threshold: float, half: int) -> float:
        without, with_ = absent[half::2], present[half::2]
        alpha = error_rate(int((without > threshold).sum()), len(without))
        return bound(alpha, error_rate(int((with_ <= threshold).sum()), len(with_)))

    between = (np.median(absent[::2]) + np.median(present[::2])) / 2
    thresholds = [*np.quantile(absent[::2], QUANTILES), between]
    return at(max(thresholds, key=lambda threshold: at(threshold, 0)), 1)

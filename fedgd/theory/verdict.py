"""Whether what was measured agrees with a bound on its expectation."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import logsumexp, stdtr

from fedgd.randomness import Floats

Outcome = Literal["holds", "violated", "inconclusive", "not applicable"]
REPEATS_FOR_A_VERDICT = 10
BIAS_LEVEL = 0.001


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    reason: str


def log_evidence(ratios: Floats) -> float:
    """ln e, for e the mean over θ ∈ {¼, ½, 1} of Π(1 − θ + θX/U). If E X ≤ U then E e ≤ 1."""
    bets = np.array([[0.25], [0.5], [1.0]])
    with np.errstate(divide="ignore"):
        return float(logsumexp(np.log(1 - bets + bets * ratios).sum(axis=1))) - math.log(3)


def judge_repeats(measured: Floats, bound: float) -> Verdict:
    """From one value X ≥ 0 for each independent repeat. A false "violated" has chance ≤ 1%."""
    ratios, count = measured / max(bound, 1e-300), len(measured)
    mean = float(ratios.mean())
    if log_evidence(ratios) >= math.log(100):
        return Verdict("violated", f"the mean of {count} repeats is {mean:.3g} times the bound")
    if count < REPEATS_FOR_A_VERDICT:
        runs = "one run" if count == 1 else f"{count} repeats"
        return Verdict("inconclusive", f"{runs}; a verdict takes {REPEATS_FOR_A_VERDICT} repeats")
    if mean + 2 * float(ratios.std(ddof=1)) / math.sqrt(count) <= 1:
        return Verdict("holds", f"the mean of {count} repeats is two standard errors under it")
    return Verdict("inconclusive", "the measurement is too near the bound to tell; add repeats")


def judge_rounds(rounds: Floats, measured: Floats, bounds: Floats) -> Verdict:
    """For a run without randomness, which must meet its bound in every round."""
    above = np.flatnonzero(~(measured <= bounds))
    if len(above):
        return Verdict("violated", f"the bound is passed in round {rounds[above[0]]:.0f}")
    return Verdict("holds", "the run is deterministic and meets it in every round")


@dataclass(frozen=True)
class BiasTest:
    estimate: float
    """Of the bias along the direction that the first half of the draws point to."""
    standard_error: float
    detected: bool


def examine_errors(errors: Floats, rounding: float) -> BiasTest:
    """A one-sided t-test of E error = 0, from errors[2K, d]. It needs no covariance."""
    first, second = np.array_split(errors, 2)
    direction = first.mean(axis=0)
    along = second @ (direction / max(float(np.linalg.norm(direction)), 1e-300))
    estimate, error = float(along.mean()), float(along.std(ddof=1)) / math.sqrt(len(along))
    statistic = (estimate - rounding) / max(error, 1e-300)
    return BiasTest(estimate, error, bool(stdtr(len(along) - 1, -statistic) < BIAS_LEVEL))

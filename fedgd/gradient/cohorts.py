"""Who takes part in a round, and the weights that keep the aggregate unbiased."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import bdtr

from fedgd.gradient.moments import Moments, times
from fedgd.randomness import Floats, Ints, Stream

ABSENT = -1
"""Pads a cohort."""


def at_least(count: int, trials: int, chance: float) -> float:
    """P(Binomial(trials, chance) ≥ count)"""
    return float(count <= 0 or (count <= trials and bdtr(trials - count, trials, 1 - chance)))


@dataclass(frozen=True, eq=False)
class Cohorts:
    """The Horvitz–Thompson estimator ĝ = Σ (p_i / P(i is heard)) y_i over the clients heard."""

    shares: Floats
    """p_i, which sum to 1."""
    size: int
    """m: the mean number sampled, or the exact number if `fixed`."""
    fixed: bool = False
    survival: float = 1.0
    """s: the chance that a sampled client answers."""
    quorum: int = 0
    """A round with fewer clients than this is called off."""

    @property
    def rate(self) -> float:
        """π"""
        return self.size / len(self.shares)

    @cached_property
    def everyone(self) -> bool:
        return self.rate == 1 and self.survival == 1

    def reaches(self, count: int, given: int = 0) -> float:
        """The chance that `count` clients are heard, if `given` particular ones are."""
        if self.fixed:
            return at_least(count - given, self.size - given, self.survival)
        return at_least(count - given, len(self.shares) - given, self.rate * self.survival)

    @cached_property
    def held(self) -> float:
        """The chance that a round is not called off, seen by a client that answers it."""
        return self.reaches(self.quorum, given=1)

    @cached_property
    def weights(self) -> Floats:
        return self.shares / (self.rate * self.survival * self.held)

    def draw(self, stream: Stream, runs: int) -> Ints | None:
        """[runs, m]: the clients heard in each run, padded with ABSENT. None for everyone."""
        if self.everyone:
            return None
        sizes = np.full(runs, len(self.shares))
        if self.fixed:
            members = stream.subsets(sizes, self.size)
        else:
            picks, counts = stream.poisson(sizes, np.full(runs, self.rate))
            members = np.where(np.arange(picks.shape[1]) < counts[:, None], picks, ABSENT)
        if self.survival < 1:
            members[stream.uniform(*members.shape) > self.survival] = ABSENT
        if self.quorum:
            members[(members != ABSENT).sum(axis=1) < self.quorum] = ABSENT
        return members

    def variance_terms(self, messages: Moments) -> Floats:
        """Each client's part of σ²: p_i²(v_i + ρ(1 − π)‖m_i‖²)/π, with dropouts inside v_i."""
        count = len(self.shares)
        dependence = count / (count - 1) if self.fixed and count > 1 else 1.0
        heard = messages.perturbed(1 / self.survival - 1)
        sampling = times(dependence * (1 - self.rate), heard.mean_square)
        return np.asarray(self.shares**2 * (heard.variance + sampling) / self.rate)

    def variance(self, messages: Moments) -> float:
        """σ². Calling a round off only zeroes ĝ, and the weights then scale it by 1/held."""
        mean_square = float(self.shares @ np.sqrt(messages.mean_square)) ** 2
        called_off = float(times(1 / self.held**2 - 1, mean_square))
        return float(self.variance_terms(messages).sum()) / self.held**2 + called_off

    def second_moment(self, messages: Moments) -> float:
        """L₀² = Σ p_i²ℓ_i²/π + κG²(1 − Σ p_i²)"""
        count, squares = len(self.shares), self.shares**2
        together = 1.0
        if self.fixed and count > 1:
            together = count * (self.size - 1) / (self.size * (count - 1))
        own = float(squares @ messages.second) / (self.rate * self.survival)
        cross = times(together * max(1 - float(squares.sum()), 0), messages.mean_square.max())
        return (own + float(cross)) / self.held**2

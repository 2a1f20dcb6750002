"""How a client draws its batch, and what that does to the moments of its gradient."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from fedgd.gradient.moments import Moments, times
from fedgd.randomness import Floats, Ints, Stream


class Picks(NamedTuple):
    """Batch i is `positions[starts[i]:][:counts[i]]`, among its client's own rows."""

    counts: Ints
    starts: Ints
    positions: Ints


@dataclass(frozen=True, eq=False)
class Batches:
    sizes: Ints
    """n_i"""
    size: int | None = None
    """b: the mean size under "poisson". A client with no more rows than this uses them all."""
    scheme: Literal["fixed", "replacement", "poisson"] = "fixed"

    @cached_property
    def divisors(self) -> Ints:
        """What each client divides its batch's sum by: public, and never the realised size."""
        return np.minimum(self.sizes, self.size or self.sizes)

    @cached_property
    def rates(self) -> Floats:
        """q_i"""
        return self.divisors / self.sizes

    @cached_property
    def full(self) -> bool:
        return bool((self.rates == 1).all())

    @property
    def longest(self) -> Ints:
        """The most rows in each client's batch. A Poisson one has more with chance under 1e-15."""
        if self.scheme != "poisson":
            return self.divisors
        third = 15 * np.log(10) / 3  # Bernstein's inequality
        excess = third + np.sqrt(third**2 + 6 * third * self.divisors)
        return np.asarray(np.minimum(self.sizes, self.divisors + np.ceil(excess)), np.int64)

    @property
    def overshoot(self) -> float:
        """The longest that a batch's gradient can be, over the longest record gradient."""
        return 1 / float(self.rates.min()) if self.scheme == "poisson" else 1.0

    @cached_property
    def spread(self) -> Floats:
        """β_i: the variance of a batch's gradient, over that of one record."""
        n, b = self.sizes, self.divisors
        if self.scheme == "replacement":
            return np.where(b < n, 1 / b, 0.0)
        return np.asarray((n - b) / (b * (n if self.scheme == "poisson" else np.maximum(n - 1, 1))))

    def worst_moments(self, gradient_bound: float) -> Moments:
        """For any record gradients of norm at most G."""
        square = np.full(len(self.sizes), gradient_bound**2)
        variance = times(self.spread, square)
        return Moments(square, variance, square + variance if self.scheme == "poisson" else square)

    def moments(self, mean_square: Floats, record_square: Floats) -> Moments:
        """Exactly, from each client's ‖mean gradient‖² and its mean of ‖record gradient‖²."""
        centre = 0 if self.scheme == "poisson" else mean_square
        variance = self.spread * np.maximum(record_square - centre, 0)
        return Moments(mean_square, variance, mean_square + variance)

    def draw(self, stream: Stream, clients: Ints) -> Picks:
        """A batch for each listed client. One that uses all its rows needs no draw."""
        counts = self.divisors[clients]
        some = counts < self.sizes[clients]
        everything, starts = np.arange(counts[~some].max(initial=0)), np.zeros_like(counts)
        if not some.any():
            return Picks(counts, starts, everything)
        sizes, width = self.sizes[clients[some]], int(counts.max())
        if self.scheme == "poisson":
            table, counts[some] = stream.poisson(sizes, self.rates[clients[some]])
        else:
            table = (stream.subsets if self.scheme == "fixed" else stream.integers)(sizes, width)
        starts[some] = np.arange(0, table.size, table.shape[1]) + len(everything)
        return Picks(counts, starts, np.concatenate([everything, table.ravel()]))

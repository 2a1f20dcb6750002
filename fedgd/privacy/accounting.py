"""ε of repeated releases, by the closed form or by dp-accounting. Never below the true value."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any, Literal

import numpy as np
from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr, ndtri

from fedgd.randomness import Floats, Ints

RENYI_ORDERS = (*range(2, 33), 40, 48, 64, 96, 128, 192, 256)
POISSON_ORDERS = (*RENYI_ORDERS, 384, 512, 768, 1024, 2048, 4096)
"""A small ε needs high orders, which are too slow to compute for a sample of fixed size."""


@dataclass(frozen=True)
class Release:
    """One use of a mechanism, as the accountant sees it."""

    noise: Literal["gaussian", "laplace", "duchi"]
    multiplier: float
    """z: the noise's scale over the sensitivity. For Duchi's randomiser, 1/ε₀."""
    rate: float = 1.0
    """q: the chance that the protected unit is in the secret sample."""
    population: int | None = None
    """If given, the sample is q × this many of this many, and neighbours replace a unit."""

    def __post_init__(self) -> None:
        # The libraries answer ε = 0 for some of these.
        if not (0 <= self.multiplier < math.inf and 0 < self.rate <= 1):
            raise ValueError(f"cannot account for {self}")

    def is_tight(self, count: int, delta: float) -> bool:
        """Whether the ε of this many uses is within 1% of the true one."""
        sampled_tightly = self.population is None and _rounding(count) < delta / 20
        return self.noise == "gaussian" and (self.rate == 1 or sampled_tightly)


def _rounding(count: int) -> float:
    """What dp-accounting's δ may be short by. It raises a Fourier transform to the power `count`.

    Against extended precision, the error is about count × 2⁻⁵² or less, and of either sign.
    """
    return 4 * (count + 10) * math.ulp(1.0)


def _gaussian_delta(epsilon: Floats | float, tau: Floats | float) -> Any:
    """δ(ε) = Φ(τ/2 − ε/τ) − e^ε Φ(−τ/2 − ε/τ) for τ = √T/z (Balle and Wang 2018)."""
    shift = epsilon / tau
    return ndtr(tau / 2 - shift) - np.exp(np.minimum(epsilon + log_ndtr(-tau / 2 - shift), 0))


def gaussian_epsilon(tau: Floats, delta: float) -> Floats:
    """Exact for unsampled Gaussians. The bisection keeps its upper end."""
    low, high = np.zeros(tau.shape), tau * (tau / 2 + abs(ndtri(delta)))
    for _ in range(48):
        middle = (low + high) / 2
        enough = _gaussian_delta(middle, tau) <= delta
        low, high = np.where(enough, low, middle), np.where(enough, middle, high)
    return np.asarray(high)


def gaussian_tau(epsilon: float, delta: float) -> float:
    """The √T/z at which unsampled Gaussians spend exactly this ε."""
    if epsilon == math.inf:
        return math.inf
    root = brentq(lambda x: _gaussian_delta(epsilon, math.exp(x)) - delta, -40, 40, xtol=1e-13)
    return math.exp(root)


def _simple(release: Release, counts: Ints, delta: float) -> Floats:
    """An upper bound that needs no library. Exact for unsampled Gaussians."""
    if release.noise == "gaussian":
        return gaussian_epsilon(np.sqrt(counts) / release.multiplier, delta)
    each = 1 / release.multiplier
    each += math.log1p((1 - release.rate) * math.expm1(-each))
    if release.noise == "duchi":  # its claim has δ = 0
        return counts * each
    # A pure ε₀ is ε₀²/2 in concentrated privacy, which adds up (Bun and Steinke 2016).
    concentrated = counts * each / 2 + np.sqrt(-2 * counts * math.log(delta))
    return np.asarray(each * np.minimum(counts, concentrated))


def _needs_library(release: Release) -> bool:
    return release.noise == "laplace" or (release.noise == "gaussian" and release.rate < 1)


@lru_cache(maxsize=256)
def _renyi(release: Release) -> Floats:
    """One sampled Gaussian's Rényi divergences."""
    import dp_accounting as dp

    event, relation = dp.GaussianDpEvent(release.multiplier), dp.NeighboringRelation
    if release.population:
        size = round(release.rate * release.population)
        event = dp.SampledWithoutReplacementDpEvent(release.population, size, event)
        # Under REPLACE_ONE this accountant takes z as it is: it already stands for noise/(2c).
        accountant = dp.rdp.RdpAccountant(RENYI_ORDERS, relation.REPLACE_ONE)
    else:
        event = dp.PoissonSampledDpEvent(release.rate, event)
        accountant = dp.rdp.RdpAccountant(POISSON_ORDERS)
    # Rounding can leave a tiny divergence below 0, which the library would turn into ε = 0.
    return np.asarray(np.maximum(accountant.compose(event).rdp, 0) + 1e-15)


def _by_renyi(release: Release, count: int, delta: float) -> float:
    from dp_accounting.rdp import compute_epsilon

    orders = RENYI_ORDERS if release.population else POISSON_ORDERS
    return float(compute_epsilon(orders, count * _renyi(release), delta)[0])


def _by_loss_distribution(
    uses: Sequence[tuple[Release, int]], delta: float, grid: float, known: float
) -> float:
    """The smaller of `known` and ε on this grid. Any grid gives an upper bound."""
    from dp_accounting.pld import pld_pmf
    from dp_accounting.pld import privacy_loss_distribution as pld

    # Composing with no loss at all changes only the storage, to an array. For the other kind the
    # library first works out size^count as a whole number, which takes longer than all the rest.
    no_loss = pld.PrivacyLossDistribution(pld_pmf.DensePLDPmf(grid, 0, np.ones(1), 0, True))
    parts = []
    for release, count in uses:
        gaussian = release.noise == "gaussian"
        make = pld.from_gaussian_mechanism if gaussian else pld.from_laplace_mechanism
        one = make(
            release.multiplier, sampling_prob=release.rate, value_discretization_interval=grid
        ).compose(no_loss, tail_mass_truncation=0)
        parts.append(one.self_compose(count) if count > 1 else one)
    total = reduce(lambda left, right: left.compose(right), parts)

    # The library's own inverse is a loop in Python, and overflows near ε = 710.
    def excess(epsilon: float) -> float:
        return float(total.get_delta_for_epsilon(epsilon)) - delta

    if excess(0) <= 0:
        return 0.0
    if excess(known) >= 0:
        return known
    found = float(brentq(excess, 0, known, xtol=1e-12, rtol=1e-8)) * (1 + 2e-8) + 2e-12
    return min(known, found) if excess(found) <= 0 else known


def _refined(uses: Sequence[tuple[Release, int]], delta: float, known: float) -> float:
    """Tighten the upper bound `known`, on grids scaled to it so that memory stays bounded."""
    total = sum(count for _, count in uses)
    root, delta = math.sqrt(total), delta - _rounding(total)
    widest = max(np.logaddexp(0, math.log(release.rate) + _span(release)) for release, _ in uses)
    finest = float(widest) / (4000 + 80 * root)
    while known > 1e-6 and delta > 0:
        # Each release adds about grid²/6 to the variance τ² of the total privacy loss.
        wanted = min(0.025 * gaussian_tau(known, delta) / root, 5e-4 * known)
        if (grid := max(wanted, finest)) > 50:  # the library overflows, and such an ε says nothing
            break
        before, known = known, _by_loss_distribution(uses, delta, grid, known)
        if known > before / 1.5 or wanted <= finest:
            break
    return known


def _span(release: Release) -> float:
    """The largest privacy loss of one unsampled release that the library keeps."""
    inverse = 1 / release.multiplier
    return inverse * (inverse / 2 + 10) if release.noise == "gaussian" else inverse


@lru_cache(maxsize=4096)
def epsilon(release: Release, count: int, delta: float) -> float:
    """What `count` uses spend."""
    if not 0 < delta < 1:
        raise ValueError(f"cannot account at δ = {delta}")
    if count == 0 or release.multiplier == 0:
        return math.inf if count else 0.0
    known = float(_simple(release, np.array([count]), delta)[0])
    if not _needs_library(release):
        return known
    if release.noise == "gaussian":
        known = min(known, _by_renyi(release, count, delta))
    return known if release.population else _refined([(release, count)], delta, known)


def composed_epsilon(uses: Sequence[tuple[Release, int]], delta: float) -> float:
    """What uses of different releases spend together, all for one relation of neighbours."""
    uses = [(release, count) for release, count in uses if count]
    if len(uses) <= 1:
        return epsilon(*uses[0], delta) if uses else 0.0
    summed = sum(epsilon(release, count, delta / len(uses)) for release, count in uses)
    if summed == math.inf or any(r.noise == "duchi" or r.population for r, _ in uses):
        return summed
    if any(_needs_library(release) for release, _ in uses):
        return _refined(uses, delta, summed)
    tau = math.sqrt(sum(count / release.multiplier**2 for release, count in uses))
    return float(gaussian_epsilon(np.array([tau]), delta)[0])


def epsilon_curve(release: Release, counts: Ints, delta: float, checkpoints: int = 8) -> Floats:
    """An upper bound for each count. Between checkpoints it steps: a chord would understate."""
    if release.multiplier == 0:
        return np.where(counts > 0, math.inf, 0.0)
    distinct, where = np.unique(np.maximum(counts, 1), return_inverse=True)
    curve = _simple(release, distinct, delta)

    def tighten(points: int, spent: Callable[[Release, int, float], float]) -> None:
        places = np.unique(np.geomspace(len(distinct), 1, points).round().astype(int) - 1)
        values = np.array([spent(release, int(distinct[place]), delta) for place in places])
        np.minimum(curve, values[np.searchsorted(places, np.arange(len(curve)))], out=curve)

    if _needs_library(release):
        tighten(checkpoints, epsilon)
        if release.noise == "gaussian" and len(distinct) > checkpoints:
            tighten(30 * checkpoints, _by_renyi)
    return np.where(counts > 0, curve[where], 0.0)


def calibrate(spent: Callable[[float], float], target: float, guess: float) -> float:
    """A multiplier z with 0.998 × target ≤ spent(z) ≤ target, by secants on logarithms."""
    low, high = -math.inf, math.inf  # ln z that spends too much, and that does not
    x, slope, previous = math.log(guess), -1.0, None
    for _ in range(60):
        ratio = spent(math.exp(x)) / target
        low, high = (low, x) if ratio <= 1 else (x, high)
        if 0.998 <= ratio <= 1 or high - low < 1e-4:
            break
        excess = math.log(min(max(ratio, 1e-9), 1e9) / 0.9995)
        if previous is not None:
            slope = min((excess - previous[1]) / (x - previous[0]), -0.2)
        previous, x = (x, excess), x - max(min(excess / slope, 2), -2)
        if not low < x < high:
            x = (low + high) / 2
    return math.exp(high)


def first_guess(release: Release, count: int, target: float, delta: float) -> float:
    """A multiplier near the one that spends `target`: exact where there is a closed form."""
    margin = 1 + 1e-9
    if release.noise == "duchi":
        return margin * count / target
    unsampled = margin * math.sqrt(count) / gaussian_tau(target, delta)
    if release.rate == 1:
        return unsampled
    # The central limit for sampled Gaussians: τ² = q²T(exp(1/z²) − 1).
    limit = 1 / math.sqrt(math.log1p((unsampled * release.rate) ** -2))
    return min(limit, math.sqrt(release.rate) * unsampled * 2)


def affordable(spent: Callable[[int], float], target: float, most: int) -> int:
    """The largest count up to `most` that spends no more than the target."""
    if spent(most) <= target:
        return most
    return bisect.bisect_left(range(1, most), True, key=lambda count: spent(count) > target)

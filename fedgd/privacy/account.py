"""What each client of a federation spends, given how often it takes part."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedgd.privacy import accounting
from fedgd.privacy.accounting import Release
from fedgd.randomness import Floats, Ints

MAX_GROUPS = 12
"""Each costs an evaluation of ε. Past this many, neighbours share the worse one's account."""


@dataclass(frozen=True)
class Exposure:
    """How far one round exposes a protected unit of some client."""

    rate: float
    """The rate of the secret sample."""
    sensitivity: float
    """Over the largest among clients, for which the noise multiplier is stated."""
    steps: int
    """Noisy releases in a round."""

    def covers(self, other: Exposure) -> bool:
        """ε rises with each of the three."""
        return all(a >= b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))


@dataclass(frozen=True, eq=False)
class Exposures:
    groups: tuple[Exposure, ...]
    """Each covers all its clients."""
    group_of: Ints
    merged: bool
    """Whether the worst group may overstate the worst client."""

    @staticmethod
    def of(rates: Floats, sensitivities: Floats, steps: Ints) -> Exposures:
        relative = np.minimum(np.ceil(sensitivities / sensitivities.max() * 1e12 - 1e-3) / 1e12, 1)
        table = np.column_stack([rates, relative, steps])
        rows, group_of = np.unique(table, axis=0, return_inverse=True)
        merged = len(rows) > MAX_GROUPS and not (rows == rows.max(axis=0)).all(axis=1).any()
        if len(rows) > MAX_GROUPS:
            edges = np.geomspace(rates.min(), rates.max(), MAX_GROUPS + 1)[1:-1]
            key = np.searchsorted(edges, rates)
            if rates.min() == rates.max():
                key = np.ceil(-4 * np.log2(relative * steps / steps.max())).clip(max=MAX_GROUPS - 1)
            group_of = np.unique(key, return_inverse=True)[1]
            rows = np.zeros((group_of.max() + 1, 3))
            np.maximum.at(rows, group_of, table)
        groups = tuple(Exposure(float(q), float(s), int(k)) for q, s, k in rows)
        return Exposures(groups, group_of, merged)

    @cached_property
    def worst(self) -> tuple[Exposure, ...]:
        """The groups that no other covers, the likeliest to spend most first."""
        groups = set(self.groups)
        top = [g for g in groups if not any(other.covers(g) for other in groups - {g})]
        order = lambda g: (-round(math.log(g.rate * g.sensitivity * g.steps**0.5), 6), g.rate)  # noqa: E731
        return tuple(sorted(top, key=order))


@dataclass(frozen=True, eq=False)
class Account:
    release: Release
    """The noise, and its multiplier for the most sensitive client."""
    exposures: Exposures
    delta: float

    def release_of(self, exposure: Exposure) -> Release:
        multiplier = self.release.multiplier / exposure.sensitivity
        return replace(self.release, multiplier=multiplier, rate=exposure.rate)

    def _spent(self, exposure: Exposure, rounds: int) -> float:
        release, count = self.release_of(exposure), rounds * exposure.steps
        return accounting.epsilon(release, count, self.delta)

    def spent(self, rounds: int) -> float:
        """The largest ε of any client that is charged for this many rounds."""
        return self._most(rounds)[0]

    def _most(self, rounds: int) -> tuple[float, Exposure]:
        spent = ((self._spent(exposure, rounds), exposure) for exposure in self.exposures.worst)
        return max(spent, key=lambda pair: pair[0])

    def spent_by_client(self, charged: Ints) -> Floats:
        """Exact for the busiest client of each group, and an upper bound for the others."""
        spent = np.empty(len(charged))
        checkpoints = max(1, 8 // len(self.exposures.groups))
        for index, exposure in enumerate(self.exposures.groups):
            members = self.exposures.group_of == index
            spent[members] = self._curve(exposure, charged[members], checkpoints)
        # A group that another covers spends no more than it, whatever the grids' rounding.
        return np.minimum(spent, self.spent(int(charged.max())))

    def curve(self, busiest: Ints) -> Floats:
        """An upper bound on every client's ε, for each count of the busiest one's rounds."""
        worst = self.exposures.worst
        curves = [self._curve(exposure, busiest, max(1, 8 // len(worst))) for exposure in worst]
        highest: Floats = np.max(curves, axis=0)
        return highest

    def _curve(self, exposure: Exposure, rounds: Ints, checkpoints: int) -> Floats:
        release = self.release_of(exposure)
        return accounting.epsilon_curve(release, rounds * exposure.steps, self.delta, checkpoints)

    def with_multiplier(self, multiplier: float) -> Account:
        return replace(self, release=replace(self.release, multiplier=multiplier))

    def calibrated(self, target: float, rounds: int) -> Account:
        """With the least noise at which `rounds` spend no more than the target."""
        account = self.with_multiplier(0.0)
        while (most := account._most(rounds))[0] > target:
            multiplier = self._multiplier_for(most[1], target, rounds)
            account = self.with_multiplier(max(multiplier, account.release.multiplier * 1.0005))
        return account

    def _multiplier_for(self, exposure: Exposure, target: float, rounds: int) -> float:
        release, count = self.release_of(exposure), rounds * exposure.steps
        guess = accounting.first_guess(release, count, target, self.delta) * exposure.sensitivity
        return accounting.calibrate(
            lambda z: self.with_multiplier(z)._spent(exposure, rounds), target, guess
        )

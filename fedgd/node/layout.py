"""Which rows a round uses, and how its ragged batches are cut into padded chunks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedgd.gradient.batches import Picks
from fedgd.randomness import Floats, Ints


def chunks(
    lengths: Ints, limit: int, unit_cost: int, spare: int, tiers: Ints | None = None
) -> Iterator[slice]:
    """Stretches of units, whose `lengths` do not rise. Each is padded to the length of its first.

    A chunk costs at most `limit` rows, unless one unit does, and a unit costs `unit_cost` more than
    its rows. A chunk ends before its padding passes `spare`, which is what one more chunk costs.
    If the units have `tiers`, which never fall, it ends with its tier instead.
    """
    first = 0
    while first < len(lengths):
        length = int(lengths[first])
        most = max(1, limit // (length + unit_cost))
        near = slice(first, first + 2 * most)
        if tiers is None:
            alike = int(np.searchsorted(np.cumsum(length - lengths[near]), spare, side="right"))
        else:
            alike = int(np.searchsorted(tiers[near], tiers[first], side="right"))
        # Two halves, rather than a full chunk and a small one.
        count = most if alike == 2 * most else alike if alike <= most else -(-alike // 2)
        yield slice(first, first + count)
        first += count


def bundles(stretches: Iterable[slice], costs: Ints, limit: int) -> Iterator[list[slice]]:
    """Neighbouring stretches that together cost at most `limit`, each unit as much as its first."""
    bundle: list[slice] = []
    total = 0
    for units in stretches:
        cost = (units.stop - units.start) * int(costs[units.start])
        if bundle and total + cost > limit:
            yield bundle
            bundle, total = [], 0
        bundle.append(units)
        total += cost
    yield bundle


def rounded(length: int) -> int:
    """At most 1/64 more: such lengths divide among the cores, and oneDNN compiles for few."""
    step = 1 << max(0, length.bit_length() - 7)
    return -(-length // step) * step


def envelope(values: Ints) -> Ints:
    """[units]: the least sequence that does not rise and is nowhere below values[groups, units]."""
    return np.maximum.accumulate(values.max(axis=0)[::-1])[::-1]


@dataclass(frozen=True, eq=False)
class Selection:
    """The batches of some units. A unit is one client in one group."""

    counts: Ints
    """[groups, units]: rows in the batch. 0 for a unit that only pads."""
    firsts: Ints
    """[groups, units]: where the client's rows start in the block."""
    starts: Ints
    """[groups, units]: where the batch starts in `positions`."""
    positions: Ints
    """Among a client's rows."""

    @classmethod
    def of(cls, picks: Picks, present: Ints, firsts: Ints) -> Self:
        counts, starts = (values.reshape(firsts.shape) for values in picks[:2])
        return cls(counts * present, firsts, starts, picks.positions)

    def padded(self, values: Floats, units: slice, least: int) -> tuple[Ints, Floats]:
        """rows[groups, units, rows], and for each its unit's value, or 0 where it only pads.

        A unit has at `least` so many rows. It is padded with one of its own, never another's.
        """
        counts = self.counts[:, units, None]
        within = np.arange(max(least, int(counts.max())))
        real = within < counts
        own = self.positions.take(self.starts[:, units, None] + within, mode="clip")
        return self.firsts[:, units, None] + own * real, values[:, units, None] * real

    def flat(self, values: Floats) -> tuple[Ints, Floats]:
        """The same, with all of a group's units end to end as one."""
        groups, counts = len(self.counts), self.counts.ravel()
        shift = self.starts.ravel() - (counts.cumsum() - counts)
        used = self.positions[np.arange(counts.sum()) + np.repeat(shift, counts)]
        used += np.repeat(self.firsts.ravel(), counts)
        each = np.repeat(values.ravel(), counts)
        totals = self.counts.sum(axis=1)
        real = np.arange(rounded(int(totals.max()))) < totals[:, None, None]
        if real.all():
            return used.reshape(groups, 1, -1), each.reshape(groups, 1, -1)
        rows, weights = np.zeros(real.shape, np.int64), np.zeros(real.shape)
        rows[real], weights[real] = used, each
        return rows, weights

    def spread(self, values: Floats, starts: Ints, whole: bool) -> Floats:
        """[groups, 1, rows]: a value for every row of the block, which is 0 for those not used.

        `starts` has each client's first row, and then the number of rows. If the batches are known
        to be `whole` clients, no row need be listed.
        """
        if whole:
            clients = np.searchsorted(starts, self.firsts)
            by_client = _tallies(clients, values * (self.counts > 0), len(starts) - 1)
            return np.repeat(by_client, np.diff(starts), axis=1)[:, None]
        return _tallies(*self.flat(values), int(starts[-1]))[:, None]


def _tallies(index: Ints, values: Floats, size: int) -> Floats:
    """[groups, size]: for each group, the sum of the values at each index."""
    groups = len(index)
    cells = index.reshape(groups, -1) + size * np.arange(groups)[:, None]
    return np.bincount(cells.ravel(), values.ravel(), groups * size).reshape(groups, size)

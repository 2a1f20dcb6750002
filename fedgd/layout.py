"""A round's ragged batches, cut into padded chunks of bounded size."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedgd.randomness import Floats, Ints

SMALL_CHUNK = 512
"""Rows of padding that cost less than one more chunk does."""


@dataclass(frozen=True, eq=False)
class Selection:
    """The rows that a round uses. A unit is one client in one group; longer units come first."""

    clients: Ints
    """[groups, units]"""
    counts: Ints
    """[groups, units]: rows in the batch. 0 for a unit that only pads."""
    firsts: Ints
    """[groups, units]: where the client's rows start in the block."""
    positions: Ints | None
    """[groups, units, rows]: the batch among the client's rows. None if it is all of them."""

    def by_unit(self, limit: int, unit_cost: int) -> Iterator[tuple[slice, Ints, Floats]]:
        """Which units, their rows[groups, units, rows], and 1 where a row is not padding.

        A chunk costs about `limit` rows in each group, and a unit `unit_cost` more than its rows.
        """
        lengths = np.maximum(np.maximum.accumulate(self.counts.max(axis=0)[::-1])[::-1], 1)
        first = 0
        while first < len(lengths):
            length = int(lengths[first])
            fitting = lengths[first : first + max(1, limit // (length + unit_cost))]
            padding = np.cumsum(length - fitting)
            allowed = SMALL_CHUNK / len(self.counts) + np.cumsum(fitting) / 8
            units = slice(first, first + int(np.argmax(np.append(padding > allowed, True))))
            real = np.arange(length) < self.counts[:, units, None]
            within = (
                np.arange(length) if self.positions is None else self.positions[:, units, :length]
            )
            yield units, self.firsts[:, units, None] + within * real, real
            first = units.stop

    def flat(self) -> tuple[Ints, Ints]:
        """All units end to end: rows[groups, rows], and each one's unit (`units` for padding)."""
        groups, units = self.counts.shape
        counts = self.counts.ravel()
        owner = np.repeat(np.arange(groups * units), counts)
        within = np.arange(len(owner)) - np.repeat(counts.cumsum() - counts, counts)
        if self.positions is not None:
            within = self.positions.reshape(groups * units, -1)[owner, within]
        totals = self.counts.sum(axis=1)
        real = np.arange(totals.max()) < totals[:, None]
        rows, unit = np.zeros(real.shape, np.int64), np.full(real.shape, units)
        rows[real], unit[real] = self.firsts.ravel()[owner] + within, owner % units
        return rows, unit

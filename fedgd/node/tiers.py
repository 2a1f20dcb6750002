"""The public shapes to which clients are padded, where it is secret who takes part.

Padding chooses how a message is computed, and the ways differ in what overflows and what cancels.
If the cohort set it, one client's presence could change all the others' messages.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedgd.gradient.cohorts import ABSENT
from fedgd.node.layout import chunks
from fedgd.randomness import Ints


@dataclass(frozen=True, eq=False)
class Tiers:
    """For each client, or each unit of a cohort: its tier, whose largest client gives the shape."""

    number: Ints
    rows: Ints
    """Of a batch."""
    steps: Ints

    @classmethod
    def of(cls, sizes: Ints, rows: Ints, steps: Ints, spare: int) -> Self:
        """`rows` and `steps` rise with the sizes. A tier ends before its padding passes `spare`."""
        order, found = np.argsort(-sizes, kind="stable"), np.empty((3, len(sizes)), np.int64)
        for number, tier in enumerate(chunks(rows[order], int(rows.max()) * len(rows), 0, spare)):
            largest = order[tier.start]
            found[:, order[tier]] = [[number], [rows[largest]], [steps[largest]]]
        return cls(*found)

    def align(self, members: Ints, first: int) -> tuple[Ints, Self]:
        """members[runs, m], with gaps so that a unit has one tier in all runs, and those tiers.

        They keep their order within a tier. `first` is the number of the first client.
        """
        run, place = np.nonzero(members != ABSENT)
        present = members[run, place]
        numbers = self.number[present - first]
        _, example, tier = np.unique(numbers, return_index=True, return_inverse=True)
        cell = run * len(example) + tier
        counts = np.bincount(cell, minlength=len(members) * len(example))
        widths = counts.reshape(len(members), -1).max(0)
        order = np.argsort(cell, kind="stable")
        within = np.arange(len(cell)) - np.repeat(counts.cumsum() - counts, counts)
        aligned = np.full((len(members), widths.sum()), ABSENT)
        aligned[run[order], (widths.cumsum() - widths)[tier[order]] + within] = present[order]
        each = np.repeat(present[example] - first, widths)
        return aligned, type(self)(self.number[each], self.rows[each], self.steps[each])

"""Plans that share their shapes, run together along the leading axis of runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedgd.planning import Plan
from fedgd.randomness import Floats


@dataclass(frozen=True, eq=False)
class Stack:
    """The plans may differ in numbers alone: clips, noise scales, steps, radii and penalties."""

    plans: Sequence[Plan]

    @property
    def first(self) -> Plan:
        """Stands for all in what they share."""
        return self.plans[0]

    @property
    def runs(self) -> int:
        return len(self.plans) * self.first.repeats

    def runs_of(self, index: int) -> slice:
        return slice(index * self.first.repeats, (index + 1) * self.first.repeats)

    def spread(self, values: Floats) -> Floats:
        """From values[plans, ...] to [runs, ...], or to [1, ...] if one plan speaks for all."""
        return values if len(self.plans) == 1 else np.repeat(values, self.first.repeats, axis=0)

    def each(self, value: Callable[[Plan], Any]) -> Floats:
        """[runs or 1, ...]"""
        return self.spread(np.array([value(plan) for plan in self.plans], np.float64))

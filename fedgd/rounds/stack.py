"""Plans that share their shapes, run together along the leading axis of runs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedgd.planning import Plan
from fedgd.randomness import Floats

MAX_RUNS = 2048
MAX_NUMBERS = 1 << 23
"""The largest table that stacking may make: runs × parameters, × rounds or × rows."""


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


def _shape(plan: Plan) -> tuple[object, ...]:
    """All that a Block, a Descent or the strategy reads from the first plan alone."""
    scenario, estimator = plan.scenario, plan.estimator
    cohorts, terms = estimator.cohorts, scenario.privacy
    return (
        plan.facts,
        scenario.model.model_copy(update={"l2": 0.0}),
        (plan.rounds, plan.repeats, plan.dtype, scenario.seed, scenario.device),
        (cohorts.shares.tobytes(), cohorts.quorum, estimator.batches.scheme),
        scenario.clients.model_copy(update={"local_step_size": None, "proximal": 0.0}),
        (estimator.record_clip < math.inf, estimator.message_clip < math.inf),
        tuple(stage.perturbation for stage in estimator.stages),
        (scenario.server.optimizer, scenario.server.momentum),
        terms and (terms.backend, plan.privacy is not None and plan.privacy.stage is None),
    )


def stackable(plans: Sequence[Plan]) -> list[list[int]]:
    """The plans' indices, in groups that can each run as one Stack in bounded memory."""
    alike: dict[object, list[int]] = {}
    for index, plan in enumerate(plans):
        alike.setdefault(_shape(plan), []).append(index)
    groups = []
    for indices in alike.values():
        plan = plans[indices[0]]
        longest = max(plan.model.size, plan.rounds, int(plan.estimator.batches.divisors.sum()))
        room = max(1, min(MAX_RUNS, MAX_NUMBERS // longest) // plan.repeats)
        groups += [indices[first : first + room] for first in range(0, len(indices), room)]
    return groups

"""When the observer looks, and which iterates stand for those that it does not see."""

import math

import numpy as np

from fedgd.planning import Plan
from fedgd.randomness import Ints

MAX_LOOKS = 60
SHARE_OF_TIME = 0.12
SECONDS_FOR_A_PLOT = 0.07
"""Even a short run spends about so much on looks."""
STRETCH = 1.25
"""Each stretch of rounds that one iterate stands for ends this many times later than the last."""


def looks(plan: Plan, rows: int) -> Ints:
    """The rounds, from 0 to T, whose true loss is logged. A look reads this many rows."""
    rounds, every = plan.rounds, plan.scenario.observe_every
    if every is not None:
        chosen = np.arange(0, rounds, every or rounds)
    elif plan.problem.exact and rounds * _look_seconds(plan, rows) < 0.5:
        chosen = np.arange(rounds)
    else:
        count = _affordable_looks(plan, rows)
        # Half are even, for the progress bar; half are geometric, for logarithmic axes.
        even, geometric = (
            np.linspace(0, rounds, count // 2 + 2),
            np.geomspace(1, rounds, count // 2),
        )
        chosen = np.concatenate([even, geometric]).round().astype(np.int64)
    return np.union1d(chosen, [rounds])


def stretches(plan: Plan, looked: Ints) -> Ints:
    """Edges that cut rounds 0 … T into stretches, in which each look stands alone.

    One iterate drawn uniformly from each stretch estimates any mean over the rounds without
    bias, which a fixed grid does not. A run without randomness is checked in every round.
    """
    rounds = plan.rounds
    if plan.problem.exact:
        return np.arange(rounds + 2)
    powers = STRETCH ** np.arange(math.log(rounds, STRETCH))
    return np.unique(np.concatenate([looked, looked + 1, powers.astype(np.int64)]))


# The costs below are rough and fixed. Timing them would let the machine change a seeded run's log.


def _look_seconds(plan: Plan, rows: int) -> float:
    per_run = plan.model.flops_per_row / 20e9 + 15e-9
    return 4e-4 + rows * (plan.repeats * per_run + math.prod(plan.facts.shape) * 2e-9)


def _affordable_looks(plan: Plan, rows: int) -> int:
    estimator = plan.estimator
    used = float(estimator.batches.divisors @ estimator.local_steps) * estimator.cohorts.rate
    round_seconds = 2e-4 + used * plan.repeats * plan.model.flops_per_row / 1e11
    look = _look_seconds(plan, rows)
    enough_for_a_plot = min(14, int(SECONDS_FOR_A_PLOT / look))
    return min(
        max(int(SHARE_OF_TIME * plan.rounds * round_seconds / look), enough_for_a_plot), MAX_LOOKS
    )

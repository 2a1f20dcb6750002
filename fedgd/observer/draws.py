"""Gradients at points of the caller's choosing, made by the code that a run uses."""

from dataclasses import replace

import numpy as np

from fedgd.data.federation import Rows
from fedgd.node.block import Block
from fedgd.planning import Plan
from fedgd.randomness import Floats, Ints, Randomness
from fedgd.rounds.descent import ServerTerms
from fedgd.rounds.stack import Stack

OPACUS_SLOWDOWN = 100
"""Opacus takes one run and one client at a time."""


def cost_of_a_draw(plan: Plan) -> float:
    """Roughly, in floating-point operations."""
    estimator, terms = plan.estimator, plan.scenario.privacy
    rows = float(estimator.batches.divisors.sum()) * estimator.cohorts.rate
    cost = rows * (plan.model.flops_per_row + 500) + 100 * estimator.cohorts.size * estimator.size
    return cost * (OPACUS_SLOWDOWN if terms and terms.backend == "opacus" else 1)


class Draws:
    """`runs` independent ones at a time. Equal rounds repeat their batches and noise."""

    def __init__(
        self, plan: Plan, rows: Rows, runs: int, randomness: Randomness, hosted: range | None = None
    ) -> None:
        self.plan, self.runs, self.randomness = plan, runs, randomness
        hosted = hosted or range(len(plan.facts.sizes))
        stack = Stack([replace(plan, repeats=runs)])
        self.block = Block(stack, rows, hosted, randomness)
        self._terms = ServerTerms(stack, randomness)

    def cohorts(self, round: int) -> Ints | None:
        return self.plan.estimator.cohorts.draw(self.randomness.stream("cohort", round), self.runs)

    def gradients(self, round: int, w: Floats, members: Ints | None) -> Floats:
        """g[runs, size] at w[runs, size], as the server would step along it."""
        total = self.block.answer(round, w, members).astype(np.float64)
        return self._terms.complete(total, w, round)

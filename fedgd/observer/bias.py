"""Is E g = ∇f? Gradients drawn at a frozen w, by the code that a run uses, against the truth."""

from dataclasses import dataclass

import numpy as np

from fedgd.data.federation import Rows
from fedgd.observer.draws import Draws, cost_of_a_draw
from fedgd.planning import Plan
from fedgd.randomness import Floats, Ints, Randomness
from fedgd.theory.objective import Objective, squares
from fedgd.theory.verdict import BiasTest, examine_errors

MIN_DRAWS, MAX_DRAWS = 40, 1000
FLOPS = 4e9
"""What the draws at one point may cost, unless that would leave too few for a t-test."""


@dataclass(frozen=True)
class Clipping:
    share: float
    """Of the gradients that the clip shortens."""
    bias: float
    """‖E g − ∇f‖ at the last point, from the same draws with and without the clip."""


class Probe:
    def __init__(self, plan: Plan, rows: Rows) -> None:
        cost = cost_of_a_draw(plan)
        self.draws = int(np.clip(FLOPS / cost, MIN_DRAWS, MAX_DRAWS))
        self._too_dear = MIN_DRAWS * cost > FLOPS and plan.rounds * plan.repeats < 8 * MIN_DRAWS
        """Whether the fewest draws are slow, and would add over a quarter to the run's own."""
        runs = int(np.clip(FLOPS / 10 / cost, 1, 100))
        self.plan, self._round = plan, 0
        self._source = Draws(plan, rows, runs, Randomness(plan.scenario.seed))

    def _next(self, w: Floats) -> tuple[int, Floats, Ints | None]:
        self._round -= 1  # negative rounds share no draw with the run
        return self._round, np.tile(w, (self._source.runs, 1)), self._source.cohorts(self._round)

    def gradients(self, w: Floats, count: int) -> Floats:
        """At least `count` independent g at w[size]."""
        turns = range(0, count, self._source.runs)
        return np.concatenate([self._source.gradients(*self._next(w)) for _ in turns])

    @property
    def obstacle(self) -> str | None:
        """Why the test for bias is not made, if it is not."""
        cohorts = self.plan.estimator.cohorts
        heard, seen = cohorts.rate * cohorts.survival, self.draws / 2 / cohorts.shares.max()
        if seen * heard < 10 or 0 < seen * (1 - heard) < 10:
            return "a heavy client is heard, or missed, too seldom for a valid t-test"
        return "its draws would take too long beside so short a run" if self._too_dear else None

    def unbiasedness(self, objective: Objective, w: Floats) -> BiasTest:
        """Unless a clip explains it, a rejection must repeat, so it is false with chance 1e-6."""
        plan, truth = self.plan, objective.value_and_gradient(w[None])[1]
        longest = plan.model.constants(float(np.linalg.norm(w))).gradient_bound
        # Rounding errors over many like rows add up coherently, and are no bias of the method.
        precision = max(float(np.finfo(plan.dtype).eps), 1e-13)
        rounding = precision * (30 + len(objective.rows) ** 0.5)
        for count in (self.draws, 4 * self.draws):
            drawn = self.gradients(w, count)
            scale = longest if longest < np.inf else float(np.sqrt(squares(drawn).mean()))
            test = examine_errors(drawn - truth, rounding * scale)
            if not test.detected or plan.problem.clipping:
                break
        return test

    def clipping(self, points: list[Floats]) -> Clipping:
        found = [self._source.block.probe(*self._next(w)) for w in points]
        share = sum(shortened for shortened, _, _ in found) / max(sum(n for _, n, _ in found), 1)
        return Clipping(share, float(np.linalg.norm(found[-1][2].mean(axis=0))))

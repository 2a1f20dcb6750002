"""A plan's own clip, sampling and noise, run on rows whose gradients are known."""

import math
from dataclasses import replace

import numpy as np
from torch import Tensor

from fedgd.data.federation import Rows
from fedgd.gradient.cohorts import ABSENT
from fedgd.losses import Loss
from fedgd.models.linear import Linear
from fedgd.observer.draws import Draws
from fedgd.planning import Plan
from fedgd.privacy.mechanism import Mechanism
from fedgd.randomness import Floats, Randomness

LOUDNESS = 10
"""The canary's gradient over the clip, so that a missing clip shows."""
MAX_WIDTH = 32


class Signal(Loss):
    """y·|score|: a row's gradient is ±y·x, with the sign that the auditor puts into w."""

    task, convex, curvature = "regression", False, (0.0, math.inf)

    def value(self, scores: Tensor, y: Tensor) -> Tensor:
        return scores.abs() * y

    def slope(self, scores: Tensor, y: Tensor) -> Tensor:
        return scores.sign_().mul_(y)

    def slope_bound(self, residual_bound: float) -> float:
        return 1.0


class Canary:
    """One protected unit of the most exposed client. All other gradients are 0."""

    def __init__(self, plan: Plan, privacy: Mechanism) -> None:
        estimator, terms, exposures = plan.estimator, privacy.terms, privacy.account.exposures
        self.privacy, self.exposure = privacy, exposures.worst[0]
        self.release = privacy.account.release_of(self.exposure)
        self._record = terms.unit == "record"
        reach = estimator.cohorts.weights / (estimator.batches.divisors if self._record else 1)
        in_group = exposures.group_of == exposures.groups.index(self.exposure)
        self._client = client = int(np.argmax(reach * in_group))
        # Distributed noise is at its least in a round of just the quorum.
        company = max(estimator.cohorts.quorum, 1)
        first = min(client, len(reach) - company)
        self._hosted = range(first, first + company)

        # Gaussian noise is the same in any dimension. The other kinds weaken in fewer.
        width = 1 if terms.mechanism == "gaussian" else min(plan.model.size, MAX_WIDTH)
        self._direction = np.full(width, width**-0.5)
        facts = replace(plan.facts, shape=(width,), labels=None)
        clients = plan.scenario.clients.model_copy(update={"proximal": 0.0})
        model = plan.scenario.model.model_copy(update={"l2": 0.0})
        self._plan = replace(
            plan,
            scenario=plan.scenario.model_copy(update={"clients": clients, "model": model}),
            facts=facts,
            model=Linear("canary", Signal(), facts, intercept=False),
            problem=replace(plan.problem, l2=0.0),
            # What follows the private noise, such as compression, only hides the canary.
            estimator=replace(
                estimator, size=width, stages=estimator.stages[: bool(privacy.stage)]
            ),
        )
        self._local_step = (clients.local_step_size or 1.0) if clients.trains_locally else 1.0
        self._shift = privacy.clip * reach[client] * (self._local_step if self._record else 1)
        rows = float(estimator.batches.divisors[self._hosted].sum() * estimator.local_steps.max())
        self.cost = rows * width * (3 if estimator.batches.full else 60) + 100 * company * width
        """Roughly the nanoseconds for one round of one run."""
        self.cost += 60 * estimator.cohorts.size * privacy.secret_cohort

    def observe(self, present: bool, signs: Floats, runs: int, randomness: Randomness) -> Floats:
        """y[rounds, runs]: what the adversary sees along the canary, scaled so that it adds 1.

        In round t its gradient has the sign signs[t], so noise that is used twice cancels.
        """
        plan, privacy = self._plan, self.privacy
        draws = Draws(plan, self._rows(present), runs, randomness, self._hosted)
        estimator, seen = plan.estimator, np.empty((len(signs), runs))
        # Far enough out that local steps never change the sign of a score.
        travel = privacy.clip * (1 + self.release.multiplier) * estimator.local_steps.max()
        far = np.tile(
            100 * LOUDNESS * travel * max(self._local_step, 1) * self._direction, (runs, 1)
        )
        for round, sign in enumerate(signs, 1):
            members = None
            if privacy.secret_cohort and not estimator.cohorts.everyone:
                drawn = np.any(draws.cohorts(round) == self._client, axis=1, keepdims=True)
                members = np.where(drawn, self._client, ABSENT)
            g = draws.gradients(round, sign * far, members)
            seen[round - 1] = sign * (g @ self._direction) / self._shift
        return (seen + self.release.rate) / 2 if privacy.replaces else seen

    def _rows(self, present: bool) -> Rows:
        sizes, clip = self._plan.facts.sizes, self.privacy.clip
        first = int(sizes[self._hosted.start : self._client].sum())
        y = np.zeros(sizes[self._hosted].sum())
        y[first : first + (1 if self._record else sizes[self._client])] = (
            1 if present else -int(self.privacy.replaces)
        )
        length = LOUDNESS * clip / (1 if self._record else self._local_step)
        return Rows(np.tile(length * self._direction, (len(y), 1)), y)

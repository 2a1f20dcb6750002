"""The server's arithmetic: complete the gradient, step, project, average. It has no Flower."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedgd.errors import DivergenceError
from fedgd.gradient.cohorts import ABSENT
from fedgd.randomness import Ahead, Floats, GaussianNoise, Ints, Randomness
from fedgd.rounds.optimizers import OPTIMIZERS, Memory
from fedgd.rounds.stack import Stack
from fedgd.theory.objective import squares

FAR = 1e10
"""An iterate this many times further out than the start, the minimiser and 1 has diverged."""

SAVED = ("w", "weighted_sum", "second_moments", "heard", "participation", "busiest", "active")


class ServerTerms:
    """What turns the clients' sum into g: the central noise, and then λw."""

    def __init__(self, stack: Stack, randomness: Randomness) -> None:
        l2 = stack.each(lambda p: [0 if p.scenario.clients.trains_locally else p.problem.l2])
        self._deviation = torch.from_numpy(stack.each(lambda p: [p.estimator.central_noise]))
        self._l2 = l2 if l2.any() else None
        streams = partial(randomness.stream, "central noise")
        noise = GaussianNoise(streams, (stack.runs, stack.first.model.size), self._deviation)
        self._noise = noise if self._deviation.any() else None

    def complete(self, total: Floats, w: Floats, round: int) -> Floats:
        """g, in place of the sum."""
        if self._noise is not None:
            torch.from_numpy(total).addcmul_(self._noise.of(round), self._deviation)
        if self._l2 is not None:
            total += self._l2 * w
        return total


class Descent:
    """Every array has a leading axis of runs. The iterate is float64 whatever the clients use."""

    def __init__(self, stack: Stack, randomness: Randomness) -> None:
        plan, runs = stack.first, stack.runs
        self.stack, self.randomness = stack, randomness
        self.round = 0
        """Rounds done."""
        self.w = np.tile(plan.model.start(), (runs, 1))
        self.released = 0
        """Rounds charged for: one more than those done while a round is under way."""
        self.on_release: Callable[[int, Ints | None], None] = lambda round, members: None
        """Told each round and the first run's cohort, before any request is made."""
        self._weights = np.array([p.iterate_weights for p in stack.plans])
        self._averages = bool(self._weights.any())
        self.weighted_sum = self.w * stack.spread(self._weights[:, :1])
        self.memory: Memory = {}
        self.second_moments = np.zeros((plan.rounds, runs))
        """‖g‖² in each round."""
        self.heard = np.zeros(plan.rounds)
        """Clients asked in each round, as a mean over the runs."""
        self.participation = np.zeros((runs, len(plan.facts.sizes)), np.int32)
        self.busiest = np.zeros((plan.rounds, runs), np.int32)
        """The most rounds that any client has been asked for, after each round."""
        self.active = np.ones(runs, bool)
        """False for a run that has ended because a client would have passed its cap."""

        self._cohorts, self._server = plan.estimator.cohorts, plan.scenario.server
        self._members = Ahead[Ints | None](runs * self._cohorts.size)
        self._terms = ServerTerms(stack, randomness)
        self._strides = -stack.each(lambda p: p.problem.steps()).T[..., None]
        """[rounds, runs or 1, 1]"""
        self._radius = stack.each(lambda p: p.problem.radius)
        self._cap = stack.each(lambda p: p.privacy.cap if p.privacy else math.inf)
        sizes = [1.0, math.sqrt(squares(self.w[0])), *(p.problem.distance for p in stack.plans)]
        self._far = FAR * max(size for size in sizes if size < math.inf)
        self._near = min(self._far, float(self._radius.min()))
        """Shorter iterates need neither projection nor a check."""

    @property
    def finished(self) -> bool:
        capped = not (self._cohorts.everyone or self.active.any())
        return capped or self.round >= self.stack.first.rounds

    def choose_cohort(self) -> Ints | None:
        """Draw the next round's clients, and charge them for it before anything is sent."""
        members = None
        if not self._cohorts.everyone:
            members = self._members.get(self.round + 1, self._draw_cohorts)
        members = self._charge(members)
        self.on_release(self.round + 1, None if members is None else members[0])
        return members

    def _draw_cohorts(self, rounds: range) -> list[Ints | None]:
        streams = (self.randomness.stream("cohort", round) for round in rounds)
        return [self._cohorts.draw(stream, len(self.w)) for stream in streams]

    def forfeit(self, members: Ints | None) -> None:
        """Pay for a round that may have been released and whose step was lost."""
        self._charge(None if members is None else np.tile(members, (len(self.w), 1)))
        self.abandon_round()

    def abandon_round(self) -> None:
        """Count a round that was charged for as done, without its step."""
        self.second_moments[self.round] = np.nan
        self._advance(self.w)

    def _charge(self, members: Ints | None) -> Ints | None:
        """The members that remain once each run that would pass its cap has ended."""
        t, self.released = self.round, self.round + 1
        before = self.busiest[t - 1] if t else 0
        if members is None:
            self.busiest[t], self.heard[t] = before + 1, self.participation.shape[1]
            return None
        present, runs = members != ABSENT, np.arange(len(members))[:, None]
        charged = ((self.participation[runs, members] + 1) * present).max(axis=1, initial=0)
        self.active &= charged <= self._cap
        present &= self.active[:, None]
        self.participation[np.nonzero(present)[0], members[present]] += 1
        self.busiest[t] = np.maximum(before, charged * self.active)
        self.heard[t] = present.sum() / len(members)
        return np.where(present, members, ABSENT)

    def rounds_taken(self, run: int) -> Ints:
        """How many rounds each client has been asked for."""
        with_everyone = self.released if self._cohorts.everyone else 0
        return np.asarray(self.participation[run].astype(np.int64) + with_everyone)

    @np.errstate(all="ignore")
    def step(self, total: Floats) -> None:
        """`total` is the clients' sum, whose memory becomes the next iterate's."""
        t, server, stride = self.round + 1, self._server, self._strides[self.round]
        if not self._cohorts.everyone:
            stride = stride * self.active[:, None]
        g = self._terms.complete(total, self.w, t)
        self.second_moments[t - 1] = squares(g)
        direction = OPTIMIZERS[server.optimizer](g, self.memory, server.momentum, t)
        w = np.multiply(direction, stride, out=total)
        w += self.w
        length = np.sqrt(squares(w))
        if not length[length.argmax()] < self._near:  # A third of the time of `max`.
            w *= np.minimum(self._radius / length, 1)[:, None]
            if not (np.isfinite(length) & (np.minimum(length, self._radius) < self._far)).all():
                raise self.divergence(t)
        self._advance(w)

    def _advance(self, w: Floats) -> None:
        self.w, self.round = w, self.round + 1
        if self._averages:
            self.weighted_sum += w * self.stack.spread(self._weights[:, self.round, None])

    def divergence(self, round: int) -> DivergenceError:
        p = self.stack.first.problem
        limit = f" to under 2/M = {2 / p.smoothness:.3g}" if p.step * p.smoothness >= 2 else ""
        limit = limit if p.smoothness < math.inf else ""
        return DivergenceError(
            f"The run diverged in round {round}. Lower server.step from {p.step:.3g}"
            f"{limit}, or set server.radius."
        )

    def models(self) -> Floats:
        """Each run's result so far: the average that its bound speaks of, or its last iterate."""
        total = self.stack.spread(self._weights[:, : self.round + 1].sum(axis=1, keepdims=True))
        return np.where(total > 0, self.weighted_sum / np.where(total > 0, total, 1), self.w)

    def state(self) -> dict[str, NDArray[Any]]:
        saved = {name: getattr(self, name) for name in SAVED}
        return {"round": np.array([self.round]), **saved, **self.memory}

    def restore(self, state: dict[str, NDArray[Any]]) -> None:
        self.memory = dict(state)
        self.round = self.released = int(self.memory.pop("round")[0])
        for name in SAVED:
            setattr(self, name, self.memory.pop(name))

"""Client logic, written once for a block of clients: batch, gradient, clip, perturb, sum."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedgd.data.federation import Rows
from fedgd.gradient.batches import Picks
from fedgd.gradient.cohorts import ABSENT
from fedgd.gradient.perturbations import Gaussian
from fedgd.node.hosted import Clip, Hosted, Piece
from fedgd.node.layout import Selection
from fedgd.node.local import LocalTraining
from fedgd.node.summing import Sum, gathered
from fedgd.node.tiers import Tiers
from fedgd.randomness import Ahead, Floats, GaussianNoise, Ints, Randomness, Streams
from fedgd.rounds.stack import Stack


@dataclass(frozen=True, eq=False)
class Cohort:
    """The block's part of a round's cohort. All are [runs or 1, units]."""

    clients: Ints
    present: NDArray[Any]
    """False for a unit that only pads."""
    shares: Floats
    """Each message's weight in the sum."""
    scales: list[Floats]
    """For each stage of noise."""
    deviation: Tensor
    """[runs or 1, 1]: of the noise on the sum, if that on the messages is Gaussian."""
    tiers: Tiers | None
    everyone: bool = False
    """Whether these are all the block's clients, as in every other round."""


Chunk = tuple[slice, Iterable[Piece]]
"""A stretch of a cohort's units, and their rows."""


class Block:
    def __init__(self, stack: Stack, rows: Rows, clients: range, randomness: Randomness) -> None:
        """`rows` are those of `clients`, in order."""
        plan = stack.first
        self.stack, self.clients, self.randomness = stack, clients, randomness
        self.model, self.estimator = plan.model, plan.estimator
        self._hosted = Hosted(plan, rows, clients)
        self._tensor = self._hosted.tensor
        self._clip = Clip(self._tensor(stack.each(lambda p: p.estimator.clip))[:, None])
        self._clips_records = self.estimator.record_clip < math.inf
        self._clips_messages = self.estimator.message_clip < math.inf
        stages = self.estimator.stages
        self._scales = [
            np.array([p.estimator.stages[index].scales for p in stack.plans])
            for index in range(len(stages))
        ]
        self._plan_of_run = stack.spread(np.arange(len(stack.plans)))[:, None]
        self._local = plan.scenario.clients.trains_locally
        private = plan.privacy is not None and plan.privacy.stage is not None
        self._noisy_steps = self._local and private and self._clips_records
        """Whether the first stage of noise is for each local step, and not for the message."""
        self._stages = range(self._noisy_steps, len(stages))
        # A sum of Gaussians is a Gaussian, so that noise alone may be drawn once for the block.
        self._noise_on_sum = all(stages[index].perturbation == Gaussian() for index in self._stages)
        self._by_message = (
            self._clips_messages or self._local or self.model.mixes_rows or not self._noise_on_sum
        )
        noise = partial(randomness.stream, clients.start, "noise")
        self._noise = GaussianNoise(noise, (stack.runs, self.model.size), self._clip.bound)
        rows_used = int(self.estimator.batches.divisors[clients.start : clients.stop].sum())
        self._batches = Ahead[list[Chunk]](stack.runs * rows_used)
        """Of rounds that everyone takes part in."""
        self._tiers, cohorts, batches = None, self.estimator.cohorts, self.estimator.batches
        if plan.privacy and plan.privacy.secret_cohort and not cohorts.everyone:
            needs = batches.sizes, batches.longest, self.estimator.local_steps
            spare = int(self._hosted.spare(stack.runs, stack.runs) / cohorts.rate)
            sizes, rows_each, steps = (each[clients.start : clients.stop] for each in needs)
            self._tiers = Tiers.of(sizes, rows_each, steps, spare)

    def answer(self, round: int, w: NDArray[Any], members: Ints | None) -> NDArray[Any]:
        """[runs, d]: the weighted sum of the messages of `members[runs, m]`, or of everyone."""
        assert len(w) == self.stack.runs  # or they would share their noise
        total = partial(self._sum, round, self._tensor(w), members, self._clip, noisy=True)
        return self._hosted.compute(total).cpu().numpy()

    def probe(self, round: int, w: NDArray[Any], members: Ints | None) -> tuple[int, int, Floats]:
        """How many gradients the clip shortens, of how many, and how it moves the sum[runs, d].

        This is for the simulation's observer. No message leads here.
        """
        tally = np.zeros(2, np.int64)

        def watch(ratios: Tensor) -> None:
            tally[:] += int((ratios > 1 + 1e-6).sum()), len(ratios)

        total = partial(self._sum, round, self._tensor(w), members, noisy=False)
        shift = self._hosted.compute(lambda: total(replace(self._clip, watch=watch)) - total(None))
        return int(tally[0]), int(tally[1]), shift.double().cpu().numpy()

    def _sum(
        self, round: int, w: Tensor, members: Ints | None, clip: Clip | None, noisy: bool
    ) -> Tensor:
        streams = self._streams(round)
        cohort = self._everyone if members is None else self._cohort(members)
        if not (cohort.everyone or cohort.present.any()):
            return torch.zeros_like(w)
        if noisy and self._noise_on_sum and self._stages:
            total = self._noise.of(round) * cohort.deviation
        else:
            total = torch.zeros_like(w)
        on_records = clip if self._clips_records else None
        if self._local:
            into = self._summing(total, streams, cohort, clip, noisy)
            self._train(into, streams, w, cohort, on_records, noisy)
        else:
            keys = self._hosted.keys(partial(streams, "dropout"), len(w))
            gradients = partial(self._hosted.gradients, w, on_records, keys)
            work = self._work(cohort, round)
            if self._by_message:
                into = self._summing(total, streams, cohort, clip, noisy)
                for units, pieces in work:
                    into.add(gathered(gradients, pieces), units)
            else:
                for piece in (piece for _, pieces in work for piece in pieces):
                    gradients(piece).add_to(total, piece.weights)
        return total

    def _streams(self, round: int) -> Streams:
        return partial(self.randomness.stream, self.clients.start, round)

    def _summing(
        self, total: Tensor, streams: Streams, cohort: Cohort, clip: Clip | None, noisy: bool
    ) -> Sum:
        stages = self.estimator.stages
        noise = [
            (stages[i].perturbation, self._tensor(cohort.scales[i]), streams("noise", i))
            for i in (self._stages if noisy and not self._noise_on_sum else ())
        ]
        clip = clip if self._clips_messages else None
        return Sum(total, self._tensor(cohort.shares), clip, noise)

    def _train(
        self, into: Sum, streams: Streams, w: Tensor, cohort: Cohort, clip: Clip | None, noisy: bool
    ) -> None:
        """Add the messages of local training, a chunk of units at a time."""
        runs = len(w)
        shape = (runs, cohort.clients.shape[1])
        clients, present = (np.broadcast_to(a, shape) for a in (cohort.clients, cohort.present))
        training = LocalTraining(
            self.stack, self._hosted, streams, clients, present, self._firsts(clients), cohort.tiers
        )
        noise = None
        if noisy and self._noisy_steps:
            noise = self.estimator.stages[0].perturbation, np.broadcast_to(cohort.scales[0], shape)
        for units in self._hosted.chunks(training.lengths, runs, runs, 2, cohort.tiers):
            into.add(training.updates(w, units, clip, noise), units)

    def _firsts(self, clients: Ints) -> Ints:
        return self._hosted.starts.take(clients - self.clients.start)

    @cached_property
    def _everyone(self) -> Cohort:
        full = self.estimator.batches.full
        members = np.tile(np.array(self.clients), (1 if full else self.stack.runs, 1))
        return replace(self._cohort(members), everyone=True)

    def _cohort(self, members: Ints) -> Cohort:
        tiers = None
        if self._by_message:  # Largest first, so that neighbours need little padding.
            sizes = self.estimator.batches.sizes[members] * (members != ABSENT)
            members = np.take_along_axis(members, np.argsort(-sizes, 1, kind="stable"), 1)
        if self._tiers:
            members, tiers = self._tiers.align(members, self.clients.start)
        present = members != ABSENT
        clients = np.where(present, members, self.clients.start)
        shares = self.estimator.cohorts.weights[clients] * present
        scales = [table[self._plan_of_run, clients] for table in self._scales]
        variance = sum(np.square(shares * scales[i]).sum(1, keepdims=True) for i in self._stages)
        deviation = self._tensor(np.atleast_2d(np.sqrt(variance)))
        return Cohort(clients, present, shares, scales, deviation, tiers)

    def _select(self, cohort: Cohort, rounds: range) -> list[Selection]:
        stream, clients = self._streams(rounds.start)("batch", len(rounds)), cohort.clients
        picks = self.estimator.batches.draw(stream, np.tile(clients.ravel(), len(rounds)))
        firsts = self._firsts(clients)
        own = (np.split(a, len(rounds)) for a in (picks.counts, picks.starts))
        return [
            Selection.of(Picks(counts, starts, picks.positions), cohort.present, firsts)
            for counts, starts in zip(*own, strict=True)
        ]

    def _work(self, cohort: Cohort, round: int) -> Iterable[Chunk]:
        if cohort.everyone and self.estimator.batches.full:
            return self._standing_work
        if cohort.everyone and self._batches.count > 1:
            return self._batches.get(round, self._everyones_work)
        return self._chunks(cohort, *self._select(cohort, range(round, round + 1)))

    def _everyones_work(self, rounds: range) -> list[list[Chunk]]:
        found = (self._chunks(self._everyone, one) for one in self._select(self._everyone, rounds))
        return [[(units, list(pieces)) for units, pieces in chunks] for chunks in found]

    @cached_property
    def _standing_work(self) -> list[Chunk]:
        """Everyone's full batches: the same rows in the same layout, in every round."""
        (found,) = self._everyones_work(range(1))
        keep = partial(self._hosted.standing, runs=self.stack.runs)
        return [(units, list(map(keep, pieces))) for units, pieces in found]

    def _chunks(self, cohort: Cohort, selection: Selection) -> Iterator[Chunk]:
        hosted, runs, groups = self._hosted, self.stack.runs, len(cohort.clients)
        means = 1 / self.estimator.batches.divisors[cohort.clients]
        if self._by_message:
            vectors = 1 if self._noise_on_sum else 3
            yield from hosted.units(selection, means, runs, vectors, cohort.tiers)
            return
        # Only the sum is wanted, so no row needs to know its client, and nothing is padded.
        values, used = cohort.shares * means, int(selection.counts.sum(axis=1).max())
        if hosted.cheaper_in_place(runs, groups, used):
            weights = selection.spread(values, hosted.starts, self.estimator.batches.full)
            pieces = hosted.pieces(None, weights, runs)
        else:
            pieces = hosted.pieces(*selection.flat(values), runs)
        yield slice(None), pieces

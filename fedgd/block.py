"""Client logic, written once for a block of clients: batch, gradient, clip, perturb, sum."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedgd.cohorts import ABSENT
from fedgd.data.federation import Rows
from fedgd.errors import InputError
from fedgd.layout import Selection
from fedgd.models.base import Batch, Gradients, clip_factors
from fedgd.perturbations import Gaussian
from fedgd.randomness import Floats, Ints, Randomness
from fedgd.stack import Stack

CHUNK_FLOATS = 1 << 22


@dataclass(frozen=True, eq=False)
class Chunk:
    batch: Batch
    weights: Tensor
    """[runs or 1, units, rows]"""
    units: slice


@dataclass(frozen=True, eq=False)
class Work:
    """What one round asks of the block."""

    chunks: Iterator[Chunk] | list[Chunk]
    shares: Floats
    """[runs or 1, units]: each message's weight in the sum."""
    scales: list[Floats]
    """[runs or 1, units], for each stage of noise."""


class Block:
    def __init__(self, stack: Stack, rows: Rows, clients: range, randomness: Randomness) -> None:
        """`rows` are those of `clients`, in order."""
        plan = stack.first
        self.stack, self.clients, self.randomness = stack, clients, randomness
        self.model, self.estimator = plan.model, plan.estimator
        self.dtype = plan.dtype
        self.device = torch.device(plan.scenario.device)
        if self.device.type == "cuda" and (self.device.index or 0) >= torch.cuda.device_count():
            raise InputError(f'device = "{self.device}": torch finds no such GPU; use "cpu"')
        sizes = plan.facts.sizes[clients.start : clients.stop]
        self._firsts = np.concatenate([np.zeros(clients.start, np.int64), sizes.cumsum() - sizes])
        y = torch.from_numpy(rows.y).to(self.device)
        self._rows = self.model.batch(self._tensor(rows.x)[None, None], y[None, None])
        self._clip = self._tensor(stack.each(lambda p: p.estimator.clip))[:, None]
        stages = self.estimator.stages
        self._scales = [
            np.array([p.estimator.stages[index].scales for p in stack.plans])
            for index in range(len(stages))
        ]
        # A sum of Gaussians is a Gaussian, so that noise alone may be drawn once for the block.
        self._noise_on_sum = all(stage.perturbation == Gaussian() for stage in stages)
        self._by_message = self.estimator.message_clip < math.inf or not self._noise_on_sum

    def answer(self, round: int, w: NDArray[Any], members: Ints | None) -> NDArray[Any]:
        """[runs, d]: the weighted sum of the messages of `members[runs, m]`, or of everyone."""
        work, point = self._work(round, len(w), members), self._tensor(w)
        streams = [
            self.randomness.stream("noise", index, self.clients.start, round)
            for index in range(len(work.scales))
        ]
        total = torch.zeros_like(point)
        for chunk in work.chunks:
            gradients = self.model.gradients(point, chunk.batch)
            if self.estimator.record_clip < math.inf:
                gradients.clip_records(self._clip[..., None])
            if self._noise_on_sum:
                total += self._sum(gradients, chunk, work, self.estimator.message_clip < math.inf)
                continue
            messages = gradients.messages(chunk.weights)
            if self.estimator.message_clip < math.inf:
                factors = clip_factors(torch.linalg.vector_norm(messages, dim=2), self._clip)
                messages = messages.mul_(factors[..., None]).nan_to_num_(0, 0, 0)
            messages = messages.transpose(0, 1)
            for stage, scale, stream in zip(
                self.estimator.stages, work.scales, streams, strict=True
            ):
                unit_scale = self._tensor(scale[:, chunk.units].T[..., None])
                messages = stage.perturbation.apply(messages, unit_scale, stream)
            total += (messages * self._tensor(work.shares[:, chunk.units].T[..., None])).sum(0)
        if self._noise_on_sum and streams:
            variance = sum(np.square(work.shares * scale).sum(axis=1) for scale in work.scales)
            noise = streams[0].normal(*total.shape).to(total)
            total.addcmul_(noise, self._tensor(np.sqrt(variance))[:, None])
        return total.cpu().numpy()

    def probe(self, round: int, w: NDArray[Any], members: Ints | None) -> tuple[int, int, Floats]:
        """How many gradients the clip shortens, of how many, and how it moves the sum[runs, d].

        This is for the simulation's observer. No message leads here.
        """
        work, point = self._work(round, len(w), members), self._tensor(w)
        shortened, count, shift = 0, 0, torch.zeros_like(point)
        on_messages = self.estimator.message_clip < math.inf
        for chunk in work.chunks:
            gradients = self.model.gradients(point, chunk.batch)
            shift -= self._sum(gradients, chunk, work, clip_messages=False)
            if on_messages:
                norms = torch.linalg.vector_norm(gradients.messages(chunk.weights), dim=2)
                real = self._tensor(work.shares[:, chunk.units]).gt(0).expand_as(norms)
            else:
                norms = gradients.record_norms()
                real = chunk.weights.gt(0).expand_as(norms)
                gradients.clip_records(self._clip[..., None])
            shortened += int((norms[real] > self.estimator.clip * (1 + 1e-6)).sum())
            count += int(real.sum())
            shift += self._sum(gradients, chunk, work, on_messages)
        return shortened, count, shift.double().cpu().numpy()

    def _sum(self, gradients: Gradients, chunk: Chunk, work: Work, clip_messages: bool) -> Tensor:
        if not self._by_message:
            return gradients.total(chunk.weights)
        shares = self._tensor(work.shares[:, chunk.units])
        if clip_messages:
            return gradients.clipped_total(chunk.weights, self._clip, shares)
        return gradients.total(chunk.weights * shares[..., None])

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(np.require(array, self.dtype, ["C", "W"])).to(self.device)

    def _work(self, round: int, runs: int, members: Ints | None) -> Work:
        if members is None and self.estimator.batches.full:
            return self._standing_work
        return self._lay_out(round, runs, members)

    @cached_property
    def _standing_work(self) -> Work:
        """With everyone and full batches, every round has the same layout."""
        work = self._lay_out(0, self.stack.runs, None)
        return Work(list(work.chunks), work.shares, work.scales)

    def _lay_out(self, round: int, runs: int, members: Ints | None) -> Work:
        selection, present = self._select(round, runs, members)
        shares = self.estimator.cohorts.weights[selection.clients] * present
        plans = self.stack.spread(np.arange(len(self.stack.plans)))[:, None]
        scales = [table[plans, selection.clients] for table in self._scales]
        return Work(self._chunks(selection, shares, runs), shares, scales)

    def _select(self, round: int, runs: int, members: Ints | None) -> tuple[Selection, Ints]:
        batches = self.estimator.batches
        if members is None:
            everyone = np.arange(self.clients.start, self.clients.stop)
            members = np.tile(everyone, (1 if batches.full else runs, 1))
        present = members != ABSENT
        clients, positions = np.where(present, members, self.clients.start), None
        if self._by_message and members.size:
            order = np.argsort(-batches.divisors[clients] * present, axis=1, kind="stable")
            clients, present = (np.take_along_axis(a, order, 1) for a in (clients, present))
        counts = batches.sizes[clients]
        if members.size and not batches.full:
            stream = self.randomness.stream("batch", self.clients.start, round)
            picks, drawn = batches.draw(stream, clients.ravel())
            picks = picks if picks.shape[1] else np.zeros((len(picks), 1), np.int64)
            positions, counts = picks.reshape(*clients.shape, -1), drawn.reshape(clients.shape)
        return Selection(clients, counts * present, self._firsts[clients], positions), present

    def _chunks(self, selection: Selection, shares: Floats, runs: int) -> Iterator[Chunk]:
        groups, features = len(selection.clients), self._rows.x[0, 0, 0].numel()
        per_row = runs * self.model.floats_per_row + groups * features
        limit = max(1, CHUNK_FLOATS // per_row)
        mean = 1 / self.estimator.batches.divisors[selection.clients]
        if self._by_message:
            for units, rows, real in selection.by_unit(
                limit, 3 * runs * self.model.size // per_row
            ):
                yield Chunk(self._take(rows), self._tensor(mean[:, units, None] * real), units)
            return
        rows, unit = selection.flat()
        padded = np.hstack([shares * mean, np.zeros((groups, 1))])
        weights = self._tensor(np.take_along_axis(padded, unit, 1)[:, None])
        in_place = (
            groups == 1 and rows.shape[1] == self._rows.y.numel() and (np.diff(rows) == 1).all()
        )
        for first in range(0, rows.shape[1], limit):
            part = slice(first, first + limit)
            batch = self._rows.take(part) if in_place else self._take(rows[:, None, part])
            yield Chunk(batch, weights[..., part], slice(None))

    def _take(self, rows: Ints) -> Batch:
        return self._rows.take(torch.from_numpy(rows).to(self.device))

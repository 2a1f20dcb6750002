"""The rows that a block hosts: on its device, and handed to the model in pieces that fit memory."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedgd.data.federation import Rows
from fedgd.models import gradient_backend
from fedgd.models.base import Batch, Gradients, find_device
from fedgd.models.copies import Copies, Parts
from fedgd.models.linear import Design, Linear
from fedgd.models.precision import full_precision
from fedgd.node.allocator import keep_freed_memory
from fedgd.node.layout import Selection, bundles, chunks, envelope, rounded
from fedgd.node.tiers import Tiers
from fedgd.planning import Plan
from fedgd.randomness import Floats, Ints, Stream

GPU_CHUNK_FLOATS = 1 << 28
# Moving a number from memory takes about as long as this many floating-point operations.
_MOVE = 50
# The share of a call to the model that one more stretch in it costs.
_STRETCH = 0.2
# Any large odd number keeps the seeds of neighbouring rows far apart.
_SEED_STEP = 0x2545F4914F6CDD1D


@dataclass(frozen=True, eq=False)
class Piece:
    batch: Batch
    weights: Tensor
    """[runs or 1, units, rows]"""
    rows: Ints
    """[groups, units, rows]: which of the block's rows these are."""
    design: Design | None = None
    """A linear model's layout of the batch, if it is kept from round to round."""


@dataclass(frozen=True, eq=False)
class Clip:
    """A bound on each record's gradient, or on each message."""

    bound: Tensor
    """[runs or 1, 1]"""
    watch: Callable[[Tensor], None] | None = None
    """Is shown the norms over the bound, before they are clipped. Only the observer sets it."""

    @cached_property
    def by_record(self) -> Tensor:
        return self.bound.unsqueeze(-1)

    def show(self, norms: Tensor, weights: Tensor) -> None:
        if self.watch:
            ratios = norms / self.bound.view(-1, *[1] * (norms.ndim - 1))
            self.watch(ratios[weights.ne(0).expand_as(norms)])


class Hosted:
    def __init__(self, plan: Plan, rows: Rows, clients: range) -> None:
        """`rows` are those of `clients`, in order."""
        self.model, self.dtype = plan.model, plan.dtype
        self.device = find_device(plan.scenario.device)
        sizes = plan.facts.sizes[clients.start : clients.stop]
        self.starts: Ints = np.concatenate([[0], sizes.cumsum()])
        """Each client's first row, and then the number of rows."""
        y = torch.from_numpy(rows.y).to(self.device)
        self._rows = self.model.batch(self.tensor(rows.x)[None, None], y[None, None])
        self._features = self._rows.x[0, 0, 0].numel()
        self._backend = gradient_backend(plan.scenario, self.model)
        self._floats = self._backend.floats_per_row
        if plan.estimator.record_clip < math.inf:
            self._floats += self._backend.floats_per_record
        self._joins = (
            self._backend.takes_stretches
            and plan.estimator.message_clip < math.inf
            and plan.estimator.record_clip == math.inf
            and not plan.scenario.clients.trains_locally
        )
        """Whether units of several lengths share a call."""
        on_cpu = self.device.type == "cpu"
        self._chunk_floats = self.model.chunk_floats if on_cpu else GPU_CHUNK_FLOATS
        self._row_cost = self.model.flops_per_row + _MOVE * self._floats
        whole = plan.estimator.batches.full and not plan.scenario.clients.trains_locally
        if whole and plan.estimator.message_clip < math.inf and self.model.reads_grams:
            self._rows = replace(self._rows, gram=self.compute(lambda: self._grams(sizes)))
        keep_freed_memory()

    def _grams(self, sizes: Ints) -> Tensor | None:
        """`Batch.gram` for the clients with so few rows that it adds a quarter to their memory."""
        small = np.flatnonzero(4 * sizes <= self._features)
        if not len(small):
            return None
        x = self._rows.x[0, 0].flatten(1)
        table = x.new_zeros(len(x), int(sizes[small].max()))
        small = small[np.argsort(-sizes[small], kind="stable")]
        for part in chunks(sizes[small], self.limit(1, 1), 0, spare=0):
            size = int(sizes[small[part.start]])
            rows = torch.from_numpy(self.starts[small[part], None] + np.arange(size)).to(x.device)
            own = x[rows]
            table[rows, :size] = own @ own.mT
        return table[None, None]

    def compute[Result](self, work: Callable[[], Result]) -> Result:
        """Closed forms need no autograd, whose bookkeeping is much of a small round's time."""
        with full_precision(self.device), torch.inference_mode(isinstance(self._backend, Linear)):
            return work()

    def tensor(self, array: NDArray[Any]) -> Tensor:
        copy = None if array.flags.writeable else True
        return torch.from_numpy(np.array(array, self.dtype, copy=copy, order="C")).to(self.device)

    def limit(self, runs: int, groups: int) -> int:
        """How many rows of each group are worked on at once."""
        return max(1, self._chunk_floats // (runs * self._floats + groups * self._features))

    def _unit_cost(self, runs: int, groups: int, vectors: int) -> int:
        """In rows: the memory of so many vectors of size d."""
        return vectors * runs * self.model.size * self.limit(runs, groups) // self._chunk_floats

    def spare(self, runs: int, groups: int) -> int:
        """How many rows of padding cost as much as one more stretch of units."""
        row_cost = runs * self._row_cost + groups * self._features * _MOVE
        return int((_STRETCH if self._joins else 1) * self.model.flops_per_call / row_cost)

    def chunks(
        self, lengths: Ints, runs: int, groups: int, vectors: int, tiers: Tiers | None
    ) -> Iterator[slice]:
        """Stretches of units of these lengths, if each also needs so many vectors of size d."""
        costs = self._unit_cost(runs, groups, vectors), self.spare(runs, groups)
        numbers = tiers.number if tiers else None
        return chunks(np.maximum(lengths, 1), self.limit(runs, groups), *costs, numbers)

    def units(
        self, selection: Selection, values: Floats, runs: int, vectors: int, tiers: Tiers | None
    ) -> Iterator[tuple[slice, Iterable[Piece]]]:
        """The selection's units a chunk at a time, and their rows, which weigh their values."""
        lengths = tiers.rows if tiers else np.maximum(envelope(selection.counts), 1)
        groups = len(selection.counts)
        stretches = self.chunks(lengths, runs, groups, vectors, tiers)
        costs = lengths + self._unit_cost(runs, groups, vectors)
        for bundle in bundles(stretches, costs, self.limit(runs, groups) if self._joins else 0):
            parts = [
                selection.padded(values, u, tiers.rows[u.start] if tiers else 1) for u in bundle
            ]
            pieces = self.pieces(*parts[0], runs) if len(parts) == 1 else [self._joined(parts)]
            yield slice(bundle[0].start, bundle[-1].stop), pieces

    def _joined(self, parts: list[tuple[Ints, Floats]]) -> Piece:
        rows, weights = (
            np.concatenate([a.reshape(len(a), 1, -1) for a in arrays], 2)
            for arrays in zip(*parts, strict=True)
        )
        spare = ((0, 0), (0, 0), (0, rounded(rows.shape[2]) - rows.shape[2]))
        rows, weights = np.pad(rows, spare), np.pad(weights, spare)
        batch = self._rows.take(torch.from_numpy(rows).to(self.device))
        batch = replace(batch, stretches=[index.shape[1:] for index, _ in parts])
        return Piece(batch, self.tensor(weights), rows)

    def cheaper_in_place(self, runs: int, groups: int, used: int) -> bool:
        """Whether working on every row costs less than gathering `used` rows for each group."""
        everything = int(self.starts[-1]) * (runs * self._row_cost + self._features * _MOVE)
        return everything <= used * (runs * self._row_cost + 3 * groups * self._features * _MOVE)

    def pieces(self, rows: Ints | None, weights: Floats, runs: int) -> Iterator[Piece]:
        """Of rows[groups, units, rows], cut along the last axis. None is all rows, in place."""
        groups, units, length = (1, *weights.shape[1:]) if rows is None else rows.shape
        count = -(-length // max(1, self.limit(runs, groups) // units))
        count = min(count, 1) if self.model.mixes_rows else count
        values = self.tensor(weights)
        step = rounded(-(-length // max(count, 1)))
        for first in range(0, length, max(step, 1)):
            part = slice(first, min(first + step, length))
            if rows is None:
                index, batch = np.arange(part.start, part.stop)[None, None], self._rows.take(part)
            else:
                index = rows[..., part]
                batch = self._rows.take(torch.from_numpy(index).to(self.device))
            if batch.gram is not None:
                whole = rows is not None and count == 1 and length <= batch.gram.shape[3]
                batch = replace(batch, gram=batch.gram[..., :length] if whole else None)
            yield Piece(batch, values[..., part], index)

    def standing(self, piece: Piece, runs: int) -> Piece:
        """For use in every round, by so many runs."""
        batch = replace(piece.batch, rows=piece.batch.x)
        design = self._backend.standing(batch, runs) if isinstance(self._backend, Linear) else None
        return replace(piece, batch=batch, design=design)

    def keys(self, stream: Callable[[], Stream], count: int) -> Ints | None:
        """A key for each of `count` runs, if the model draws anything."""
        return stream().words(count) if self.model.random else None

    def copies(self, w: Tensor, units: int) -> Copies:
        return Copies(w, units, self._backend.places(), self._backend.matrices())

    def gradients(
        self, w: Tensor | Parts, clip: Clip | None, keys: Ints | None, piece: Piece
    ) -> Gradients:
        """At w[runs, d], with each record's clipped."""
        seeds = None
        if keys is not None:
            seeds = torch.from_numpy(keys[:, None, None] + piece.rows * _SEED_STEP).to(self.device)
        if not isinstance(w, Tensor):
            gradients = self._backend.gradients_at(w, piece.batch, seeds)
        elif piece.design:
            gradients = piece.design.gradients(w)
        else:
            gradients = self._backend.gradients(w, piece.batch, seeds)
        if clip is not None:
            if clip.watch:
                clip.show(gradients.record_norms(), piece.weights)
            gradients.clip_records(clip.by_record)
        return gradients

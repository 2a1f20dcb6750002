"""Linear models. A record's gradient is slope × row, so it is never written out."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from fedgd.data.federation import Facts, Rows
from fedgd.losses import Binary, Loss
from fedgd.models.base import Batch, Constants, Evaluation, Gradients, Model
from fedgd.models.dense import affine, outer_sums, worth_reading_in_place
from fedgd.models.forms import squares
from fedgd.models.internals import onednn_packed
from fedgd.models.picked import Picked
from fedgd.models.products import NARROW, by_core, product, worth_packing
from fedgd.models.vectors import Vectors
from fedgd.randomness import Floats

EVALUATION_FLOATS = 1 << 20
IN_PLACE = 1 << 21
"""Gathering fewer numbers costs less, over a usual run, than Numba's start."""


class Slope(NamedTuple):
    of: Callable[[Tensor], Tensor]
    """From a batch's scores to the loss's derivative in them."""
    signed: bool = True
    """False if it is never negative."""


class Design(ABC):
    """A batch laid out for the products of so many runs.

    One that is used round after round also keeps what it derives from a clip and from weights.
    """

    def __init__(self, model: Linear, batch: Batch, runs: int, slope: Slope) -> None:
        assert batch.norms is not None
        self.norms, self._slope, self.width = batch.norms, slope, model.width
        self.groups, self.units, self.rows = batch.y.shape
        self._count = runs * model.outputs // self.groups
        """How many scores a row has."""
        self._scored = (runs, model.outputs, self.units * self.rows)
        self._limits: tuple[Tensor, Tensor | None, Tensor] | None = None

    @abstractmethod
    def _scores(self, w: Tensor) -> Tensor:
        """Contiguous, in the order [runs, outputs, units × rows]."""

    @abstractmethod
    def by_unit(self, slopes: Tensor) -> Tensor:
        """slopes[groups, units, scores, rows] @ each unit's rows"""

    @abstractmethod
    def add_to(self, target: Tensor, slopes: Tensor, weights: Tensor) -> None:
        """Add the weighted sum of all records to target[runs, size]."""

    def gradients(self, w: Tensor) -> LinearGradients:
        return LinearGradients(self._slope.of(self._scores(w).view(*self._scored)), self)

    def limits(self, bound: Tensor) -> tuple[Tensor | None, Tensor]:
        """The least and the greatest slope that keep each record's gradient within the bound."""
        if self._limits is None or self._limits[0] is not bound:
            limit = bound / self.norms.reshape(self.groups, 1, -1)
            self._limits = bound, -limit if self._slope.signed else None, limit
        return self._limits[1:]


class Gathered(Design):
    """The rows lie side by side, for the libraries' products."""

    def __init__(self, model: Linear, batch: Batch, runs: int, slope: Slope) -> None:
        super().__init__(model, batch, runs, slope)
        self._x = batch.x
        self._flat = self._x.flatten(1, 2)
        self._narrow = self.groups == 1 and self._count < NARROW
        like = self._x.new_empty(self.groups, self._count, self.width)
        matrices, self._columns = by_core(like, self._flat.mT)
        self._stacked = matrices.shape
        """The shape in which the products take and give the runs' parameters."""
        self._weighted: tuple[Tensor, Tensor] | None = None

    def _scores(self, w: Tensor) -> Tensor:
        matrices = w.view(*self._stacked)
        if self._narrow:  # The cores share the rows, not the scores.
            return product(self._flat, matrices.mT).mT.contiguous()
        return torch.bmm(matrices, self._columns)

    def by_unit(self, slopes: Tensor) -> Tensor:
        return product(slopes, self._x)

    def add_to(self, target: Tensor, slopes: Tensor, weights: Tensor) -> None:
        target.view(*self._stacked).add_(product(*self._factors(slopes, weights)))

    def _factors(self, slopes: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        depth, count, width = self._stacked
        # The weights go on whichever side has fewer numbers, if the runs that share rows agree.
        if self._weighted is None or self._weighted[0] is not weights:
            if width >= self._count or len(weights) > len(self._flat):
                slopes = slopes * weights.reshape(len(weights), 1, -1)
                return slopes.view(depth, count, -1), self._columns.mT
            rows = self._flat * weights.reshape(len(weights), -1, 1)
            self._weighted = weights, rows.expand(depth, -1, -1)
        return slopes.view(depth, count, -1), self._weighted[1]


class Packed(Gathered):
    """Rows that all runs share round after round, laid out once for oneDNN."""

    def __init__(self, model: Linear, batch: Batch, runs: int, slope: Slope) -> None:
        super().__init__(model, batch, runs, slope)
        self._score = onednn_packed(self._flat[0].T, self._count)
        self._sum: tuple[Tensor, Callable[[Tensor], Tensor]] | None = None

    def _scores(self, w: Tensor) -> Tensor:
        return self._score(w.view(self._count, -1))

    def add_to(self, target: Tensor, slopes: Tensor, weights: Tensor) -> None:
        if self._sum is None or self._sum[0] is not weights:
            rows = self._flat[0] * weights.reshape(self._flat.shape[1], 1)
            self._sum = weights, onednn_packed(rows, self._count)
        target.view(self._count, -1).add_(self._sum[1](slopes.view(self._count, -1)))


class InPlace(Design):
    """The rows stay where the block keeps them, for the compiled products."""

    def __init__(self, model: Linear, batch: Batch, runs: int, slope: Slope) -> None:
        super().__init__(model, batch, runs, slope)
        self._x = batch.rows.reshape(self.groups, -1, self.width)

    def _scores(self, w: Tensor) -> Tensor:
        return affine(self._x, w.view(self.groups, -1, self.width).mT).mT.contiguous()

    def by_unit(self, slopes: Tensor) -> Tensor:
        x = self._x.reshape(-1, self.rows, self.width)
        return outer_sums(x, slopes.flatten(0, 1).mT, None)

    def add_to(self, target: Tensor, slopes: Tensor, weights: Tensor) -> None:
        weighted = (slopes * weights.reshape(len(weights), 1, -1)).view(
            self.groups, self._count, -1
        )
        outer_sums(self._x, weighted.mT, None, target.view(self.groups, -1, self.width))


class LinearGradients(Gradients):
    def __init__(self, slopes: Tensor, design: Design) -> None:
        """slopes[runs, outputs, units × rows]"""
        self.slopes, self.design = slopes, design

    def _by_unit(self) -> Tensor:
        return self.slopes.view(*self.slopes.shape[:2], self.design.units, self.design.rows)

    def record_norms(self) -> Tensor:
        return self._by_unit().square().sum(1).sqrt_().mul_(self.design.norms)

    def rescale(self, factors: Tensor) -> None:
        self._by_unit().mul_(factors[:, None]).nan_to_num_(0, 0, 0)

    def clip_records(self, bound: Tensor) -> None:
        if self.slopes.shape[1] > 1:
            return super().clip_records(bound)
        self.slopes.nan_to_num_(0, 0, 0).clamp_(*self.design.limits(bound))

    def messages(self, weights: Tensor) -> Vectors:
        design, runs = self.design, len(self.slopes)
        groups, units = design.groups, design.units
        weighted = (self._by_unit() * weights[:, None]).view(groups, -1, units, design.rows)
        sums = design.by_unit(weighted.transpose(1, 2)).reshape(groups, units, runs // groups, -1)
        return Vectors.of(sums.transpose(1, 2).flatten(0, 1))

    def add_to(self, target: Tensor, weights: Tensor) -> None:
        self.design.add_to(target, self.slopes, weights)


class Linear(Model):
    """Parameters are a matrix [outputs, width], whose last column is the intercept if any."""

    method = "closed form"

    def __init__(self, name: str, loss: Loss, facts: Facts, intercept: bool) -> None:
        self.name, self.loss, self.intercept = name, loss, intercept
        self.outputs = len(facts.labels or ()) if loss.task == "classes" else 1
        self.features = math.prod(facts.shape)
        self.width = self.features + intercept
        self.size = self.outputs * self.width
        self.floats_per_row = 3 * self.outputs
        self.flops_per_row = 4 * self.size
        self.row_norm = math.hypot(facts.row_norm, intercept)
        """X, with the intercept."""
        self.target_bound = facts.target_bound

    def start(self) -> Floats:
        return np.zeros(self.size)

    def constants(self, radius: float, curvature: tuple[float, float] | None = None) -> Constants:
        least, most = curvature or (0.0, self.row_norm**2)
        low, high = self.loss.curvature
        slope = self.loss.slope_bound(self.row_norm * radius + self.target_bound)
        worst_target = self.target_bound if self.loss.task == "regression" else 0.0
        y = torch.tensor([[worst_target]], dtype=torch.float64)
        return Constants(
            convex=self.loss.convex,
            gradient_bound=slope * self.row_norm,
            smoothness=high * most,
            record_smoothness=high * self.row_norm**2,
            strong_convexity=low * least,
            starting_loss=float(self.loss.value(y.new_zeros(self.outputs, 1), y)),
        )

    def batch(self, x: Tensor, y: Tensor) -> Batch:
        """Its x is flat and ends in the intercept's 1."""
        x = F.pad(x.flatten(3), (0, 1), value=1) if self.intercept else x.flatten(3)
        return Batch(x, y.to(x), squares(x).sqrt_())

    def gradients(self, w: Tensor, batch: Batch, seeds: Tensor | None = None) -> Gradients:
        rows = batch.rows
        large = isinstance(rows, Picked) and rows.shape.numel() >= IN_PLACE
        design = InPlace if large and worth_reading_in_place(rows) else Gathered
        return design(self, batch, len(w), self._slope(batch)).gradients(w)

    def _slope(self, batch: Batch) -> Slope:
        return Slope(partial(self.loss.slope, y=batch.y.reshape(len(batch.y), 1, -1)))

    def standing(self, batch: Batch, runs: int) -> Design:
        """For use in every round. Rows that are the smaller side may be copied to save passes."""
        count, slope = runs * self.outputs, self._slope(batch)
        may_copy = len(batch.x) == 1 and self.width < count
        if may_copy and isinstance(self.loss, Binary):
            batch = replace(batch, rows=batch.x * (1 - 2 * batch.y[..., None]))
            slope = Slope(self.loss.slope_in_class_0, signed=False)
        packs = may_copy and worth_packing(batch.x, count)
        return (Packed if packs else Gathered)(self, batch, runs, slope)

    def scores(self, w: Floats, x: NDArray[Any]) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """In float64, a chunk at a time: which rows, their features, and [runs, outputs, rows]."""
        matrix = torch.from_numpy(w).reshape(-1, self.width)
        count = max(64, EVALUATION_FLOATS // max(self.features, len(matrix)))
        for first in range(0, len(x), count):
            part = slice(first, first + count)
            features = torch.from_numpy(x[part]).flatten(1).double()
            scores = matrix[:, : self.features] @ features.T
            if self.intercept:
                scores += matrix[:, -1:]
            yield part, features, scores.view(len(w), self.outputs, -1)

    def evaluate(self, w: Floats, rows: Rows, weights: Floats, gradient: bool) -> Evaluation:
        loss = torch.zeros(len(w), dtype=torch.float64)
        total = loss.new_zeros(len(w), self.outputs, self.features + 1)
        for part, x, scores in self.scores(w, rows.x):
            y = torch.from_numpy(rows.y[part]).double()[None, None]
            weight = torch.from_numpy(weights[part])
            loss += self.loss.value(scores, y)[:, 0] @ weight
            if gradient:
                slopes = self.loss.slope(scores, y).mul_(weight)
                total[..., :-1] += slopes @ x
                total[..., -1] += slopes.sum(2)
        flat = total[..., : self.width].reshape(len(w), -1).numpy()
        return Evaluation(loss.numpy(), flat if gradient else None)

    def predict(self, w: Floats, x: NDArray[Any]) -> NDArray[Any]:
        def decide(scores: Tensor) -> Tensor:
            if self.loss.task == "classes":
                return scores.max(1).indices
            return scores[:, 0].gt(0).long() if self.loss.task == "binary" else scores[:, 0]

        return torch.cat([decide(scores) for _, _, scores in self.scores(w, x)], 1).numpy()

    def module(self, w: Floats) -> torch.nn.Module:
        matrix = torch.from_numpy(w).view(self.outputs, self.width).float()
        # On the meta device the layer draws no start from torch's global generator.
        layer = torch.nn.Linear(self.features, self.outputs, self.intercept, device="meta")
        layer.weight = torch.nn.Parameter(matrix[:, : self.features].contiguous())
        if self.intercept:
            layer.bias = torch.nn.Parameter(matrix[:, -1].contiguous())
        return layer

    def restore(self, state: dict[str, Tensor]) -> Floats:
        layer = self.module(self.start())
        layer.load_state_dict(state)
        return torch.column_stack(list(layer.parameters())).detach().double().numpy().ravel()

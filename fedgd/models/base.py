"""What the clients, the plan and the observer need of a model.

Parameters are flat: `w[runs, size]`. Rows are laid out as `[groups, units, rows]`. `groups` is 1
when all runs share the rows and `runs` when each has its own. A unit is one client's batch,
padded with rows of weight 0. `weights[runs or 1, units, rows]` gives each row's weight.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedgd.data.federation import Rows


@dataclass(frozen=True)
class Batch:
    x: Tensor
    """[groups, units, rows, *shape]"""
    y: Tensor
    """[groups, units, rows]"""

    def take(self, rows: Tensor | slice) -> Self:
        """From a batch of one unit, the rows at index[groups, units, rows], or a slice of them."""

        def pick(part: Tensor) -> Tensor:
            if isinstance(rows, slice):
                return part[:, :, rows]
            return torch.unflatten(part[0, 0].index_select(0, rows.flatten()), 0, rows.shape)

        return replace(self, **{key: pick(part) for key, part in vars(self).items()})


def clip_factors(norms: Tensor, bound: Tensor) -> Tensor:
    """min(1, bound/norm): 1 for a zero vector, and 0 for one that is not finite."""
    return (bound / norms).clamp_(max=1).nan_to_num_(0)


class Gradients(ABC):
    """The loss gradients of a batch's records, in whatever form is cheapest to keep."""

    @abstractmethod
    def record_norms(self) -> Tensor:
        """[runs, units, rows]"""

    @abstractmethod
    def rescale(self, factors: Tensor) -> None:
        """Multiply each record's gradient by its factor. 0 erases one that is not finite."""

    @abstractmethod
    def messages(self, weights: Tensor) -> Tensor:
        """[runs, units, size]: the weighted sum of each unit's records."""

    @abstractmethod
    def total(self, weights: Tensor) -> Tensor:
        """[runs, size]: the weighted sum of all records."""

    def clip_records(self, bound: Tensor) -> None:
        """Shorten each record's gradient to at most `bound[runs or 1, 1, 1]`."""
        self.rescale(clip_factors(self.record_norms(), bound))

    def clipped_total(self, weights: Tensor, bound: Tensor, shares: Tensor) -> Tensor:
        """[runs, size]: each unit's message, clipped to `bound[runs or 1, 1]`, times its share."""
        messages = self.messages(weights)
        factors = clip_factors(torch.linalg.vector_norm(messages, dim=2), bound)
        if not factors.all():
            messages = messages.nan_to_num(0, 0, 0)
        return torch.bmm((factors * shares)[:, None], messages)[:, 0]


@dataclass(frozen=True)
class Constants:
    """What is certified of the mean loss, before the penalty. inf where nothing is."""

    convex: bool = False
    gradient_bound: float = np.inf
    """G, on one record's gradient."""
    smoothness: float = np.inf
    """M"""
    record_smoothness: float = np.inf
    """M for one record."""
    strong_convexity: float = 0.0
    """μ"""
    starting_loss: float = np.inf
    """A bound on any row's loss at w₀."""


@dataclass(frozen=True)
class Evaluation:
    loss: NDArray[np.float64]
    """[runs]: the weighted sum of the rows' losses."""
    gradient: NDArray[np.float64] | None
    """[runs, size], if it was asked for."""


class Model(ABC):
    name: str
    size: int
    """d, the number of trained parameters."""
    method: str
    """How gradients are computed, in words, for `fedgd plan`."""
    floats_per_row: int
    """The working memory that one run needs for one row, which sizes the chunks."""
    flops_per_row: int
    """Roughly what one row's gradient costs, which sizes the observer's work."""

    @abstractmethod
    def start(self) -> NDArray[np.float64]:
        """w₀, as [size]."""

    def constants(self, radius: float, curvature: tuple[float, float] | None = None) -> Constants:
        """On the ball of this radius. `curvature` is (Λ_min, Λ) where the data may be used."""
        return Constants()

    @abstractmethod
    def batch(self, x: Tensor, y: Tensor) -> Batch:
        """Laid-out rows, with whatever is worth computing once for rows that are used again."""

    @abstractmethod
    def gradients(self, w: Tensor, batch: Batch) -> Gradients: ...

    @abstractmethod
    def evaluate(
        self, w: NDArray[np.float64], rows: Rows, weights: NDArray[np.float64], gradient: bool
    ) -> Evaluation:
        """The observer's view of `w[runs, size]`, in bounded memory. `weights` is [rows]."""

    @abstractmethod
    def predict(self, w: NDArray[np.float64], x: NDArray[Any]) -> NDArray[Any]:
        """[runs, rows]: class indices, or coded regression targets."""

    @abstractmethod
    def module(self, w: NDArray[np.float64]) -> torch.nn.Module:
        """A plain torch module with the parameters `w[size]`."""

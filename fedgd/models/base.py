"""What the clients, the plan and the observer need of a model.

Parameters are flat: `w[runs, size]`. Rows are laid out as `[groups, units, rows]`. `groups` is 1
when all runs share the rows and `runs` when each has its own. A unit is one client's batch,
padded with rows of weight 0. `weights[runs or 1, units, rows]` gives each row's weight.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedgd.data.federation import Rows
from fedgd.errors import InputError
from fedgd.models.copies import Parts
from fedgd.models.picked import Inputs, Picked
from fedgd.models.vectors import WHOLE, Places, Vectors


@dataclass(frozen=True)
class Batch:
    rows: Inputs
    """[groups, units, rows, *shape]"""
    y: Tensor
    """[groups, units, rows]"""
    norms: Tensor | None = None
    """[groups, units, rows]: each row's length, if at hand."""
    gram: Tensor | None = None
    """[groups, units, rows, rows]: the products of a unit's rows with each other, if at hand."""
    stretches: Sequence[tuple[int, int]] = ()
    """For a backend that `takes_stretches`: the one unit is really so many units of so many rows,
    stretch after stretch. Rows past the last belong to none, and those of `gram` are padded."""

    @property
    def x(self) -> Tensor:
        """The rows as a tensor. Picked ones are copied each time."""
        return self.rows if isinstance(self.rows, Tensor) else self.rows.rows()

    def take(self, rows: Tensor | slice) -> Self:
        """From a batch of one unit, the rows at index[groups, units, rows], or a slice of them."""

        def pick(part: Tensor | None) -> Any:
            if part is None:
                return None
            return part[:, :, rows] if isinstance(rows, slice) else Picked(part[0, 0], rows).rows()

        x = pick(self.x) if isinstance(rows, slice) else Picked(self.x[0, 0], rows)
        return type(self)(x, pick(self.y), pick(self.norms), pick(self.gram))


def find_device(name: str) -> torch.device:
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f'device = "{name}": torch finds no such GPU; use "cpu"')
    return device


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
    def messages(self, weights: Tensor) -> Vectors:
        """[runs, units]: the weighted sum of each unit's records."""

    def add_to(self, target: Tensor, weights: Tensor) -> None:
        """Add the weighted sum of all records to target[runs, size]."""
        self.messages(weights).add_to(target, None)

    def clip_records(self, bound: Tensor) -> None:
        """Shorten each record's gradient to at most `bound[runs or 1, 1, 1]`."""
        self.rescale(clip_factors(self.record_norms(), bound))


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


class Backend(ABC):
    """What computes a model's gradients on the clients."""

    size: int
    """d, the number of trained parameters."""
    floats_per_row: int
    """The working memory that one run needs for one row, which sizes the chunks."""
    floats_per_record: int = 0
    """What it needs beyond that if each record's gradient is clipped."""
    takes_stretches: bool = False
    """Whether one call gives the messages of units of several lengths."""

    @abstractmethod
    def gradients(self, w: Tensor, batch: Batch, seeds: Tensor | None = None) -> Gradients:
        """`seeds[runs, units, rows]` key what a random model draws for each record."""

    def places(self) -> Places:
        """The parts in which `gradients_at` takes w, and in which it gives messages."""
        return {WHOLE: slice(0, self.size)}

    def matrices(self) -> Mapping[str, torch.Size]:
        """The shapes of the parts that it can take in factors."""
        return {}

    def gradients_at(self, parts: Parts, batch: Batch, seeds: Tensor | None = None) -> Gradients:
        w = parts[WHOLE]
        assert isinstance(w, Tensor)
        return self.gradients(w, batch, seeds)


class Model(Backend):
    name: str
    method: str
    """How gradients are computed, in words, for `fedgd plan`."""
    flops_per_row: int
    """Roughly what one row's gradient costs."""
    flops_per_call: int = 30_000_000
    """What the machine could do in the time that a call to `gradients` takes on no rows."""
    chunk_floats: int = 1 << 22
    """A chunk's working memory on a CPU: within the cache, unless calls would be too many."""
    random: bool = False
    """Whether a gradient draws random numbers, as dropout does."""
    mixes_rows: bool = False
    """Whether a row's loss depends on its unit's other rows, as with BatchNorm."""
    reads_grams: bool = False
    """Whether `Batch.gram` makes the norms of messages faster."""

    @abstractmethod
    def start(self) -> NDArray[np.float64]:
        """w₀, as [size]."""

    def constants(self, radius: float, curvature: tuple[float, float] | None = None) -> Constants:
        """On the ball of this radius. `curvature` is (Λ_min, Λ) where the data may be used."""
        return Constants()

    def calibrate(self, rows: Rows) -> None:
        """Show the training rows of a run without privacy, for statistics that w does not hold."""

    @abstractmethod
    def batch(self, x: Tensor, y: Tensor) -> Batch:
        """Laid-out rows, with whatever is worth computing once for rows that are used again."""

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

    @abstractmethod
    def restore(self, state: dict[str, Tensor]) -> NDArray[np.float64]:
        """The w[size] of a saved `module(w).state_dict()`. Frozen parameters are taken over."""

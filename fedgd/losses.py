"""The losses of a linear model, each with its certified constants.

Scores are [..., outputs, rows] and targets [..., 1, rows]; two classes are 0 and 1.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fedgd.scenario import Model


class Loss(ABC):
    task: ClassVar[Literal["regression", "binary", "classes"]]
    convex: ClassVar[bool] = True
    curvature: ClassVar[tuple[float, float]]
    """Bounds on the second derivative in the score. Times Λ_min and Λ, they are μ and M."""

    @abstractmethod
    def value(self, scores: Tensor, y: Tensor) -> Tensor:
        """[..., 1, rows]"""

    @abstractmethod
    def slope(self, scores: Tensor, y: Tensor) -> Tensor:
        """The derivative in the scores, which it may overwrite."""

    @abstractmethod
    def slope_bound(self, residual_bound: float) -> float:
        """On the slope's norm, where |score − y| is at most the given bound. Times X, it is G."""

    def minorants(self) -> Iterator[Loss]:
        """Smooth losses that are nowhere above this one and approach it, for finding f*."""
        yield self


class Binary(Loss):
    """A function of the margin, so a row of class 1 counts as its negative would in class 0."""

    task = "binary"

    @abstractmethod
    def slope_in_class_0(self, scores: Tensor) -> Tensor:
        """Never negative, which the clip relies on. It may overwrite the scores."""

    def slope(self, scores: Tensor, y: Tensor) -> Tensor:
        signs = 1 - 2 * y
        return self.slope_in_class_0(scores.mul_(signs)).mul_(signs)


def _margins(scores: Tensor, y: Tensor) -> Tensor:
    return scores * (2 * y - 1)


class LeastSquares(Loss):
    """r²/2, for the residual r = score − y"""

    task, curvature = "regression", (1.0, 1.0)

    def value(self, scores: Tensor, y: Tensor) -> Tensor:
        return (scores - y).square_().div_(2)

    def slope(self, scores: Tensor, y: Tensor) -> Tensor:
        return scores.sub_(y)

    def slope_bound(self, residual_bound: float) -> float:
        return residual_bound


@dataclass(frozen=True)
class Huber(Loss):
    """r²/2 up to the threshold, then linear"""

    task, curvature = "regression", (0.0, 1.0)
    threshold: float

    def value(self, scores: Tensor, y: Tensor) -> Tensor:
        return F.huber_loss(scores, y.expand_as(scores), reduction="none", delta=self.threshold)

    def slope(self, scores: Tensor, y: Tensor) -> Tensor:
        return scores.sub_(y).clamp_(-self.threshold, self.threshold)

    def slope_bound(self, residual_bound: float) -> float:
        return self.threshold


class Logistic(Binary):
    """ln(1 + exp(−margin))"""

    curvature = (0.0, 1 / 4)

    def value(self, scores: Tensor, y: Tensor) -> Tensor:
        return F.logsigmoid(_margins(scores, y)).neg_()

    def slope_in_class_0(self, scores: Tensor) -> Tensor:
        return scores.sigmoid_()

    def slope(self, scores: Tensor, y: Tensor) -> Tensor:
        return self.slope_in_class_0(scores).sub_(y)

    def slope_bound(self, residual_bound: float) -> float:
        return 1.0


class Softmax(Loss):
    """Cross-entropy"""

    task, curvature = "classes", (0.0, 1 / 2)

    def value(self, scores: Tensor, y: Tensor) -> Tensor:
        return scores.log_softmax(-2).take_along_dim(y.long(), -2).neg_()

    def slope(self, scores: Tensor, y: Tensor) -> Tensor:
        labels = y.long().expand(*scores.shape[:-2], 1, -1)
        return scores.softmax(-2).scatter_add_(
            -2, labels, scores.new_full((), -1).expand_as(labels)
        )

    def slope_bound(self, residual_bound: float) -> float:
        return math.sqrt(2)


@dataclass(frozen=True)
class Hinge(Binary):
    """max(0, 1 − margin). A positive width rounds the kink off from below."""

    curvature = (0.0, math.inf)
    width: float = 0.0

    def _active(self, shortfall: Tensor) -> Tensor:
        return (
            (shortfall / self.width).clamp_(0, 1) if self.width else shortfall.gt(0).to(shortfall)
        )

    def value(self, scores: Tensor, y: Tensor) -> Tensor:
        shortfall = 1 - _margins(scores, y)
        active = self._active(shortfall)
        return active * (shortfall - active * (self.width / 2))

    def slope_in_class_0(self, scores: Tensor) -> Tensor:
        return self._active(scores.add_(1))

    def slope_bound(self, residual_bound: float) -> float:
        return 1.0

    def minorants(self) -> Iterator[Loss]:
        return (Hinge(10.0**-digits) for digits in range(1, 8))


class Sigmoid(Binary):
    """1/(1 + exp(margin)), which is not convex"""

    convex, curvature = False, (0.0, 1 / (6 * math.sqrt(3)))

    def value(self, scores: Tensor, y: Tensor) -> Tensor:
        return torch.sigmoid(-_margins(scores, y))

    def slope_in_class_0(self, scores: Tensor) -> Tensor:
        chance = scores.sigmoid_()
        return chance.mul_(1 - chance)

    def slope_bound(self, residual_bound: float) -> float:
        return 1 / 4


LOSSES: dict[str, Callable[[Model], Loss]] = {
    "least-squares": lambda model: LeastSquares(),
    "huber": lambda model: Huber(model.threshold),
    "logistic": lambda model: Logistic(),
    "softmax": lambda model: Softmax(),
    "hinge": lambda model: Hinge(),
    "sigmoid": lambda model: Sigmoid(),
}

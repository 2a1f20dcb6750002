"""The steps of a chain. Each takes x[runs, records, ...], in any shape that keeps its order."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedgd.models.network.kernels import kernel
from fedgd.models.network.sites import Layer
from fedgd.models.network.uses import Uses
from fedgd.models.picked import Inputs, whole


class Link(ABC):
    @abstractmethod
    def __call__(self, x: Inputs, uses: Uses) -> Tensor: ...


@dataclass(frozen=True)
class Ruled(Link):
    layer: Layer
    shape: tuple[int, ...]
    """Of a record, as the layer takes it."""
    in_place: bool
    """Whether it can read `Picked` rows."""
    density: float = 1
    """The share of its results that max pooling passes on."""

    def __call__(self, x: Inputs, uses: Uses) -> Tensor:
        if not self.in_place or x.shape[2:] != self.shape:
            x = whole(x).reshape(*x.shape[:2], *self.shape)
        return self.layer.apply(x, uses.site(self.layer, self.density))


@dataclass(frozen=True)
class Plain(Link):
    """One of torch's functions, on the records as one batch."""

    func: Callable[..., Tensor]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    shape: tuple[int, ...] | None = None
    """Of an item of the batch, unless it works on each number by itself."""

    def __call__(self, x: Inputs, uses: Uses) -> Tensor:
        args = whole(x) if self.shape is None else whole(x).reshape(-1, *self.shape), *self.args
        faster = kernel(self.func, args, self.kwargs)
        result = faster(args[0]) if faster else self.func(*args, **self.kwargs)
        return result if self.shape is None else torch.unflatten(result, 0, (*x.shape[:2], -1))


@dataclass(frozen=True)
class Dropout(Link):
    p: float

    def __call__(self, x: Inputs, uses: Uses) -> Tensor:
        if uses.work.seeds is None:
            return F.dropout(whole(x), self.p)
        return (x := whole(x)) * uses.mask(x.shape[2:], self.p, x.dtype)

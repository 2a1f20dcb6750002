"""What the fast rules are made of: a layer's use, and a step with a hand-written derivative."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from fedgd.loops.windows import Window
from fedgd.models.copies import Moved
from fedgd.models.dense import affine
from fedgd.models.forms import Dense, Form, Outer
from fedgd.models.picked import Inputs, whole

Forms = tuple[Form, Form | None]
"""The gradients of a layer's weight and of its bias."""


@dataclass(frozen=True)
class Site:
    """One use of a layer: its parameters for each run, and where its gradients go."""

    part: Tensor | Moved
    """The weight, as [runs, *shape]. Only a linear layer's may be in factors."""
    bias: Tensor | None
    owners: int
    anchor: Tensor
    """Requires a gradient, so that autograd goes back as far as the first layer."""
    keep: Callable[[Forms], None]
    density: float
    """At most this share of the gradient at the layer's result is not zero, whatever the rows."""

    @property
    def weight(self) -> Tensor:
        assert isinstance(self.part, Tensor)
        return self.part

    def by_owner[Values: Inputs](self, values: Values) -> Values:
        """[runs, owners, places, last axis]"""
        return cast(Values, values.reshape(len(values), self.owners, -1, values.shape[-1]))

    def summed(self, values: Tensor) -> Form:
        places = self.by_owner(values)
        return Dense(places.squeeze(2) if places.shape[2] == 1 else places.sum(2))


@dataclass(frozen=True)
class Layer:
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    apply: Callable[[Any, Site], Tensor]
    """Of a tensor. A linear layer takes `Picked` rows too."""
    pooled: Callable[[Window, Tensor, Site], Tensor] | None = None
    """As `apply` and then the maxima in a window, if a compiled loop does both at once."""


class _Step(torch.autograd.Function):
    """Joins a result that was computed outside autograd to its hand-written derivative."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, forward: Any, backward: Any) -> Tensor:
        ctx.derivative = backward
        # Detached, because autograd forbids in-place activations on a view that is made here.
        result: Tensor = forward().detach()
        return result

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, None, None, None]:
        return ctx.derivative(g, ctx.needs_input_grad[0]), None, None, None


def step(
    x: Inputs,
    site: Site,
    forward: Callable[[], Tensor],
    backward: Callable[[Tensor, bool], Tensor | None],
) -> Tensor:
    result: Tensor = _Step.apply(x, site.anchor, forward, backward)
    return result


def _affine(x: Inputs, matrix: Tensor | Moved, bias: Tensor | None = None) -> Tensor:
    if isinstance(matrix, Tensor):
        return affine(x, matrix, bias)
    result = matrix.after(whole(x)).contiguous()
    return result if bias is None else result.add_(bias[:, None])


def multiply(x: Inputs, matrix: Tensor | Moved, site: Site, wrap: Callable[[Form], Form]) -> Tensor:
    """x[runs, places, inputs] times matrix[runs, outputs, inputs], plus the bias."""
    a = x.detach() if isinstance(x, Tensor) else x

    def backward(g: Tensor, further: bool) -> Tensor | None:
        g = g.contiguous()
        bias = None if site.bias is None else site.summed(g)
        site.keep((wrap(Outer(site.by_owner(a), site.by_owner(g), bias=bias)), bias))
        return _affine(g, matrix) if further else None

    return step(x, site, lambda: _affine(a, matrix.mT, site.bias), backward)

"""The fast rules: layers that run for all records and runs at once and keep their gradients.

A rule takes the arguments of the torch function that it stands in for, and returns a Layer, or
None for a call that it does not cover. A Layer sees `x[runs, records, *what the module passed]`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedgd.models.forms import ChannelsLast, Dense, Form, Lookups, Outer
from fedgd.models.network.patches import Window, patches
from fedgd.models.products import product

Forms = tuple[Form, Form | None]
"""The gradients of a layer's weight and of its bias."""


@dataclass(frozen=True)
class Site:
    """One use of a layer: its parameters for each run, and where its gradients go."""

    weight: Tensor
    """[runs, *shape]"""
    bias: Tensor | None
    owners: int
    anchor: Tensor
    """Requires a gradient, so that autograd goes back as far as the first layer."""
    keep: Callable[[Forms], None]

    def by_owner(self, values: Tensor) -> Tensor:
        """[runs, owners, places, last axis]"""
        return values.reshape(len(values), self.owners, -1, values.shape[-1])

    def summed(self, values: Tensor) -> Form:
        return Dense(Dense(self.by_owner(values).flatten(1, 2)).sums(None, self.owners))


@dataclass(frozen=True)
class Layer:
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    apply: Callable[[Tensor, Site], Tensor]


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


def _step(
    x: Tensor,
    site: Site,
    forward: Callable[[], Tensor],
    backward: Callable[[Tensor, bool], Tensor | None],
) -> Tensor:
    result: Tensor = _Step.apply(x, site.anchor, forward, backward)  # type: ignore[no-untyped-call]
    return result


def _multiply(x: Tensor, matrix: Tensor, site: Site, wrap: Callable[[Form], Form]) -> Tensor:
    """x[runs, places, inputs] times matrix[runs, outputs, inputs], plus the bias."""
    a = x.detach()

    def forward() -> Tensor:
        result = product(a, matrix.mT).contiguous()
        return result if site.bias is None else result.add_(site.bias[:, None])

    def backward(g: Tensor, further: bool) -> Tensor | None:
        g = g.contiguous()
        weight = wrap(Outer(site.by_owner(a), site.by_owner(g)))
        site.keep((weight, None if site.bias is None else site.summed(g)))
        return product(g, matrix) if further else None

    return _step(x, site, forward, backward)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Layer | None:
    def apply(x: Tensor, site: Site) -> Tensor:
        result = _multiply(x.reshape(len(x), -1, x.shape[-1]), site.weight, site, lambda f: f)
        return result.view(*x.shape[:-1], -1)

    return Layer(input, weight, bias, apply) if weight.ndim == 2 else None


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Layer | None:
    outputs, channels, *size = weight.shape
    axes = len(size)

    def each(value: int | Sequence[int]) -> tuple[int, ...]:
        values = (value,) if isinstance(value, int) else tuple(value)
        return values * (axes // len(values))

    window = Window(tuple(size), each(stride), each(dilation))
    if padding == "same":
        margins = [gap * (k - 1) for k, gap in zip(size, window.dilation, strict=True)]
    else:
        margins = [2 * p for p in each(0 if isinstance(padding, str) else padding)]
    sides = [side for m in reversed(margins) for side in (m // 2, m - m // 2)]

    def apply(x: Tensor, site: Site) -> Tensor:
        images = x.flatten(0, -axes - 2).movedim(1, -1)
        columns = patches(F.pad(images, [0, 0, *sides]) if any(sides) else images, window)
        result = _multiply(
            columns.view(len(x), -1, channels * math.prod(size)),
            site.weight.movedim(2, -1).flatten(2),
            site,
            lambda form: ChannelsLast(form, outputs, channels),
        )
        places = columns.shape[1 : 1 + axes]
        return result.view(*x.shape[: -axes - 1], *places, outputs).movedim(-1, -axes - 1)

    return Layer(input, weight, bias, apply) if groups == 1 else None


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Layer | None:
    rows, width = weight.shape

    def apply(x: Tensor, site: Site) -> Tensor:
        index = x.reshape(len(x), -1, 1).long()

        def backward(g: Tensor, further: bool) -> None:
            if padding_idx is not None:
                g = g.masked_fill(index == padding_idx % rows, 0)
            site.keep((Lookups(site.by_owner(index)[..., 0], site.by_owner(g), rows), None))

        result = _step(
            x, site, lambda: site.weight.gather(1, index.expand(-1, -1, width)), backward
        )
        return result.view(*x.shape, width)

    return (
        Layer(input, weight, None, apply) if max_norm is None and not scale_grad_by_freq else None
    )


def _scale_and_shift(x: Tensor, site: Site) -> Tensor:
    """x[runs, places, features] times the weight, plus the bias."""
    a, scale = x.detach(), site.weight.flatten(1)[:, None]

    def forward() -> Tensor:
        return a * scale if site.bias is None else site.bias.flatten(1)[:, None].addcmul(a, scale)

    def backward(g: Tensor, further: bool) -> Tensor | None:
        site.keep((site.summed(a * g), None if site.bias is None else site.summed(g)))
        return g * scale if further else None

    return _step(x, site, forward, backward)


def _last_axes_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, norm: Callable[[Tensor], Tensor]
) -> Layer | None:
    def apply(x: Tensor, site: Site) -> Tensor:
        features = site.weight[0].numel()
        return _scale_and_shift(norm(x).reshape(len(x), -1, features), site).view(x.shape)

    return None if weight is None else Layer(input, weight, bias, apply)


def _layer_norm(
    input: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Layer | None:
    return _last_axes_norm(
        input, weight, bias, lambda x: F.layer_norm(x, normalized_shape, eps=eps)
    )


def _rms_norm(
    input: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Layer | None:
    return _last_axes_norm(input, weight, None, lambda x: F.rms_norm(x, normalized_shape, eps=eps))


def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Layer | None:
    def apply(x: Tensor, site: Site) -> Tensor:
        normal = F.group_norm(x.flatten(0, 2), num_groups, eps=eps).movedim(1, -1)
        result = _scale_and_shift(normal.reshape(len(x), -1, x.shape[3]), site)
        return result.view(*x.shape[:3], *normal.shape[1:]).movedim(-1, 3)

    return None if weight is None else Layer(input, weight, bias, apply)


RULES: dict[Callable[..., Tensor], Callable[..., Layer | None]] = {
    F.linear: _linear,
    F.conv1d: _convolution,
    F.conv2d: _convolution,
    F.conv3d: _convolution,
    F.embedding: _embedding,
    F.layer_norm: _layer_norm,
    F.rms_norm: _rms_norm,
    F.group_norm: _group_norm,
}

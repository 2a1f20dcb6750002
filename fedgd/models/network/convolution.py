"""The fast rule for convolutions. Images are kept channels last."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fedgd.models.forms import ChannelsLast, Dense, Form, Outer
from fedgd.models.network.patches import Window, patches
from fedgd.models.network.sites import Layer, Site, multiply, step

FEW_CHANNELS = 8


def _side_by_side(x: Tensor) -> Tensor:
    """From [runs, ..., channels, height, width] to [images, runs × channels, height, width]."""
    stacks = x.reshape(len(x), -1, *x.shape[-3:])
    return stacks.permute(1, 3, 4, 0, 2).contiguous().flatten(3).movedim(3, 1)


def _apart(images: Tensor, leading: torch.Size) -> Tensor:
    """The inverse, where `leading` is [runs, ...]."""
    stacks = torch.unflatten(images, 1, (leading[0], -1)).permute(1, 0, 3, 4, 2).contiguous()
    return stacks.view(*leading, *stacks.shape[2:]).movedim(-1, -3)


def convolution(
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

    def columns(x: Tensor) -> Tensor:
        """[images, *places, *size, channels]"""
        images = x.flatten(0, -axes - 2).movedim(1, -1)
        return patches(F.pad(images, [0, 0, *sides]) if any(sides) else images, window)

    def in_order(form: Form) -> Form:
        return ChannelsLast(form, outputs, channels)

    def by_patches(x: Tensor, site: Site) -> Tensor:
        found = columns(x)
        matrix = site.weight.movedim(2, -1).flatten(2)
        result = multiply(found.view(len(x), -1, matrix.shape[2]), matrix, site, in_order)
        places = found.shape[1 : 1 + axes]
        return result.view(*x.shape[: -axes - 1], *places, outputs).movedim(-1, -axes - 1)

    def by_torch(x: Tensor, site: Site) -> Tensor:
        """The runs are the groups of one convolution. Only the kernel's gradient needs patches."""
        runs, given = len(x), x.detach()
        images = _side_by_side(given)
        filters = site.weight.flatten(0, 1).contiguous(memory_format=torch.channels_last)
        terms = window.stride, [m // 2 for m in margins], window.dilation, False, [0, 0], runs

        def forward() -> Tensor:
            shift = None if site.bias is None else site.bias.flatten()
            return _apart(torch.convolution(images, filters, shift, *terms), x.shape[:-3])

        def backward(g: Tensor, further: bool) -> Tensor | None:
            wanted = [further, site.owners == 1, False]
            derivative, gradient, _ = torch.ops.aten.convolution_backward(
                _side_by_side(g), images, filters, None, *terms, wanted
            )
            g = g.movedim(-3, -1)
            form: Form
            if site.owners == 1:
                form = Dense(gradient.reshape(runs, 1, -1))
            else:
                a = columns(given).view(runs, -1, filters[0].numel())
                form = in_order(Outer(site.by_owner(a), site.by_owner(g)))
            site.keep((form, None if site.bias is None else site.summed(g)))
            return _apart(derivative, x.shape[:-3]) if further else None

        return step(x, site, forward, backward)

    # Patches that overlap much are slow to write out and to add back. torch's own convolution is
    # slow on few channels and with strides.
    overlapping = window.stride == (1, 1) and math.prod(size) > 1
    even = not any(margin % 2 for margin in margins)
    apply = by_torch if overlapping and even and channels >= FEW_CHANNELS else by_patches
    return Layer(input, weight, bias, apply) if groups == 1 else None

"""The patches that a convolution multiplies by its kernel, which make it a matrix product."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Copying is fast when it moves at least this many adjacent numbers at a time.
_SHORT = 24


@dataclass(frozen=True)
class Window:
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]

    def __getitem__(self, axes: slice) -> "Window":
        return Window(self.size[axes], self.stride[axes], self.dilation[axes])

    def over(self, x: Tensor) -> Tensor:
        """A view of `x[images, *space, channels]` as [images, *places, *size, channels]."""
        for axis, (size, stride, gap) in enumerate(
            zip(self.size, self.stride, self.dilation, strict=True), start=1
        ):
            x = x.unfold(axis, gap * (size - 1) + 1, stride)[..., ::gap]
        return x.movedim(1 + len(self.size), -1)


class _Patches(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, window: Window) -> Tensor:
        ctx.window, ctx.shape = window, x.shape
        x = x.contiguous()
        if len(window.size) == 1 or window.size[-1] * x.shape[-1] >= _SHORT:
            return window.over(x).contiguous()
        # With few channels, lay the last axis out first: then whole patches are adjacent.
        last, rest = window[-1:], window[:-1]
        strips = last.over(x.flatten(0, -3)).unflatten(0, x.shape[:-2]).movedim(-3, 1).contiguous()
        found: Tensor = rest.over(strips.flatten(0, 1).flatten(-2)).unflatten(0, strips.shape[:2])
        return found.movedim(1, len(window.size)).contiguous().view(window.over(x).shape)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None]:
        total = g.new_zeros(ctx.shape)
        view = ctx.window.over(total)
        # Offsets that lie within one stride of each other never meet, so they are added at once.
        window = ctx.window
        steps = [
            s if gap == 1 else 1 for s, gap in zip(window.stride, window.dilation, strict=True)
        ]
        stretches = [
            [slice(first, first + step) for first in range(0, size, step)]
            for size, step in zip(window.size, steps, strict=True)
        ]
        for offsets in itertools.product(*stretches):
            part: Any = (..., *offsets, slice(None))
            view[part].add_(g[part])
        return total, None


def patches(x: Tensor, window: Window) -> Tensor:
    """`window.over(x)`, contiguous and with a fast derivative."""
    result: Tensor = _Patches.apply(x, window)  # type: ignore[no-untyped-call]
    return result

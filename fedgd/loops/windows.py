"""The windows that a convolution or a pooling slides over images whose channels come last."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor


def along(axes: int, value: int | Sequence[int]) -> tuple[int, ...]:
    """One of torch's settings, for each axis."""
    values = tuple(map(int, value)) if isinstance(value, Sequence) else (int(value),)
    return values * (axes // len(values))


class Window(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]

    def over(self, x: Tensor) -> Tensor:
        """A view of `x[images, *space, channels]` as [images, *places, *size, channels]."""
        for axis, (size, stride, gap) in enumerate(zip(*self, strict=True), start=1):
            x = x.unfold(axis, gap * (size - 1) + 1, stride)[..., ::gap]
        return x.movedim(1 + len(self.size), -1)

    def places(self, space: tuple[int, ...]) -> list[int]:
        """How many there are along each axis."""
        return [
            (side - gap * (size - 1) - 1) // stride + 1
            for side, size, stride, gap in zip(space, *self, strict=True)
        ]

    def offsets(self, image: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """In a contiguous image: where each window starts, and where its entries lie from there."""
        return _offsets(self, image)


@lru_cache(256)
def _offsets(window: Window, image: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    index, axes = window.over(torch.arange(math.prod(image)).view(1, *image))[0], len(window.size)
    starts, entries = index[(slice(None),) * axes + (0,) * (axes + 1)], index[(0,) * axes]
    return starts.flatten().contiguous(), entries.flatten().contiguous()

"""A convolution and its two derivatives, as products that read and write the images in place.

Images are [stacks, images, *space, channels], and each stack has its own filters.
"""

import math

import torch
from torch import Tensor

from fedgd.loops import MAY_SKIP_ZEROS, WIDE
from fedgd.loops.multiplying import Axis, Operand, plain, summed, times
from fedgd.loops.windows import Window

_FEWEST_ENTRIES, _FEWEST_ADJACENT = 128, 24
"""Of a window. With fewer, too many lanes stay empty when its entries lie along them."""
_DENSEST = 1 / 8 if WIDE else 1 / 4


def _patches(images: Tensor, window: Window) -> Operand:
    """A window's places in the images, by its entries."""
    places, entries = window.offsets(images.shape[2:])
    axes = Axis(places, len(places), images.shape[2:].numel()), Axis(entries, len(entries), 0)
    return Operand(images, *axes, len(images), images.shape[1], len(places))


def convolve(images: Tensor, window: Window, filters: Tensor, bias: Tensor | None) -> Tensor:
    """[stacks, images, places, outputs], for filters[stacks, a window's entries, outputs]."""
    result = times(_patches(images, window), filters, bias)
    return result.view(*images.shape[:2], -1, filters.shape[2])


def parameters_gradients(window: Window, images: Tensor, g: Tensor) -> list[Tensor]:
    """Of the filters and of the bias, for g[stacks, images, places, outputs]."""
    found = summed(_patches(images, window), plain(g))
    return list(map(_added, found))


def is_sparse(window: Window, channels: int, density: float) -> bool:
    """Whether `sparse_filters_gradient` is faster, where at most this share of g is not zero.

    The share is not read off g, so that no record chooses the way for the others.
    """
    adjacent = channels * (window.size[-1] if window.dilation[-1] == 1 else 1)
    wide = adjacent >= _FEWEST_ADJACENT and channels * math.prod(window.size) >= _FEWEST_ENTRIES
    return wide and density <= _DENSEST and MAY_SKIP_ZEROS.get()


def sparse_filters_gradient(window: Window, images: Tensor, g: Tensor) -> Tensor:
    """[stacks, outputs, a window's entries], with g on the left, where its zeros are skipped."""
    return _added(summed(plain(g), _patches(images, window))[0])


def _added(parts: Tensor) -> Tensor:
    return parts[:, 0] if parts.shape[1] == 1 else parts.sum(1)


def images_gradient(shape: torch.Size, window: Window, filters: Tensor, g: Tensor) -> Tensor:
    """For images of this shape, and filters[stacks, outputs, a window's entries]."""
    return times(plain(g), filters, into=_patches(g.new_empty(shape), window))

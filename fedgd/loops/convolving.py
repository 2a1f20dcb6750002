"""A convolution and its two derivatives, as products that read and write the images in place.

Images are [stacks, images, *space, channels], and each stack has its own filters.
"""

import torch
from torch import Tensor

from fedgd.loops.multiplying import Axis, Operand, evenly, summed, times
from fedgd.loops.windows import Window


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
    found = summed(_patches(images, window), g.flatten(1, 2))
    return [parts[:, 0] if parts.shape[1] == 1 else parts.sum(1) for parts in found]


def images_gradient(shape: torch.Size, window: Window, filters: Tensor, g: Tensor) -> Tensor:
    """For images of this shape, and filters[stacks, outputs, a window's entries]."""
    stacks, images, places, outputs = g.shape
    rows = Operand(g, evenly(places, outputs), evenly(outputs), stacks, images, places)
    return times(rows, filters, into=_patches(g.new_empty(shape), window))

"""GroupNorm of x[runs, images, *space, channels], an image at a time while it is in the cache.

Max pooling that follows is done there too, so the whole result never goes out to memory.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedgd.loops.lanes import WIDTH, after, every, fetch, load, store
from fedgd.loops.pooling import Pooling, pool_one, pooling_of, spread_one
from fedgd.loops.threads import helper, run, share
from fedgd.loops.windows import Window

# Longer sums would lose their last terms to rounding.
STRETCH = 256
_NO_POOLING = pooling_of(
    torch.empty(0, 1, 1, dtype=torch.float32, device="cpu"), Window((1,), (1,), (1,)), False
)


class Norm(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor
    """Both [runs, channels]."""
    means: Tensor
    inverse_spreads: Tensor
    """Both [runs, images, channels]: of each channel's group."""
    runs: int
    images: int
    places: int
    channels: int
    width: int
    """The channels in a group."""
    eps: float
    pooling: Pooling
    pools: bool


class Step(NamedTuple):
    norm: Norm
    outer: Tensor
    """The pooled result, or on the way back the gradient at the result."""
    whole: Tensor
    """Like x: the result, or the gradient at x. Pooling needs only each thread's first image."""
    sums: Tensor
    """[runs, images, 4, channels], to work in."""


@helper
def _sums(p: Any, u: Any, u_centres: Any, x: Any, x_centres: Any, sums: Any, coming: Any) -> None:
    """Over the places, and each less its centre: Σ u and Σ u·x, as the first two rows of `sums`.

    Meanwhile it fetches the image that is `coming`.
    """
    for channel in range(0, p.channels, WIDTH):
        width, first, second = p.channels - channel, every(0), every(0)
        u_centre, x_centre = load(u_centres, channel, width), load(x_centres, channel, width)
        for top in range(0, p.places, STRETCH):
            plain = mixed = every(0)
            for place in range(top, min(top + STRETCH, p.places)):
                at = place * p.channels + channel
                fetch(coming, at)
                values = load(u, at, width) - u_centre
                plain, mixed = plain + values, mixed + values * (load(x, at, width) - x_centre)
            first, second = first + plain, second + mixed
        store(sums, channel, width, first)
        store(sums, p.channels + channel, width, second)


def _forward(jobs: Any) -> None:
    p, pooled, whole, room = jobs[0]
    floats, count, images = p.places * p.channels, p.places * p.width, share(p.runs * p.images)
    for image in images:
        # What is pooled at once takes the same room every time, which stays in the cache.
        result = after(whole, (images.start if p.pools else image) * floats)
        own, parameters = image * p.channels, image // p.images * p.channels
        x, sums = after(p.x, image * floats), after(room, 4 * own)
        means, inverse_spreads = after(p.means, own), after(p.inverse_spreads, own)
        # Twice, the second time about the mean: a small variance is lost beside a large mean.
        for _ in range(2):
            _sums(p, x, means, x, means, sums, result)
            for group in range(0, p.channels, p.width):
                shift = square = 0.0
                for channel in range(group, group + p.width):
                    shift += sums[channel] / count
                    square += sums[p.channels + channel] / count
                for channel in range(group, group + p.width):
                    means[channel] += shift
                    inverse_spreads[channel] = 1 / math.sqrt(abs(square - shift * shift) + p.eps)
        for channel in range(0, p.channels, WIDTH):
            width, at = p.channels - channel, parameters + channel
            mean, bias = load(means, channel, width), load(p.bias, at, width)
            factor = load(inverse_spreads, channel, width) * load(p.weight, at, width)
            for place in range(p.places):
                at = place * p.channels + channel
                fetch(x, floats + at)
                values = (load(x, at, width) - mean) * factor + bias
                store(result, at, width, values)
        if p.pools:
            pool_one(p.pooling, image, result, pooled)


def _backward(jobs: Any) -> None:
    """(γg − mean(γg) − n·mean(γgn))/σ, for the normalised n = (x − mean)/σ."""
    p, gradients, whole, room = jobs[0]
    floats, count = p.places * p.channels, p.places * p.width
    for image in share(p.runs * p.images):
        own, weight = image * p.channels, after(p.weight, image // p.images * p.channels)
        x, result = after(p.x, image * floats), after(whole, image * floats)
        g = result if p.pools else after(gradients, image * floats)
        if p.pools:
            spread_one(p.pooling, image, g, gradients)
        means, inverse_spreads = after(p.means, own), after(p.inverse_spreads, own)
        of_bias, of_weight = after(room, 4 * own), after(room, 4 * own + p.channels)
        shifts, slopes = after(of_weight, p.channels), after(of_weight, 2 * p.channels)
        # The shifts are still 0.
        _sums(p, g, shifts, x, means, of_bias, result)
        for group in range(0, p.channels, p.width):
            inverse, shift, slope = inverse_spreads[group], 0.0, 0.0
            for channel in range(group, group + p.width):
                of_weight[channel] *= inverse
                shift -= weight[channel] * of_bias[channel] / count
                slope -= weight[channel] * of_weight[channel] / count
            for channel in range(group, group + p.width):
                shifts[channel], slopes[channel] = shift * inverse, slope * inverse * inverse
        for channel in range(0, p.channels, WIDTH):
            width = p.channels - channel
            mean, plus = load(means, channel, width), load(shifts, channel, width)
            times = load(slopes, channel, width)
            factor = load(inverse_spreads, channel, width) * load(weight, channel, width)
            for place in range(p.places):
                at = place * p.channels + channel
                fetch(x, floats + at)
                fetch(g, floats + at)
                values = plus + (load(x, at, width) - mean) * times + load(g, at, width) * factor
                store(result, at, width, values)


def _step(loop: Any, norm: Norm, outer: Tensor) -> Step:
    sums = outer.new_zeros(norm.runs, norm.images, 4, norm.channels)
    run(loop, step := Step(norm, outer, torch.empty_like(norm.x), sums))
    return step


def normalise(
    x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float, window: Window | None = None
) -> tuple[Tensor, Norm]:
    """The result, or its maxima in this window, and what `derivatives` needs."""
    runs, images, *space, channels = x.shape
    assert weight.shape == bias.shape == (runs, channels) == (runs, channels // groups * groups)
    means, inverse_spreads = x.new_zeros(2, runs, images, channels)
    sizes = runs, images, math.prod(space), channels, channels // int(groups)
    pooling, pooled = pooling_of(x.flatten(0, 1), window, False) if window else _NO_POOLING
    norm = Norm(x, weight, bias, means, inverse_spreads, *sizes, float(eps), pooling, bool(window))
    whole = _step(_forward, norm, pooled).whole
    return pooled.view(runs, images, *pooled.shape[1:]) if window else whole, norm


def derivatives(norm: Norm, g: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """In x, and for each image in the weight and in the bias."""
    assert g.numel() == (norm.pooling.winners if norm.pools else norm.x).numel()
    _, _, of_x, sums = _step(_backward, norm, g)
    return of_x, sums[:, :, 1], sums[:, :, 0]

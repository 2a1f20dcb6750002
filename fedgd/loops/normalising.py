"""GroupNorm of x[runs, images, places, channels], an image at a time while it is in the cache."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from fedgd.loops.lanes import WIDTH, after, every, fetch, load, store
from fedgd.loops.threads import helper, run, share

# Longer sums would lose their last terms to rounding.
STRETCH = 256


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


class Step(NamedTuple):
    norm: Norm
    g: Tensor
    result: Tensor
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
    p, _, result, room = jobs[0]
    floats, count = p.places * p.channels, p.places * p.width
    for image in share(p.runs * p.images):
        own, parameters = image * p.channels, image // p.images * p.channels
        x, sums = after(p.x, image * floats), after(room, 4 * own)
        means, inverse_spreads = after(p.means, own), after(p.inverse_spreads, own)
        # Twice, the second time about the mean: a small variance is lost beside a large mean.
        for _ in range(2):
            _sums(p, x, means, x, means, sums, after(result, image * floats))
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
                store(result, image * floats + at, width, values)


def _backward(jobs: Any) -> None:
    """(γg − mean(γg) − n·mean(γgn))/σ, for the normalised n = (x − mean)/σ."""
    p, gradients, result, room = jobs[0]
    floats, count = p.places * p.channels, p.places * p.width
    for image in share(p.runs * p.images):
        own, weight = image * p.channels, after(p.weight, image // p.images * p.channels)
        x, g = after(p.x, image * floats), after(gradients, image * floats)
        means, inverse_spreads = after(p.means, own), after(p.inverse_spreads, own)
        of_bias, of_weight = after(room, 4 * own), after(room, 4 * own + p.channels)
        shifts, slopes = after(of_weight, p.channels), after(of_weight, 2 * p.channels)
        # The shifts are still 0.
        _sums(p, g, shifts, x, means, of_bias, after(result, image * floats))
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
                store(result, image * floats + at, width, values)


def _step(loop: Any, norm: Norm, g: Tensor) -> tuple[Tensor, Tensor]:
    result, sums = g.new_empty(g.shape), g.new_zeros(norm.runs, norm.images, 4, norm.channels)
    run(loop, Step(norm, g, result, sums))
    return result, sums


def normalise(
    x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, Norm]:
    """The result, and what `derivatives` needs."""
    runs, images, places, channels = x.shape
    assert weight.shape == bias.shape == (runs, channels // groups * groups) == x.shape[::3]
    means, inverse_spreads = x.new_zeros(2, runs, images, channels)
    sizes = runs, images, places, channels, channels // int(groups)
    norm = Norm(x, weight, bias, means, inverse_spreads, *sizes, float(eps))
    return _step(_forward, norm, x)[0], norm


def derivatives(norm: Norm, g: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """In x, and for each image in the weight and in the bias."""
    result, sums = _step(_backward, norm, g)
    return result, sums[:, :, 1], sums[:, :, 0]

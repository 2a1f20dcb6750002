"""Pooling of images[images, *space, channels], by the mean or the maximum."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedgd.loops.lanes import PAGE, WIDTH, after, every, fetch, load, store, where
from fedgd.loops.threads import helper, run, share
from fedgd.loops.windows import Window


class Pooling(NamedTuple):
    winners: Tensor
    """Like the pooled images: which entry of its window each maximum is, as a float."""
    averaging: bool
    starts: Tensor
    entries: Tensor
    places: int
    size: int
    images: int
    floats: int
    """In one image."""
    channels: int


@helper
def _mean(p: Any, window: Any, width: int) -> Any:
    total = every(0)
    for entry in range(p.size):
        total += load(window, p.entries[entry * p.channels], width)
    return total / every(p.size)


@helper
def _maximum(p: Any, window: Any, width: int) -> Any:
    """And its number. As in torch, the last NaN wins, or else the first of the largest."""
    best, winner, number = load(window, 0, width), every(0), every(0)
    for entry in range(1, p.size):
        values = load(window, p.entries[entry * p.channels], width)
        number += every(1)
        wins = (values > best) | (values != values)
        best, winner = where(wins, values, best), where(wins, number, winner)
    return best, winner


@helper
def pool_one(p: Any, image: int, whole: Any, pooled: Any) -> None:
    """From the image at `whole` to its place among all the `pooled`."""
    for place in range(p.places):
        for channel in range(0, p.channels, WIDTH):
            width, at = p.channels - channel, (image * p.places + place) * p.channels + channel
            window = after(whole, p.starts[place] + channel)
            for entry in range(p.size):
                fetch(window, p.entries[entry * p.channels] + 2 * PAGE)
            fetch(pooled, at + PAGE)
            if p.averaging:
                store(pooled, at, width, _mean(p, window, width))
            else:
                best, winner = _maximum(p, window, width)
                store(pooled, at, width, best)
                fetch(p.winners, at + PAGE)
                store(p.winners, at, width, winner)


@helper
def spread_one(p: Any, image: int, whole: Any, pooled: Any) -> None:
    """The derivative, which goes the other way."""
    for i in range(p.floats):
        whole[i] = 0
    for place in range(p.places):
        for channel in range(0, p.channels, WIDTH):
            width, at = p.channels - channel, (image * p.places + place) * p.channels + channel
            g, winner, number = load(pooled, at, width), every(0), every(0)
            fetch(pooled, at + PAGE)
            if p.averaging:
                g = g / every(p.size)
            else:
                fetch(p.winners, at + PAGE)
                winner = load(p.winners, at, width)
            for entry in range(p.size):
                at = p.starts[place] + p.entries[entry * p.channels] + channel
                fetch(whole, at + p.floats)
                part = g if p.averaging else where(winner == number, g, every(0))
                store(whole, at, width, load(whole, at, width) + part)
                number += every(1)


def _pool(jobs: Any) -> None:
    p, whole, pooled = jobs[0]
    for image in share(p.images):
        pool_one(p, image, after(whole, image * p.floats), pooled)


def _spread(jobs: Any) -> None:
    p, whole, pooled = jobs[0]
    for image in share(p.images):
        spread_one(p, image, after(whole, image * p.floats), pooled)


def pooling_of(images: Tensor, window: Window, averaging: bool) -> tuple[Pooling, Tensor]:
    """And room for its result."""
    (starts, entries), channels = window.offsets(images.shape[1:]), images.shape[-1]
    shape = len(images), *window.places(images.shape[1:-1]), channels
    pooled, winners = images.new_empty(shape), images.new_empty(0 if averaging else shape)
    sizes = len(starts), len(entries) // channels, len(images), images.shape[1:].numel(), channels
    return Pooling(winners, averaging, starts, entries, *sizes), pooled


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, window: Window, averaging: bool) -> Tensor:
        ctx.shape, (ctx.pooling, pooled) = images.shape, pooling_of(images, window, averaging)
        run(_pool, (ctx.pooling, images.contiguous(), pooled))
        return pooled

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None, None]:
        whole = g.new_empty(ctx.shape)
        run(_spread, (ctx.pooling, whole, g.contiguous()))
        return whole, None, None


pool: Callable[[Tensor, Window, bool], Tensor] = _Pool.apply

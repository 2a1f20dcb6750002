"""Pooling of images[images, *space, channels], by the mean or the maximum."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedgd.loops.lanes import PAGE, WIDTH, after, every, fetch, load, store, where
from fedgd.loops.threads import helper, run, share
from fedgd.loops.windows import Window


class Pooling(NamedTuple):
    whole: Tensor
    pooled: Tensor
    winners: Tensor
    """Like `pooled`: which entry of its window each maximum is, as a float."""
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


def _pool(jobs: Any) -> None:
    p = jobs[0]
    for image in share(p.images):
        for place in range(p.places):
            for channel in range(0, p.channels, WIDTH):
                width, at = p.channels - channel, (image * p.places + place) * p.channels + channel
                window = after(p.whole, image * p.floats + p.starts[place] + channel)
                for entry in range(p.size):
                    fetch(window, p.entries[entry * p.channels] + 2 * PAGE)
                fetch(p.pooled, at + PAGE)
                if p.averaging:
                    store(p.pooled, at, width, _mean(p, window, width))
                else:
                    best, winner = _maximum(p, window, width)
                    store(p.pooled, at, width, best)
                    fetch(p.winners, at + PAGE)
                    store(p.winners, at, width, winner)


def _spread(jobs: Any) -> None:
    p = jobs[0]
    for image in share(p.images):
        whole = after(p.whole, image * p.floats)
        for i in range(p.floats):
            whole[i] = 0
        for place in range(p.places):
            for channel in range(0, p.channels, WIDTH):
                width, at = p.channels - channel, (image * p.places + place) * p.channels + channel
                g, winner, number = load(p.pooled, at, width), every(0), every(0)
                fetch(p.pooled, at + PAGE)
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


def _job(whole: Tensor, pooled: Tensor, winners: Tensor, window: Window, mean: bool) -> Pooling:
    (starts, entries), channels = window.offsets(whole.shape[1:]), whole.shape[-1]
    sizes = len(starts), len(entries) // channels, len(whole), whole.shape[1:].numel(), channels
    return Pooling(whole, pooled, winners, mean, starts, entries, *sizes)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, window: Window, averaging: bool) -> Tensor:
        shape = len(images), *window.places(images.shape[1:-1]), images.shape[-1]
        pooled, winners = images.new_empty(shape), images.new_empty(0 if averaging else shape)
        ctx.shape, ctx.terms = images.shape, (winners, window, averaging)
        run(_pool, _job(images.contiguous(), pooled, *ctx.terms))
        return pooled

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None, None]:
        whole = g.new_empty(ctx.shape)
        run(_spread, _job(whole, g.contiguous(), *ctx.terms))
        return whole, None, None


pool: Callable[[Tensor, Window, bool], Tensor] = _Pool.apply

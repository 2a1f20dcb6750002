"""Max pooling of images[images, *space, channels]. As in torch, NaN wins, and then the first."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedgd.models.loops.lanes import WIDTH, after, every, load, store, where
from fedgd.models.loops.threads import run, share
from fedgd.models.windows import Window


class Pooling(NamedTuple):
    whole: Tensor
    pooled: Tensor
    winners: Tensor
    """Like `pooled`: which of its window's entries each is, as a float."""
    starts: Tensor
    entries: Tensor
    places: int
    size: int
    images: int
    floats: int
    """In one image."""
    channels: int


def _pool(jobs: Any) -> None:
    p = jobs[0]
    for image in share(p.images):
        for place in range(p.places):
            window = after(p.whole, image * p.floats + p.starts[place])
            for channel in range(0, p.channels, WIDTH):
                width = p.channels - channel
                best, winner, number = load(window, channel, width), every(0), every(0)
                for entry in range(1, p.size):
                    values = load(window, p.entries[entry * p.channels] + channel, width)
                    number += every(1)
                    wins = (values > best) | (values != values)
                    best, winner = where(wins, values, best), where(wins, number, winner)
                at = (image * p.places + place) * p.channels + channel
                store(p.pooled, at, width, best)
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
                g, winner, number = load(p.pooled, at, width), load(p.winners, at, width), every(0)
                for entry in range(p.size):
                    at = p.starts[place] + p.entries[entry * p.channels] + channel
                    won = where(winner == number, g, every(0))
                    store(whole, at, width, load(whole, at, width) + won)
                    number += every(1)


def _job(whole: Tensor, pooled: Tensor, winners: Tensor, window: Window) -> Pooling:
    (starts, entries), channels = window.offsets(whole.shape[1:]), whole.shape[-1]
    sizes = len(starts), len(entries) // channels, len(whole), whole.shape[1:].numel(), channels
    return Pooling(whole, pooled, winners, starts, entries, *sizes)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, window: Window) -> Tensor:
        shape = len(images), *window.places(images.shape[1:-1]), images.shape[-1]
        pooled, winners = images.new_empty(shape), images.new_empty(shape)
        run(_pool, _job(images.contiguous(), pooled, winners, window))
        ctx.window, ctx.shape = window, images.shape
        ctx.save_for_backward(winners)
        return pooled

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None]:
        whole = g.new_empty(ctx.shape)
        run(_spread, _job(whole, g.contiguous(), ctx.saved_tensors[0], ctx.window))
        return whole, None


max_pool: Callable[[Tensor, Window], Tensor] = _MaxPool.apply

"""A convolution and its two derivatives, which read and write the images in place.

All three are one matrix product whose operands lie at offsets from a table, so no patch is ever
written out. Images are [stacks, images, *space, channels], and each stack has its own filters.
"""

import itertools
import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedgd.models.loops.lanes import WIDTH, after, every, load, scratch, store
from fedgd.models.loops.threads import helper, run, share
from fedgd.models.windows import Window

# A tile of 6 rows of lanes fills AVX2's registers, and a block of terms half the first cache.
TILE, ROWS, TERMS = 6, 384, 192
PANEL = TERMS * WIDTH


class Axis(NamedTuple):
    """Entry i lies at table[i % length] + step · (i // length): each image repeats the table."""

    table: Tensor
    length: int
    step: int


class Product(NamedTuple):
    """c[row, column] = start[column] + Σ a[row, term] · b[term, column], for each stack."""

    a: Tensor
    b: Tensor
    """[stacks, terms, columns]"""
    c: Tensor
    start: Tensor
    """[stacks, columns]. If `summed`, it is [stacks, parts, columns] and gets b's sums instead."""
    a_rows: Axis
    a_terms: Axis
    c_rows: Axis
    pieces: Tensor
    """[stretches, 3]: of each stretch of columns, where it lies in b and in c, and its length."""
    stretches: int
    columns: int
    stacks: int
    images: int
    parts: int
    """How many tasks share a stack's images."""
    summed: bool
    """Whether the images lie along the terms, and not the rows. Each part then has its own c."""
    overlapping: bool
    """Whether rows of c may meet. They then add up, from zero."""


@helper
def _offsets(axis: Any, first: int, count: int, into: Any) -> None:
    image, within = divmod(first, axis.length)
    done = 0
    while done < count:
        stretch = min(axis.length - within, count - done)
        for i in range(stretch):
            into[done + i] = axis.table[within + i] + image * axis.step
        done, image, within = done + stretch, image + 1, 0


@helper
def _put(c: Any, at: int, width: int, total: Any, adding: bool) -> None:
    store(c, at, width, total + load(c, at, width) if adding else total)


@helper
def _pack(b: Any, count: int, step: int, width: int, panel: Any) -> Any:
    """Copy so many rows of b into the panel, and give their sum."""
    total = every(0)
    for k in range(count):
        values = load(b, k * step, width)
        store(panel, k * WIDTH, WIDTH, values)
        total += values
    return total


@helper
def _tile(a: Any, rows: Any, terms: Any, count: int, panel: Any, start: Any) -> Any:
    a0, a1, a2 = after(a, rows[0]), after(a, rows[1]), after(a, rows[2])
    a3, a4, a5 = after(a, rows[3]), after(a, rows[4]), after(a, rows[5])
    s0 = s1 = s2 = s3 = s4 = s5 = start
    for k in range(count):
        b, at = load(panel, k * WIDTH, WIDTH), terms[k]
        s0, s1, s2 = s0 + every(a0[at]) * b, s1 + every(a1[at]) * b, s2 + every(a2[at]) * b
        s3, s4, s5 = s3 + every(a3[at]) * b, s4 + every(a4[at]) * b, s5 + every(a5[at]) * b
    return s0, s1, s2, s3, s4, s5


def _multiply(jobs: Any) -> None:
    p = jobs[0]
    a_rows, c_rows = scratch(p.pieces, ROWS), scratch(p.pieces, ROWS)
    terms, panel = scratch(p.pieces, TERMS), scratch(p.b, PANEL)
    for task in share(p.stacks * p.parts):
        stack, part = divmod(task, p.parts)
        first, last = p.images * part // p.parts, p.images * (part + 1) // p.parts
        images, image = last - first, stack * p.images + first
        height, depth = p.a_rows.length, p.a_terms.length
        a = after(p.a, image * (p.a_rows.step + p.a_terms.step))
        b = after(p.b, (image if p.summed else stack) * depth * p.columns)
        c = after(p.c, (task if p.summed else image) * p.c_rows.step)
        height, depth = (height, depth * images) if p.summed else (height * images, depth)
        if p.overlapping:
            for i in range(images * p.c_rows.step):
                c[i] = 0
        blocks = -(-depth // TERMS)
        for top in range(0, height, ROWS):
            rows = min(ROWS, height - top)
            _offsets(p.a_rows, top, rows, a_rows)
            _offsets(p.c_rows, top, rows, c_rows)
            for spare in range(rows, -(-rows // TILE) * TILE):  # Computed, and never stored.
                a_rows[spare] = a_rows[0]
            for block in range(blocks):
                term = depth * block // blocks
                count, adding = depth * (block + 1) // blocks - term, p.overlapping or block > 0
                _offsets(p.a_terms, term, count, terms)
                for piece in range(0, 3 * p.stretches, 3):
                    column, into, width = p.pieces[piece], p.pieces[piece + 1], p.pieces[piece + 2]
                    sums = _pack(
                        after(b, term * p.columns + column), count, p.columns, width, panel
                    )
                    if p.summed and top == 0:
                        _put(p.start, task * p.columns + column, width, sums, adding)
                    start = load(
                        p.start, stack * p.columns + column, 0 if adding or p.summed else width
                    )
                    for row in range(0, rows, TILE):
                        totals = _tile(a, after(a_rows, row), terms, count, panel, start)
                        for i in range(TILE):
                            if row + i < rows:
                                _put(c, c_rows[row + i] + into, width, totals[i], adding)


@lru_cache(256)
def _evenly(length: int, gap: int) -> Tensor:
    return torch.arange(length) * gap


def _rows(length: int, width: int) -> Axis:
    """Of a plain matrix for each image."""
    return Axis(_evenly(length, width), length, length * width)


@lru_cache(256)
def _pieces(columns: Tensor) -> Tensor:
    """From each column's offset in c to stretches of adjacent ones that fit the lanes."""
    offsets, found = columns.tolist(), []
    for _, adjacent in itertools.groupby(range(len(offsets)), lambda i: offsets[i] - i):
        stretch = list(adjacent)
        found += [(i, offsets[i], min(WIDTH, stretch[-1] + 1 - i)) for i in stretch[::WIDTH]]
    return torch.tensor(found)


def _axes(window: Window, shape: torch.Size) -> tuple[Axis, Axis]:
    """A window's places in the images, and its entries."""
    places, entries = window.offsets(shape[2:])
    return Axis(places, len(places), shape[2:].numel()), Axis(entries, len(entries), 0)


def _parts(shape: torch.Size, wanted: int = 1) -> int:
    """Enough for the cores to finish together."""
    stacks, images, cores = *shape[:2], torch.get_num_threads()
    even = cores // math.gcd(stacks, cores) if stacks * wanted < 16 * cores else 1
    return min(images, -(-wanted // even) * even)


def _product(
    a: Tensor,
    b: Tensor,
    c: Tensor,
    axes: tuple[Axis, Axis, Axis],
    columns: Tensor,
    start: Tensor | None = None,
    summed: bool = False,
    overlapping: bool = False,
) -> Tensor:
    stacks, images = a.shape[:2]
    parts = c.shape[1] if summed else _parts(a.shape, -(-images * axes[0].length // ROWS))
    start = a.new_zeros(stacks, len(columns)) if start is None else start.contiguous()
    assert b.numel() == stacks * (images if summed else 1) * axes[1].length * len(columns)
    assert start.numel() == stacks * (parts if summed else 1) * len(columns)
    pieces = _pieces(columns)
    sizes = len(pieces), len(columns), stacks, images, parts
    run(_multiply, Product(a, b, c, start, *axes, pieces, *sizes, summed, overlapping))
    return c


def convolve(images: Tensor, window: Window, filters: Tensor, bias: Tensor | None) -> Tensor:
    """[stacks, images, places, outputs], for filters[stacks, a window's entries, outputs]."""
    places, entries = _axes(window, images.shape)
    outputs = filters.shape[2]
    result = images.new_empty(*images.shape[:2], places.length, outputs)
    axes = places, entries, _rows(places.length, outputs)
    return _product(images, filters, result, axes, _evenly(outputs, 1), bias)


def parameters_gradients(window: Window, images: Tensor, g: Tensor) -> list[Tensor]:
    """Of the filters and of the bias, for g[stacks, images, places, outputs]."""
    places, entries = _axes(window, images.shape)
    # Each part has a gradient of its own, so there are a few for each core and no more.
    most = -(-4 * torch.get_num_threads() // len(images))
    outputs, parts = g.shape[3], min(most, _parts(images.shape))
    filters = images.new_empty(len(images), parts, entries.length, outputs)
    bias = images.new_empty(len(images), parts, outputs)
    axes = entries, places, _rows(entries.length, outputs)
    _product(images, g, filters, axes, _evenly(outputs, 1), bias, summed=True)
    return [found[:, 0] if parts == 1 else found.sum(1) for found in (filters, bias)]


def images_gradient(shape: torch.Size, window: Window, filters: Tensor, g: Tensor) -> Tensor:
    """For images of this shape, and filters[stacks, outputs, a window's entries]."""
    places, entries = _axes(window, shape)
    outputs = g.shape[3]
    assert g.shape[:3] == (*shape[:2], places.length)
    axes = _rows(places.length, outputs), Axis(_evenly(outputs, 1), outputs, 0), places
    return _product(g, filters, g.new_empty(shape), axes, entries.table, overlapping=True)

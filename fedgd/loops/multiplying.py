"""The matrix product. Its left side lies at offsets from tables, so it is never written out.

That side has a long axis, of each stack's records and their places, and a short one.
"""

import itertools
import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedgd.loops import MAY_SKIP_ZEROS
from fedgd.loops.blocks import AHEAD, PANEL, PANELS, ROWS, TERMS, Block, by_tiles, put
from fedgd.loops.lanes import (
    PAGE,
    WIDTH,
    after,
    every,
    fetch,
    load,
    scratch,
    store,
    total,
    transpose,
)
from fedgd.loops.skipping import by_lines, worth_skipping
from fedgd.loops.threads import helper, run, share

ROWS_OF_A_TASK = 8 * ROWS
_ROWS_KNOWN, _TERMS_KNOWN, _ALL_PANELS = ROWS + AHEAD, TERMS + 2 * AHEAD, PANELS * PANEL
NOTHING = torch.empty(0, dtype=torch.float32, device="cpu")


class Axis(NamedTuple):
    """Entry i lies at table[i % length] + step · (i // length)."""

    table: Tensor
    length: int
    step: int


class Operand(NamedTuple):
    """Stacks of matrices in `values`. A stack's long axis has so many records of so many places."""

    values: Tensor
    long: Axis
    short: Axis
    stacks: int
    records: int
    places: int = 1
    scattered: bool = False
    """Whether the long axis jumps about in memory. The short one then lies in one stretch."""


class Product(NamedTuple):
    """c[row, column] = start[column] + Σ a[row, term] · b[term, column], for each stack."""

    a: Operand
    b: Tensor
    b_rows: Axis
    """Where the terms of all stacks lie in b."""
    c: Tensor
    c_rows: Axis
    pieces: Tensor
    """[stretches, 3]: of each stretch of columns, where it lies in b and in c, and its length."""
    stretches: int
    columns: int
    parts: int
    """How many tasks share a stack's records."""
    skipping: bool
    start: Tensor = NOTHING
    """[stacks, columns]. If `summed`, it is [stacks, parts, columns] and gets b's sums instead."""
    started: bool = False
    weights: Tensor = NOTHING
    """[stacks, terms]: they multiply b."""
    weighted: bool = False
    turned: bool = False
    """Whether b is [stacks, columns, terms]."""
    summed: bool = False
    """Whether a's long axis is the terms, and not the rows. Each part then has its own c."""
    overlapping: bool = False
    """Whether a record's rows of c may meet. They then add up, from zero."""


@helper
def offsets(axis: Any, first: int, end: int, into: Any, room: int) -> None:
    """Of the entries from `first` on. The first stands for any from `end` on."""
    (repeat, within), done, count = divmod(first, axis.length), 0, min(room, end - first)
    while done < count:  # A stretch of the table at a time, which compiles to vectors.
        stretch = min(axis.length - within, count - done)
        table, own, shift = after(axis.table, within), after(into, done), repeat * axis.step
        for i in range(stretch):
            own[i] = table[i] + shift
        repeat, within, done = repeat + 1, 0, done + stretch
    for i in range(end - first, room):
        into[i] = into[0]


@helper
def _pack(p: Any, first: int, rows: Any, count: int, column: int, width: int, panel: Any) -> Any:
    """Copy so many of b's terms into the panel, and give their sum. `first` counts all stacks'.

    If b is turned, that sum is not by column.
    """
    sums = every(0)
    if p.turned:
        stack, term = divmod(first, p.a.short.length)
        b = after(p.b, (stack * p.columns + column) * p.a.short.length + term)
        for k in range(0, count, WIDTH):
            square = after(panel, k * WIDTH)
            for j in range(WIDTH):  # Lanes past the width repeat the last, and are not stored.
                at = min(j, width - 1) * p.a.short.length + k
                values = load(b, at, count - k)
                store(square, j * WIDTH, WIDTH, values)
                sums += values
            transpose(square)
        return sums
    for k in range(count):
        values = load(p.b, rows[k] + column, width)
        fetch(p.b, rows[k] + column + PAGE)
        if p.weighted:
            values = values * every(p.weights[first + k])
        store(panel, k * WIDTH, WIDTH, values)
        sums += values
    return sums


@helper
def records_of(a: Any, task: int, parts: int) -> tuple[int, int, int]:
    """The task's stack, and where its records begin and end among those of all stacks."""
    stack, part = divmod(task, parts)
    first = stack * a.records
    return stack, first + a.records * part // parts, first + a.records * (part + 1) // parts


def _multiply(jobs: Any) -> None:
    p, a = jobs[0], jobs[0].a
    a_rows, c_rows = scratch(p.pieces, _ROWS_KNOWN), scratch(p.pieces, ROWS)
    terms, panels = scratch(p.pieces, _TERMS_KNOWN), scratch(p.b, _ALL_PANELS)
    b_rows = scratch(p.pieces, TERMS)
    for task in share(a.stacks * p.parts):
        stack, first, last = records_of(a, task, p.parts)
        for i in range(first * p.c_rows.step, last * p.c_rows.step if p.overlapping else 0):
            p.c[i] = 0
        long, short = (a.long, first * a.places, last * a.places), (a.short, 0, a.short.length)
        (row_axis, top, bottom), (term_axis, left, right) = (
            (short, long) if p.summed else (long, short)
        )
        c = after(p.c, task * p.c_rows.step if p.summed else 0)
        start = after(p.start, (task if p.summed else stack) * p.columns)
        for piece in range(0, p.stretches, PANELS):
            pieces, many = after(p.pieces, 3 * piece), min(PANELS, p.stretches - piece)
            for term in range(left, right, TERMS):
                depth, adding = min(TERMS, right - term), p.overlapping or term > left
                offsets(term_axis, term, right, terms, _TERMS_KNOWN)
                in_b = term if p.summed else stack * right + term
                offsets(p.b_rows, in_b, in_b + depth, b_rows, depth)
                all_sums = every(0)
                for j in range(many):
                    column, width = pieces[3 * j], pieces[3 * j + 2]
                    sums = _pack(p, in_b, b_rows, depth, column, width, after(panels, j * PANEL))
                    all_sums += sums
                    if p.summed:
                        put(start, pieces[3 * j + 1], width, sums, adding)
                # Zero times infinity is NaN by any other way, and that erases a gradient.
                skipping = p.skipping and math.isfinite(total(all_sums))
                for row in range(top, bottom, ROWS):
                    height = min(ROWS, bottom - row)
                    offsets(row_axis, row, bottom, a_rows, height + AHEAD)
                    offsets(p.c_rows, row, bottom, c_rows, height)
                    starting = p.started and not adding
                    block = Block(
                        a.values, a_rows, height, terms, depth, panels, pieces, many,
                        c, c_rows, start, starting, adding, p.summed, a.scattered,
                    )  # fmt: skip
                    if skipping and worth_skipping(block):
                        by_lines(block)
                    else:
                        by_tiles(block)


@lru_cache(256)
def evenly(length: int, gap: int = 1) -> Axis:
    return Axis(torch.arange(length) * gap, length, length * gap)


@lru_cache(256)
def _pieces(columns: Tensor, in_b: bool = False) -> tuple[Tensor, int, int]:
    """From each column's offset in c, or in b, to stretches of adjacent ones that fit the lanes."""
    places, found = columns.tolist(), []
    for _, adjacent in itertools.groupby(range(len(places)), lambda i: places[i] - i):
        stretch = list(adjacent)
        for i in stretch[::WIDTH]:
            starts = (places[i], i) if in_b else (i, places[i])
            found.append((*starts, min(WIDTH, stretch[-1] + 1 - i)))
    return torch.tensor(found), len(found), len(places)


def plain(values: Tensor) -> Operand:
    """Of contiguous values[stacks, records, columns] or [stacks, records, places, columns]."""
    assert values.is_contiguous()
    stacks, records, *places, columns = values.shape
    axes = evenly(ROWS, columns), evenly(columns)
    return Operand(values, *axes, stacks, records, math.prod(places))


def parts_of(a: Operand, wanted: int = 1) -> int:
    """Enough for the cores to finish together."""
    cores = torch.get_num_threads()
    even = cores // math.gcd(a.stacks, cores) if a.stacks * wanted < 16 * cores else 1
    return min(a.records, -(-wanted // even) * even)


def times(
    a: Operand, b: Tensor, start: Tensor | None = None, into: Operand | None = None
) -> Tensor:
    """start[stacks, columns] + a @ b[stacks, a's short axis, columns], as [stacks, rows, columns].

    If the result goes `into` an operand, entries that meet there add up.
    """
    stacks, terms, columns = b.shape
    assert (stacks, terms) == (a.stacks, a.short.length)
    assert terms
    assert start is None or (start.shape == (stacks, columns) and into is None)
    rows, turned = a.records * a.places, not b.is_contiguous()
    if into is None:
        c, c_rows, c_columns = (
            b.new_empty(stacks, rows, columns),
            evenly(ROWS, columns),
            evenly(columns),
        )
    else:
        assert (into.stacks, into.records, into.places) == (stacks, a.records, a.places)
        assert into.short.length == columns
        c, c_rows, c_columns = into.values, into.long, into.short
    job = Product(
        a,
        b.mT.contiguous() if turned else b,
        evenly(TERMS, columns),
        c,
        c_rows,
        *_pieces(c_columns.table),
        parts=parts_of(a, -(-rows // ROWS_OF_A_TASK)),
        skipping=MAY_SKIP_ZEROS.get(),
        start=NOTHING if start is None else start.contiguous(),
        started=start is not None,
        turned=turned,
        overlapping=into is not None,
    )
    run(_multiply, job)
    return c


def summed(a: Operand, g: Operand, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """aᵀg as [stacks, parts, a's short axis, columns], and g's sums as [stacks, parts, columns].

    The parts are still to be added up. `weights[stacks, rows]` multiply the rows of g.
    """
    stacks, rows, columns = g.stacks, g.records * g.places, g.short.length
    assert (stacks, rows) == (a.stacks, a.records * a.places)
    assert rows
    assert weights is None or weights.numel() == stacks * rows
    # Each part has a whole result of its own, so there are a few for each core and no more.
    parts = min(-(-4 * torch.get_num_threads() // stacks), parts_of(a))
    c = g.values.new_empty(stacks, parts, a.short.length, columns)
    job = Product(
        a,
        g.values,
        g.long,
        c,
        evenly(a.short.length, columns),
        *_pieces(g.short.table, in_b=True),
        parts=parts,
        skipping=MAY_SKIP_ZEROS.get(),
        start=g.values.new_empty(stacks, parts, columns),
        weights=NOTHING if weights is None else weights.contiguous(),
        weighted=weights is not None,
        summed=True,
    )
    run(_multiply, job)
    return c, job.start

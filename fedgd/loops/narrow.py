"""The product and its sums for long rows and a few columns, which would not fill the lanes.

Here the lanes run along the rows, so each row of the operand must lie in one stretch.
"""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from fedgd.loops import WIDE
from fedgd.loops.blocks import put
from fedgd.loops.lanes import WIDTH, after, every, fetch, load, scratch, store, total
from fedgd.loops.multiplying import NOTHING, Operand, offsets, parts_of, records_of
from fedgd.loops.threads import helper, run, share

# A tile's sums and their factors fill the registers. Past the last column it repeats that one.
COLUMNS, ABREAST = 5, 4 if WIDE else 1
ROWS = 16
"""So many are added up at a time, while the next so many are fetched."""
SPAN, _SUMS, _ROWS_KNOWN = ABREAST * WIDTH, COLUMNS * ABREAST * WIDTH, 2 * ROWS


class Job(NamedTuple):
    a: Operand
    b: Tensor
    c: Tensor
    columns: int
    parts: int
    """How many tasks share a stack's rows."""
    start: Tensor = NOTHING
    """[stacks, columns]: what the product's sums begin with."""


@helper
def _clear(sums: Any) -> None:
    for i in range(COLUMNS * ABREAST):
        store(sums, i * WIDTH, WIDTH, every(0))


@helper
def _dot_step(a: Any, rows: Any, count: int, b: Any, step: int, last: int, sums: Any) -> None:
    """Of so many terms. b's columns lie a `step` apart, and are filled up with zeros."""
    for i in range(ABREAST):
        fetch(a, rows[ABREAST + i])
        values = load(a, rows[i], count)
        for j in range(COLUMNS):
            product = values * load(b, min(j, last) * step, WIDTH)
            put(sums, j * SPAN + i * WIDTH, WIDTH, product, True)


def _dots(jobs: Any) -> None:
    p, a = jobs[0], jobs[0].a
    rows, terms = scratch(a.long.table, _ROWS_KNOWN), a.short.length
    sums, rest = scratch(p.b, _SUMS), terms % WIDTH
    whole, step = terms - rest, -(-terms // WIDTH) * WIDTH
    for task in share(a.stacks * p.parts):
        stack, first, end = records_of(a, task, p.parts)
        for row in range(first, end, ABREAST):
            offsets(a.long, row, end, rows, 2 * ABREAST)
            for column in range(0, p.columns, COLUMNS):
                b, last = after(p.b, (stack * p.columns + column) * step), p.columns - 1 - column
                _clear(sums)
                for k in range(0, whole, WIDTH):
                    _dot_step(after(a.values, k), rows, WIDTH, after(b, k), step, last, sums)
                if rest:
                    _dot_step(after(a.values, whole), rows, rest, after(b, whole), step, last, sums)
                for i in range(ABREAST):
                    for j in range(COLUMNS):
                        if row + i < end and j <= last:
                            found = total(load(sums, j * SPAN + i * WIDTH, WIDTH))
                            start = p.start[stack * p.columns + column + j]
                            p.c[(row + i) * p.columns + column + j] = start + found


@helper
def _sum_tile(p: Any, a: Any, count: int, rows: Any, block: Any, column: int, c: Any) -> None:
    """Of so many entries of the block's rows."""
    g, height, adding = block
    sums, last = scratch(g, _SUMS), p.columns - 1 - column
    _clear(sums)
    for row in range(height):
        for i in range(ABREAST):
            fetch(a, rows[height + row] + i * WIDTH)
            values = load(a, rows[row] + i * WIDTH, count - i * WIDTH)
            for j in range(COLUMNS):
                product = values * every(g[row * p.columns + column + min(j, last)])
                put(sums, j * SPAN + i * WIDTH, WIDTH, product, True)
    for j in range(COLUMNS):
        for i in range(ABREAST):
            if j <= last:
                values = load(sums, j * SPAN + i * WIDTH, WIDTH)
                put(c, j * p.a.short.length + i * WIDTH, count - i * WIDTH, values, adding)


def _sums(jobs: Any) -> None:
    p, a = jobs[0], jobs[0].a
    rows, terms = scratch(a.long.table, _ROWS_KNOWN), a.short.length
    for task in share(a.stacks * p.parts):
        _, first, end = records_of(a, task, p.parts)
        for row in range(first, end, ROWS):
            offsets(a.long, row, a.stacks * a.records, rows, _ROWS_KNOWN)
            block = after(p.b, row * p.columns), min(ROWS, end - row), row > first
            for k in range(0, terms, SPAN):
                for column in range(0, p.columns, COLUMNS):
                    c = after(p.c, (task * p.columns + column) * terms + k)
                    if k + SPAN <= terms:  # Compiled without the checks.
                        _sum_tile(p, after(a.values, k), SPAN, rows, block, column, c)
                    else:
                        _sum_tile(p, after(a.values, k), terms - k, rows, block, column, c)


def times(a: Operand, b: Tensor, start: Tensor | None = None) -> Tensor:
    """start[stacks, columns] + a @ b[stacks, a's short axis, columns]: [stacks, rows, columns]."""
    stacks, terms, columns = b.shape
    assert (stacks, terms, 1) == (a.stacks, a.short.length, a.places)
    c = b.new_empty(stacks, a.records, columns)
    start = b.new_zeros(stacks, columns) if start is None else start.contiguous()
    assert start.shape == (stacks, columns)
    padded = F.pad(b.mT, (0, -terms % WIDTH)) if terms % WIDTH else b.mT
    run(_dots, Job(a, padded.contiguous(), c, columns, parts_of(a), start))
    return c


def summed(a: Operand, g: Tensor) -> Tensor:
    """gᵀa as [stacks, columns, a's short axis], for g[stacks, rows, columns]."""
    stacks, rows, columns = g.shape
    assert (stacks, rows, 1) == (a.stacks, a.records, a.places)
    assert rows
    c = g.new_empty(stacks, parts := parts_of(a), columns, a.short.length)
    run(_sums, Job(a, g, c, columns, parts))
    return c[:, 0] if parts == 1 else c.sum(1)

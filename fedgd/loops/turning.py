"""Adding up the parts of a matrix, and transposing it, in one pass."""

from typing import Any, NamedTuple

from torch import Tensor

from fedgd.loops.lanes import WIDTH, after, load, scratch, store
from fedgd.loops.threads import run, share

BAND = 32
ROOM = BAND * WIDTH


class Job(NamedTuple):
    given: Tensor
    result: Tensor
    stacks: int
    parts: int
    rows: int
    columns: int
    step: int
    """From one stack of the result to the next."""
    adding: bool


def _turn(jobs: Any) -> None:
    p, square = jobs[0], scratch(jobs[0].given, ROOM)
    bands, size = -(-p.columns // WIDTH), p.rows * p.columns
    for task in share(p.stacks * bands):
        stack, left = task // bands, task % bands * WIDTH
        width = min(WIDTH, p.columns - left)
        for top in range(0, p.rows, BAND):
            height = min(BAND, p.rows - top)
            given = after(p.given, stack * p.parts * size + top * p.columns + left)
            for i in range(height):
                total = load(given, i * p.columns, width)
                for part in range(1, p.parts):
                    total += load(given, part * size + i * p.columns, width)
                store(square, i * WIDTH, WIDTH, total)
            for j in range(width):
                line = after(p.result, stack * p.step + (left + j) * p.rows + top)
                for i in range(height):
                    line[i] = line[i] + square[i * WIDTH + j] if p.adding else square[i * WIDTH + j]


def turned(parts: Tensor, onto: Tensor | None) -> Tensor:
    """The sum of parts[stacks, parts, rows, columns], as [stacks, columns, rows] or `onto` that."""
    stacks, count, rows, columns = parts.shape
    result = parts.new_empty(stacks, columns, rows) if onto is None else onto
    assert (result.shape, result.dtype) == ((stacks, columns, rows), parts.dtype)
    step, first = result.stride(0), result[0]  # Which must be contiguous.
    run(_turn, Job(parts, first, stacks, count, rows, columns, step, onto is not None))
    return result

"""Adding up the parts of a matrix, and transposing it, in one pass."""

from typing import Any, NamedTuple

from torch import Tensor

from fedgd.loops.blocks import put
from fedgd.loops.lanes import WIDTH, after, load, scratch, store, transpose
from fedgd.loops.threads import run, share

SQUARE = WIDTH * WIDTH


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
    p, square = jobs[0], scratch(jobs[0].given, SQUARE)
    bands, size = -(-p.columns // WIDTH), p.rows * p.columns
    for task in share(p.stacks * bands):
        stack, left = task // bands, task % bands * WIDTH
        width = min(WIDTH, p.columns - left)
        for top in range(0, p.rows, WIDTH):
            height = min(WIDTH, p.rows - top)
            given = after(p.given, stack * p.parts * size + top * p.columns + left)
            for i in range(height):
                total = load(given, i * p.columns, width)
                for part in range(1, p.parts):
                    total += load(given, part * size + i * p.columns, width)
                store(square, i * WIDTH, WIDTH, total)
            transpose(square)
            for j in range(width):
                at = stack * p.step + (left + j) * p.rows + top
                put(p.result, at, height, load(square, j * WIDTH, WIDTH), p.adding)


def turned(parts: Tensor, onto: Tensor | None) -> Tensor:
    """The sum of parts[stacks, parts, rows, columns], as [stacks, columns, rows] or `onto` that."""
    stacks, count, rows, columns = parts.shape
    result = parts.new_empty(stacks, columns, rows) if onto is None else onto
    assert (result.shape, result.dtype) == ((stacks, columns, rows), parts.dtype)
    step, first = result.stride(0), result[0]  # Which must be contiguous.
    run(_turn, Job(parts, first, stacks, count, rows, columns, step, onto is not None))
    return result

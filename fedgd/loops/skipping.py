"""The way through a block whose left side has many zeros: after ReLU or pooling, or in the data.

Each row has a mask of its terms that are not zero, and takes only those, on four panels at once.
So the right side must be finite.
"""

from typing import Any

from fedgd.loops import WIDE
from fedgd.loops.blocks import PANEL, ROWS, adjacent, beginning, put
from fedgd.loops.lanes import WIDTH, after, bits, every, fetch, load, lowest, scratch, store, where
from fedgd.loops.threads import helper

BITS, ABREAST, SAMPLE = 64, 4, 64
_ROOM = ROWS + WIDTH
_TILES_COST = 0.55 if WIDE else 1.1


@helper
def worth_skipping(b: Any) -> bool:
    """By a sample of the entries. The costs are cycles for a row's terms."""
    passes, masks = -(-b.many // ABREAST), -(-b.depth // BITS)
    spare, found = _TILES_COST * b.many * b.depth - masks * (25 + 35 * passes), 0
    for i in range(SAMPLE if spare > 0 else 0):
        row, term = i * b.height // SAMPLE, i * 27 % SAMPLE * b.depth // SAMPLE
        found += b.a[b.a_rows[row] + b.terms[term]] != 0
    if 4.7 * passes * b.depth * found / SAMPLE >= spare:
        return False
    offsets, count = (b.a_rows, b.height) if b.across else (b.terms, b.depth)
    together = True
    for first in range(0, count, WIDTH):
        together &= adjacent(after(offsets, first), min(WIDTH, count - first))
    return together


@helper
def _masks_along(b: Any, terms: Any, count: int, masks: Any) -> None:
    for row in range(b.height):
        a, mask = after(b.a, b.a_rows[row]), 0
        for k in range(0, count, WIDTH):
            mask |= bits(load(a, terms[k], count - k) != every(0)) << k
        masks[row] = mask


@helper
def _masks_across(b: Any, terms: Any, count: int, masks: Any) -> None:
    """Each lane counts up its row's mask as a number, 16 bits at a time."""
    numbers = scratch(b.a, WIDTH)
    for row in range(0, b.height, WIDTH):
        a = after(b.a, b.a_rows[row])
        for i in range(WIDTH):
            masks[row + i] = 0
        for first in range(0, count, 16):
            number, bit = every(0), every(1)
            for k in range(first, min(first + 16, count)):
                number += where(load(a, terms[k], b.height - row) != every(0), bit, every(0))
                bit += bit
            store(numbers, 0, WIDTH, number)
            for i in range(WIDTH):
                masks[row + i] |= int(numbers[i]) << first


@helper
def _fetch_next(b: Any, terms: Any, row: int) -> None:
    """A row's share of what the next masks will read."""
    for i in range(BITS // WIDTH):
        if b.across:
            fetch(b.a, b.a_rows[row - row % WIDTH] + WIDTH - 1 + terms[BITS + row % WIDTH * 4 + i])
        else:
            fetch(b.a, b.a_rows[row] + terms[0] + BITS + WIDTH * i + WIDTH - 1)


@helper
def _line(a: Any, terms: Any, mask: int, panels: Any) -> Any:
    """Panels past the block's last hold anything, and their sums are not stored."""
    s0 = s1 = s2 = s3 = every(0)
    while mask:
        k, mask = lowest(mask), mask & (mask - 1)
        value, b = every(a[terms[k]]), after(panels, k * WIDTH)
        s0, s1 = s0 + value * load(b, 0, WIDTH), s1 + value * load(b, PANEL, WIDTH)
        s2, s3 = s2 + value * load(b, 2 * PANEL, WIDTH), s3 + value * load(b, 3 * PANEL, WIDTH)
    return s0, s1, s2, s3


@helper
def _side_by_side(pieces: Any) -> bool:
    found = True
    for j in range(ABREAST):
        found &= pieces[3 * j + 1] == pieces[1] + j * WIDTH and pieces[3 * j + 2] == WIDTH
    return found


@helper
def by_lines(b: Any) -> None:
    masks = scratch(b.terms, _ROOM)
    for first in range(0, b.depth, BITS):
        terms, count = after(b.terms, first), min(BITS, b.depth - first)
        if b.across:
            _masks_across(b, terms, count, masks)
        else:
            _masks_along(b, terms, count, masks)
        panels, adding = after(b.panels, first * WIDTH), b.adding or first > 0
        for piece in range(0, b.many, ABREAST):
            own, pieces = after(panels, piece * PANEL), after(b.pieces, 3 * piece)
            many, c = min(ABREAST, b.many - piece), after(b.c, pieces[1])
            plain = adding and many == ABREAST and _side_by_side(pieces)
            for row in range(b.height):
                if b.scattered and piece + ABREAST >= b.many:
                    _fetch_next(b, terms, row)
                totals, at = _line(after(b.a, b.a_rows[row]), terms, masks[row], own), b.c_rows[row]
                for j in range(ABREAST):
                    if plain:  # Compiled without the checks.
                        put(c, at + j * WIDTH, WIDTH, totals[j], True)
                    elif j < many:
                        total = totals[j] if first else totals[j] + beginning(b, piece + j)
                        put(b.c, at + pieces[3 * j + 1], pieces[3 * j + 2], total, adding)

"""A part of a matrix product that fits the caches, and the way through it for a dense left side."""

from typing import Any, NamedTuple

from fedgd.loops.lanes import WIDTH, after, every, fetch, load, scratch, store
from fedgd.loops.threads import helper

# A tile of 6 rows of lanes fills AVX2's registers. Two tiles' terms and one panel fit the first
# cache, and all the panels a fifth of the second.
TILE, ROWS, TERMS, PANELS = 6, 192, 160, 8
PAIR, PANEL = 2 * TILE, TERMS * WIDTH
AHEAD = 64
"""So many more offsets than the block's own may be read. They are valid, and of no other use."""


class Block(NamedTuple):
    """c[c_rows[i] + column] gets Σ a[a_rows[i] + terms[k]] · panels[k, column]."""

    a: Any
    a_rows: Any
    height: int
    terms: Any
    depth: int
    panels: Any
    pieces: Any
    """For each of `many` panels: its first column, where that lies in a row of c, and its width."""
    many: int
    c: Any
    c_rows: Any
    start: Any
    """By column: what the sums begin with, if they are `starting`."""
    starting: bool
    adding: bool
    """Whether they are added to what c holds."""
    across: bool
    """Whether neighbouring rows of a lie side by side, and not its terms."""
    scattered: bool
    """Whether a jumps about in memory along the other axis, where nothing else foresees it."""


@helper
def put(c: Any, at: int, width: int, total: Any, adding: bool) -> None:
    store(c, at, width, total + load(c, at, width) if adding else total)


@helper
def beginning(b: Any, piece: int) -> Any:
    return load(b.start, b.pieces[3 * piece], b.pieces[3 * piece + 2]) if b.starting else every(0)


@helper
def adjacent(offsets: Any, count: int) -> bool:
    found = True
    for i in range(1, count):
        found &= offsets[i] == offsets[0] + i
    return found


@helper
def _fetch_next(b: Any, rows: Any, turn: int, turns: int) -> None:
    """One turn's share of what the pair of tiles after these rows will read."""
    if b.across:
        while turn < b.depth:
            fetch(b.a, rows[PAIR] + PAIR + b.terms[turn])
            turn += turns
    else:
        while turn * WIDTH < b.depth + WIDTH - 1:
            for i in range(PAIR):
                fetch(b.a, rows[PAIR + i] + b.terms[0] + turn * WIDTH)
            turn += turns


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


@helper
def _put_tile(c: Any, rows: Any, count: int, width: int, totals: Any, adding: bool) -> None:
    for i in range(TILE):
        if i < count:
            put(c, rows[i], width, totals[i], adding)


@helper
def by_tiles(b: Any) -> None:
    copy, copy_rows, copy_terms = (
        scratch(b.a, PANEL),
        scratch(b.terms, PAIR),
        scratch(b.terms, TERMS),
    )
    for i in range(PAIR):
        copy_rows[i] = i
    for k in range(b.depth):
        copy_terms[k] = k * WIDTH
    for pair in range(0, b.height, PAIR):
        own = after(b.a_rows, pair)
        a, rows, terms = b.a, own, b.terms
        if b.many > 2 and adjacent(own, PAIR):  # Each term may lie on a page of its own.
            for k in range(b.depth):
                store(copy, k * WIDTH, WIDTH, load(b.a, own[0] + b.terms[k], PAIR))
            a, rows, terms = copy, copy_rows, copy_terms
        for half in range(1 + (pair + TILE < b.height)):
            row, tile = pair + half * TILE, after(rows, half * TILE)
            for j in range(b.many):
                if b.scattered:
                    _fetch_next(b, own, half * b.many + j, 2 * b.many)
                c, width = after(b.c, b.pieces[3 * j + 1]), b.pieces[3 * j + 2]
                for i in range(TILE):
                    fetch(c, b.c_rows[min(row + i, b.height - 1)])
                totals = _tile(a, tile, terms, b.depth, after(b.panels, j * PANEL), beginning(b, j))
                if row + TILE <= b.height and width == WIDTH:  # Compiled without the checks.
                    _put_tile(c, after(b.c_rows, row), TILE, WIDTH, totals, b.adding)
                else:
                    _put_tile(c, after(b.c_rows, row), b.height - row, width, totals, b.adding)

"""A part of a matrix product that fits the caches, and the way through it for a dense left side."""

from typing import Any, NamedTuple

from fedgd.loops import WIDE
from fedgd.loops.lanes import PAGE, WIDTH, after, every, fetch, load, scratch, store
from fedgd.loops.threads import helper

# A tile of 6 rows of lanes fills AVX2's registers, and two abreast keep AVX-512 busy. Two tiles'
# terms and their panels fit the first cache, and all the panels a fifth of the second. With AVX2
# the terms make whole masks, for skipping zeros.
TILE, ROWS, TERMS, PANELS = 6, 192, 160 if WIDE else 192, 8
ABREAST = 1 + WIDE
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
def _tiles(b: Any, a: Any, rows: Any, terms: Any, piece: int) -> Any:
    """The sums for this piece and for the next. Where those go unused, nothing computes them."""
    a0, a1, a2 = after(a, rows[0]), after(a, rows[1]), after(a, rows[2])
    a3, a4, a5 = after(a, rows[3]), after(a, rows[4]), after(a, rows[5])
    s0 = s1 = s2 = s3 = s4 = s5 = beginning(b, piece)
    t0 = t1 = t2 = t3 = t4 = t5 = beginning(b, min(piece + 1, b.many - 1))
    for k in range(b.depth):
        panel, at = after(b.panels, piece * PANEL + k * WIDTH), terms[k]
        u, v = load(panel, 0, WIDTH), load(panel, PANEL, WIDTH)
        x0, x1, x2 = every(a0[at]), every(a1[at]), every(a2[at])
        s0, s1, s2 = s0 + x0 * u, s1 + x1 * u, s2 + x2 * u
        t0, t1, t2 = t0 + x0 * v, t1 + x1 * v, t2 + x2 * v
        x3, x4, x5 = every(a3[at]), every(a4[at]), every(a5[at])
        s3, s4, s5 = s3 + x3 * u, s4 + x4 * u, s5 + x5 * u
        t3, t4, t5 = t3 + x3 * v, t4 + x4 * v, t5 + x5 * v
    return (s0, s1, s2, s3, s4, s5), (t0, t1, t2, t3, t4, t5)


@helper
def _put_rows(c: Any, rows: Any, count: int, width: int, totals: Any, adding: bool) -> None:
    for i in range(TILE):
        if i < count:
            put(c, rows[i], width, totals[i], adding)


@helper
def _put_tile(b: Any, row: int, piece: int, totals: Any) -> None:
    c, width = after(b.c, b.pieces[3 * piece + 1]), b.pieces[3 * piece + 2]
    if row + TILE <= b.height and width == WIDTH:  # Compiled without the checks.
        _put_rows(c, after(b.c_rows, row), TILE, WIDTH, totals, b.adding)
    else:
        _put_rows(c, after(b.c_rows, row), b.height - row, width, totals, b.adding)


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
    turns = -(-b.many // ABREAST)
    for pair in range(0, b.height, PAIR):
        own = after(b.a_rows, pair)
        a, rows, terms = b.a, own, b.terms
        if turns > 2 and adjacent(own, PAIR):  # Each term may lie on a page of its own.
            for k in range(b.depth):
                store(copy, k * WIDTH, WIDTH, load(b.a, own[0] + b.terms[k], PAIR))
            a, rows, terms = copy, copy_rows, copy_terms
        for half in range(1 + (pair + TILE < b.height)):
            row, tile = pair + half * TILE, after(rows, half * TILE)
            for turn in range(turns):
                if b.scattered:
                    _fetch_next(b, own, half * turns + turn, 2 * turns)
                piece = turn * ABREAST
                for j in range(piece, min(piece + ABREAST, b.many)):
                    c = after(b.c, b.pieces[3 * j + 1] + (0 if b.adding else PAGE))
                    for i in range(TILE):
                        fetch(c, b.c_rows[min(row + i, b.height - 1)])
                if WIDE and piece + 1 < b.many:
                    first, second = _tiles(b, a, tile, terms, piece)
                    _put_tile(b, row, piece, first)
                    _put_tile(b, row, piece + 1, second)
                else:
                    _put_tile(b, row, piece, _tiles(b, a, tile, terms, piece)[0])

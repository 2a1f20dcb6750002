"""What a column seems to be, judged by its rows. A private run never comes here."""

import math
import re

import numpy as np

from fedgd.data.cells import level, natural, spell
from fedgd.data.coding import Number
from fedgd.data.readers.arrays import MATRIX_COLUMN
from fedgd.data.table import Indices, Mask, Table, Words

MAX_LEVELS = 1000
FEW_LEVELS = 20

_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?|\d\d?[ -]\w{3,9}[ -]\d{2,4}"
    r"|\w{3,9} \d\d?, \d{4})([ T]\d.*)?"
)
_DRESSED_NUMBER = re.compile(r"[-+(]?[$€£¥]? ?[.,]?\d[\d.,' ]*[$€£%)-]?|[-+]?inf(inity)?", re.I)


def holds_numbers(table: Table, name: str) -> bool:
    """Whether most cells are numbers. Any other cell in such a column is then an error."""
    column = table.column(name)
    if not isinstance(column, Words):
        return True
    counts, finite, text = column.counts(), np.isfinite(column.values), np.isinf(column.values)
    dressed = text & _matching(column, _DRESSED_NUMBER)
    if 2 * counts[finite | dressed].sum() < counts[finite | text].sum():
        return False
    # A few numbers beside a word that recurs, as in 2, 3, 4, "5 or more", are categories.
    few = len(set(column.levels())) <= FEW_LEVELS
    return not (few and text.any() and not dressed.any() and counts[text].min() > 1)


def _matching(column: Words, pattern: re.Pattern[str]) -> Mask:
    return np.array([pattern.fullmatch(word) is not None for word in column.words], np.bool_)


def unusable(table: Table, name: str, train: Mask) -> str | None:
    """Why this column cannot be a feature, if it cannot."""
    column = table.column(name)
    if not isinstance(column, Words):
        return "it has no values" if (np.isnan(column) | ~train).all() else None
    counts = column.filled(train)
    if not (rows := int(counts.sum())):
        return "it has no values"
    if 2 * counts[_matching(column, _DATE)].sum() > rows:
        return "it holds dates"
    if not holds_numbers(table, name) and is_varied(len(_seen(column, train)), rows):
        return "its text is too varied for categories, like an id's"
    return None


def is_varied(levels: int, rows: int) -> bool:
    return levels > MAX_LEVELS or (levels > FEW_LEVELS and 2 * levels > rows)


def _seen(column: Words, rows: Mask | slice) -> list[str]:
    """Each level that these rows hold, in its plainest spelling: numbers in order, then words."""
    seen: dict[str, tuple[float, list[str | int], str]] = {}
    present = np.flatnonzero(column.filled(rows))
    for i in sorted(present.tolist(), key=lambda i: len(column.words[i])):
        word, value = column.words[i], float(column.values[i])
        name = word if math.isinf(value) or word.isdigit() else spell(value)
        seen.setdefault(level(word, value), (value, natural(name), name))
    return [name for *_, name in sorted(seen.values())]


def levels_of(table: Table, name: str, rows: Mask | slice) -> tuple[str, ...]:
    remedy = "In data.categories, list one if they are the same, or both if they are not"
    column = table.words(name)
    table.check_spellings(name, column.levels(), column.filled(rows), remedy)
    return tuple(_seen(column, rows))


def number_of(table: Table, name: str, train: Indices, scaled: bool) -> Number:
    """Scaled by the training rows' extremes, with their mean for a missing value."""
    values = table.numbers(name).take(train)
    if np.isnan(values).any():
        values = values[~np.isnan(values)]
    low, high = float(values.min()), float(values.max())
    size = max(abs(low), abs(high))
    mean = (values / size).mean(dtype=float) * size if size > 1e100 else values.mean(dtype=float)
    limits = (low, high) if scaled else None
    return Number(name=name, range=limits, fill=float(np.clip(mean, low, high)), scaled=scaled)


def holds_codes(table: Table, name: str, train: Mask) -> bool:
    """Whether a numeric column has three to five whole values, each of them in several rows.

    As categories they can still be fitted in order, so a wrong guess costs a few parameters.
    """
    values = table.numbers(name)
    if MATRIX_COLUMN.fullmatch(name) or len(np.unique(values[:100][train[:100]])) > 6:
        return False
    codes, counts = np.unique(values[train & ~np.isnan(values)], return_counts=True)
    return bool(3 <= len(codes) <= 5 and (codes == np.round(codes)).all() and counts.min() >= 5)


def holds_labels(table: Table, name: str) -> bool:
    """Whether a target names classes: text, two values, or whole numbers that keep recurring."""
    if not holds_numbers(table, name):
        return True
    values = np.unique(table.numbers(name))
    if len(values) <= 2:
        return True
    if not (values == np.round(values)).all() or 2 * len(values) > len(table):
        return False
    counts = table.words(name).counts()
    is_index = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    # Counts such as ages thin out at the ends; the many classes of a benchmark do not.
    is_even = len(values) <= MAX_LEVELS and 4 * counts[counts > 0].min() >= counts.max()
    return len(values) <= FEW_LEVELS or bool(is_index and is_even)

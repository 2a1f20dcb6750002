"""What the text of one cell means: a number, a missing value or a level."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

MISSING = ("", "?", "na", "n/a", "#n/a", "<na>", "nan", "null")
"""How files say that there is no value, in any letter case."""

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([ ,]\d{3})+(\.\d*)?", re.ASCII)
_DECIMAL_COMMA = re.compile(r"[+-]?[\d. ]*,\d+([eE][+-]?\d+)?", re.ASCII)
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[,.]\d{3}", re.ASCII)
_SWAPPED_MARKS = str.maketrans(",.", ".,")


def spell(value: object) -> str:
    """A value as text, with one spelling for 1 and 1.0."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        if math.isnan(value):
            return ""
        return str(int(value)) if value.is_integer() and abs(value) < 1e16 else repr(float(value))
    return "" if value is None else unicodedata.normalize("NFC", str(value)).strip()


def fold(name: str) -> str:
    """The form in which two spellings of a name are compared."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def listing(names: Sequence[str], most: int = 8) -> str:
    """The first few names, for a message."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(repr(name[:60]) for name in names[:most]) + rest


def _plain(word: str) -> str:
    return unicodedata.normalize("NFKC", word).replace("−", "-")


@dataclass(frozen=True)
class Notation:
    """How one file writes numbers."""

    decimal: str = "."
    grouped: bool = False
    """Whether the other mark may separate thousands. Only a scenario can say so."""

    def value(self, word: str) -> float:
        """The word's number: NaN if it is missing, and inf if it is not a finite number."""
        if word.lower() in MISSING:
            return math.nan
        word = _plain(word)
        if self.decimal == ",":
            word = word.translate(_SWAPPED_MARKS)
        if _THOUSANDS.fullmatch(word) and (self.grouped or "," not in word):
            word = word.replace(",", "").replace(" ", "")
        number = float(word) if _NUMBER.fullmatch(word) else math.inf
        return number if math.isfinite(number) else math.inf


POINT = Notation()
BY_CELL = "by cell"
"""In place of data.decimal in a private run, where no record may decide how another is read."""


@dataclass(frozen=True)
class ByCell(Notation):
    """Each cell's own mark."""

    separator: str = ""

    def value(self, word: str) -> float:
        return notation(None, self.separator, [word]).value(word)


def notation(declared: str | None, separator: str, sample: Iterable[str]) -> Notation:
    """The scenario's decimal mark, or else the one that the sample's numbers call for.

    Where 1,234 or 1.234 could be either, the mark is the other one, so that the cell is refused.
    """
    if declared == BY_CELL:
        return ByCell(separator=separator)
    if declared:
        return Notation(declared, grouped=True)
    words = [_plain(word) for word in sample if "," in word or "." in word]
    commas = [word for word in words if _DECIMAL_COMMA.fullmatch(word)]
    points = [word for word in words if _NUMBER.fullmatch(word)]
    # With plain numbers of both kinds, no one mark is the file's.
    if all(not all(map(_AMBIGUOUS.fullmatch, kind)) for kind in (commas, points)):
        return ByCell(separator=separator)
    if separator == ";":
        is_comma = bool(commas) or (bool(points) and all(map(_AMBIGUOUS.fullmatch, points)))
    else:
        is_comma = not all(map(_AMBIGUOUS.fullmatch, commas))
    return Notation("," if is_comma else ".")


def level(word: str, value: float) -> str:
    """The name of a cell's category: 1, 01 and 1.0 are one, and so are "yes" and "yes."."""
    if math.isfinite(value) and abs(value) < 2**53:
        return spell(value)
    return word.rstrip(". ") or word


def listed_level(value: object) -> str:
    """The name of a category that a scenario lists."""
    word = spell(value)
    return level(word, POINT.value(word))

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
AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[,.]\d{3}", re.ASCII)
"""Its mark could be a decimal one, or separate thousands."""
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
    plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    return re.sub(r"^'(.+)'$", r"\1", plain)


def listing(names: Sequence[str], most: int = 8) -> str:
    """The first few names, for a message."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(repr(name[:60]) for name in names[:most]) + rest


def natural(name: str) -> list[str | int]:
    """A sort key under which site2 comes before site10."""
    return [int(p) if i % 2 else p for i, p in enumerate(re.split(r"([0-9]{1,18})", name))]


@dataclass(frozen=True)
class Notation:
    """How a file writes numbers. Unless a mark is declared, each cell is read by its own."""

    decimal: str = "."
    """An ambiguous cell with the other mark is not a number."""
    declared: bool = False
    """Whether the scenario says so. Then the other mark may separate thousands."""

    def value(self, word: str) -> float:
        """The word's number: NaN if it is missing, and inf if it is not a finite number."""
        if word.lower() in MISSING:
            return math.nan
        word = unicodedata.normalize("NFKC", word).replace("−", "-")
        mark = self.decimal if self.declared else "," if "," in word else "."
        if not self.declared and mark != self.decimal and AMBIGUOUS.fullmatch(word):
            return math.inf
        if mark == ",":
            word = word.translate(_SWAPPED_MARKS)
        if _THOUSANDS.fullmatch(word) and (self.declared or "," not in word):
            word = word.replace(",", "").replace(" ", "")
        number = float(word) if _NUMBER.fullmatch(word) else math.inf
        return number if math.isfinite(number) else math.inf


POINT = Notation()
BY_CELL = "by cell"
"""In place of data.decimal in a private run, where no record may decide how another is read."""


def notation(declared: str | None, separator: str, sample: Iterable[str]) -> Notation:
    """The scenario's mark, else the only one that the sample plainly has, else the usual one."""
    if declared not in (None, BY_CELL):
        return Notation(str(declared), declared=True)
    words = set() if declared else set(sample)
    plain = [
        mark
        for mark, other in (".,", ",.")
        if any(mark in word and math.isfinite(Notation(other).value(word)) for word in words)
    ]
    return Notation(plain[0] if len(plain) == 1 else "," if separator == ";" else ".")


def level(word: str, value: float) -> str:
    """The name of a cell's category: 1, 01 and 1.0 are one, and so are "yes" and "yes."."""
    if math.isfinite(value) and abs(value) < 2**53:
        return spell(value)
    return word.rstrip(". ") or word


def listed_level(value: object) -> str:
    """The name of a category that a scenario lists."""
    word = spell(value)
    return level(word, POINT.value(word))

"""How raw rows become x and y. A coding is a plain value, saved with the model that it feeds."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from fedgd.data.cells import fold, listed_level
from fedgd.data.memory import check_memory
from fedgd.data.table import Indices, Table, Words
from fedgd.errors import InputError, nearest

Floats = NDArray[np.float64]
LARGEST = 1e30
"""The largest number that may reach a model unscaled; its square must stay finite."""
_CHUNK_VALUES = 1 << 18


class _Value(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class Number(_Value):
    """A numeric column: filled where missing, clamped to its range, then mapped to [−1, 1]."""

    kind: Literal["number"] = "number"
    name: str
    range: tuple[float, float] | None
    fill: float
    scaled: bool

    @property
    def width(self) -> int:
        return 1

    @property
    def bound(self) -> float:
        """On the size of a coded value."""
        if self.range is None:
            return math.inf
        return float(self._frame[1] > 0) if self.scaled else max(map(abs, self.range))

    @property
    def _frame(self) -> tuple[float, float]:
        """The centre and the half-width, which cannot overflow as high − low can."""
        if self.range is None or not self.scaled:
            return 0.0, 1.0
        return self.range[0] / 2 + self.range[1] / 2, self.range[1] / 2 - self.range[0] / 2

    def read(self, table: Table) -> NDArray[Any]:
        values = table.numbers(self.name)
        if self.range is None and (huge := np.abs(values, dtype=float) > LARGEST).any():
            row = int(huge.argmax())
            problem = f"{values[row]:g} is too large to use unscaled; give a range in data.ranges"
            raise table.error(row, self.name, problem)
        return values

    def write(self, values: NDArray[Any], out: Floats, clamp: bool = True) -> None:
        """Code `values[rows]` into `out[1, rows]`."""
        out[0] = values
        np.copyto(out, self.fill, where=np.isnan(out))
        if clamp and self.range is not None:
            out.clip(*self.range, out=out)
        if self.scaled:
            centre, half = self._frame
            out -= centre
            out /= half or math.inf
            if clamp:
                out.clip(-1, 1, out=out)  # rounding may pass them, and `bound` must hold

    def decode(self, coded: Floats) -> Floats:
        centre, half = self._frame
        return coded * half + centre


class Category(_Value):
    """A categorical column of K levels, in the shorter of two codes. Missing or unlisted is 0.

    Up to four levels: ±1 for each level but the first, of length √(K − 1). More: twice the
    centred indicator, 2(e_k − 1/K), of length 2√(1 − 1/K). Short rows mean a small G and M.
    """

    kind: Literal["category"] = "category"
    name: str
    levels: tuple[str, ...]

    @property
    def _is_signed(self) -> bool:
        return len(self.levels) <= 4

    @property
    def width(self) -> int:
        return len(self.levels) - self._is_signed

    @property
    def bound(self) -> float:
        return math.sqrt(self.width) if self._is_signed else 2 * math.sqrt(1 - 1 / self.width)

    def read(self, table: Table) -> NDArray[Any]:
        column = table.words(self.name)
        return match(column, self.levels)[column.codes]

    def write(self, values: NDArray[Any], out: Floats) -> None:
        count = len(self.levels)
        np.equal(values, np.arange(count - self.width, count)[:, None], out=out)
        out *= 2
        out -= (values >= 0) * (1 if self._is_signed else 2 / count)


class Image(_Value):
    """An array for each row: clamped to its range, then mapped to [0, 1]."""

    kind: Literal["image"] = "image"
    name: str
    stored: tuple[int, ...]
    """The shape of a raw row."""
    channels: Literal["as-is", "none", "last"]
    """Where a raw row has its channels. A coded image has them first."""
    range: tuple[float, float] | None
    scaled: bool

    @property
    def shape(self) -> tuple[int, ...]:
        if self.channels == "last":
            return (self.stored[-1], *self.stored[:-1])
        return (1, *self.stored) if self.channels == "none" else self.stored

    @property
    def width(self) -> int:
        return math.prod(self.stored)

    @property
    def bound(self) -> float:
        if self.range is None:
            return math.inf
        largest = 1.0 if self.scaled else float(np.float32(max(map(abs, self.range))))
        return largest * math.sqrt(self.width)

    def read(self, table: Table) -> NDArray[Any]:
        images = table.column(self.name)
        if isinstance(images, Words) or images.shape[1:] != self.stored:
            raise InputError(f"{table.name}: a row of {self.name!r} must have shape {self.stored}")
        if images.dtype.kind == "f":
            rows = images.reshape(len(images), -1)
            sizes = np.maximum(rows.max(axis=1), -rows.min(axis=1)).astype(np.float64)
            if not (sound := sizes <= LARGEST).all():
                raise table.error(int(sound.argmin()), self.name, "a value is NaN, inf or huge")
        return np.moveaxis(images, -1, 1) if self.channels == "last" else images

    def write(self, values: NDArray[Any], out: NDArray[Any]) -> None:
        """Code `values[rows, ...]` into `out[width, rows]`."""
        out.T[:] = values.reshape(len(values), -1)
        if self.range is not None:
            low, high = self.range
            if self.scaled:
                out -= low
                out /= (high - low) or math.inf
                low, high = 0, 1
            out.clip(low, high, out=out)


class Classes(_Value):
    """A target of labels. Several raw levels may share a class."""

    kind: Literal["classes"] = "classes"
    name: str
    labels: tuple[str, ...]
    levels: dict[str, int]
    """The class of each raw level."""
    others: int | None = None
    """The class of every other level. None refuses them."""

    def read(self, table: Table) -> Indices:
        column = table.words(self.name)
        other = -1 if self.others is None else self.others
        classes = np.array([*self.levels.values(), other])[match(column, list(self.levels))]
        if (row := column.first(classes < 0)) is not None:
            word = column.at(row)
            raise table.error(
                row,
                self.name,
                f"{word[:60]!r} is not one of the labels; the nearest is"
                f" {nearest(word, self.levels)!r}. Correct it, or list it in data.categories",
            )
        return np.asarray(classes[column.codes], np.int64)


def match(column: Words, levels: Sequence[str]) -> NDArray[np.int32]:
    """Each word's index into `levels`, or −1. Case counts only where two levels differ by it."""
    exact = {listed_level(level): i for i, level in enumerate(levels)}
    spellings = Counter(map(fold, exact))
    loose = {fold(level): i for level, i in exact.items() if spellings[fold(level)] == 1}
    found = [exact.get(level, loose.get(fold(level), -1)) for level in column.levels()]
    return np.array(found, np.int32)


Feature = Number | Category | Image


class Coding(_Value):
    features: tuple[Annotated[Feature, Field(discriminator="kind")], ...]
    target: Annotated[Number | Classes, Field(discriminator="kind")]
    unit_rows: bool
    left_out: tuple[str, ...] = ()
    """Columns that the scenario does not ignore, but that cannot be features."""

    @property
    def shape(self) -> tuple[int, ...]:
        if isinstance(first := self.features[0], Image):
            return first.shape
        return (sum(feature.width for feature in self.features),)

    @property
    def labels(self) -> tuple[str, ...] | None:
        return self.target.labels if isinstance(self.target, Classes) else None

    @property
    def row_norm(self) -> float:
        """The bound on ‖x‖ that holds whatever a row holds."""
        return 1.0 if self.unit_rows else math.hypot(*(f.bound for f in self.features))

    @property
    def target_bound(self) -> float:
        return self.target.bound if isinstance(self.target, Number) else 1.0

    def x(self, table: Table, places: Indices | None = None) -> NDArray[Any]:
        """The coded rows, row i at `places[i]`. Each depends on its own raw row alone."""
        rows, width = len(table), math.prod(self.shape)
        is_image = isinstance(self.features[0], Image)
        dtype = np.dtype(np.float32 if is_image else np.float64)
        check_memory(rows * width * dtype.itemsize, f"{rows:,} rows of {width:,} features")
        ends = np.cumsum([feature.width for feature in self.features]).tolist()
        steps: list[tuple[Callable[..., None], NDArray[Any], slice]] = [
            (feature.write, feature.read(table), slice(end - feature.width, end))
            for feature, end in zip(self.features, ends, strict=True)
        ]
        x = np.empty((rows, width), dtype)
        # A chunk is coded column by column and turned into rows while it is still in the cache.
        step = max(1, _CHUNK_VALUES // width, min(1024, len(steps)))
        work = np.empty((width, min(step, rows)), dtype, "F" if is_image else "C")
        for start in range(0, rows, step):
            span = slice(start, start + step)
            chunk = work[:, : min(step, rows - start)]
            for write, values, features in steps:
                write(values[span], chunk[features])
            if self.unit_rows:
                _normalise(chunk)
            x[span if places is None else places[span]] = chunk.T
        return x.reshape(rows, *self.shape)

    def y(self, table: Table, test: NDArray[np.bool_]) -> NDArray[Any]:
        """The coded targets. Those of test rows are not clamped, so that errors show in full."""
        if isinstance(self.target, Classes):
            return self.target.read(table)
        values = self.target.read(table)
        clamped, whole = np.empty((2, 1, len(values)))
        self.target.write(values, clamped)
        with np.errstate(over="ignore", invalid="ignore"):
            self.target.write(values, whole, clamp=False)
        return np.asarray(np.where(test & (np.abs(whole[0]) <= LARGEST), whole[0], clamped[0]))


def _normalise(chunk: NDArray[Any]) -> None:
    """Give each column of `chunk` length 1, a hair under so that rounding never passes it."""
    largest = np.abs(chunk).max(axis=0)
    chunk /= np.where(largest > 0, largest, 1)  # so that the squares cannot underflow
    lengths = np.sqrt(np.einsum("ij,ij->j", chunk, chunk, dtype=np.float64))
    chunk /= np.maximum(lengths, 1) * (1 + 8 * float(np.finfo(chunk.dtype).eps))

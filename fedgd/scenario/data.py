"""The [data] table: where the rows come from and how they are coded."""

import glob
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainSerializer, PlainValidator, model_validator

from fedgd.scenario.built_in import built_in_name
from fedgd.scenario.section import Count, Finite, NonNegative, Positive, Section, Share, Whole

Value = str | bool | int | float
EVERY_COLUMN = "*"
"""The key of data.ranges that covers each numeric column without a range of its own."""


class InMemory:
    """A Python object that holds rows. A scenario refers to it and never copies or compares it."""

    PREFIX = "<Python "

    def __init__(self, value: object) -> None:
        self.value = value

    def __str__(self) -> str:
        return f"{self.PREFIX}{type(self.value).__name__}>"

    __repr__ = __str__

    def __deepcopy__(self, memo: object) -> Self:
        return self


def plain(value: Any) -> Any:
    """As TOML can hold it. An object given from Python can only be named."""
    if isinstance(value, Section | dict):
        return {str(key): plain(item) for key, item in dict(value).items() if item is not None}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, str | int | float):
        return value
    return str(value if isinstance(value, InMemory) else InMemory(value))


def _origin(value: object) -> str | tuple[str, ...] | InMemory:
    if isinstance(value, str | os.PathLike):
        if not (path := os.fspath(value)).strip() or "\0" in path:
            raise ValueError("give a built-in name or a path")
        return str(path)
    if isinstance(value, bool | int | float) or value is None:
        raise ValueError("give a built-in name or a path, in quotes")
    paths = isinstance(value, list | tuple) and all(isinstance(v, str | os.PathLike) for v in value)
    if paths and isinstance(value, list | tuple):
        return tuple(str(_origin(path)) for path in value)
    return value if isinstance(value, InMemory) else InMemory(value)


Origin = Annotated[
    str | tuple[str, ...] | InMemory,
    PlainValidator(_origin, json_schema_input_type=str | list[str]),
    PlainSerializer(lambda value, info: plain(value) if info.mode_is_json() else value),
]


class Data(Section):
    source: Origin
    """A built-in name, a file, a glob or list (one client a file) or a folder of IDX files."""
    target: str | None = None
    """The column to predict."""
    positive: tuple[Value, ...] | None = None
    """The target's values that mean yes; all others mean no."""
    columns: tuple[str, ...] | None = None
    """Names for the columns of a file that has no header."""
    client_column: str | None = None
    """The column that says which client holds a row. Left out, [clients] deals the rows."""
    split_column: str | None = None
    """The column that says "train" or "test"."""
    test_fraction: Share | None = None
    """The share of rows held out for testing. Left out: 0.2, unless the data bring a split."""
    test: Origin | None = None
    """A file of test rows."""
    ignore: tuple[str, ...] = ()
    """Columns that the model must not see."""
    ranges: dict[str, tuple[Finite, Finite]] = {}
    """Public bounds of each numeric column ("*": the rest): values are clamped, then scaled."""
    categories: dict[str, tuple[Value, ...]] = {}
    """The public levels of each categorical column, the target's labels included."""
    drafted: bool = False
    """Whether the ranges and categories were read off the rows, which a private run refuses."""
    scale: Literal["auto", "unit-rows", "none"] = "auto"
    """"auto" maps columns to [-1, 1]; "unit-rows" then gives each row length 1."""
    missing: tuple[Value, ...] = ()
    """Values that mean missing, such as -9, beside empty cells, ?, NA, N/A, NaN and null."""
    unlabelled: Literal["drop", "refuse"] | None = None
    """What becomes of a row with no target. Left out: "drop", but "refuse" in a private run."""
    separator: Annotated[str, Field(pattern=r"^[\t !#-/:-@|~]$")] | None = None
    """What separates a text file's fields. Left out: a tab, semicolon, comma or bar."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. Once it is given, the other mark may separate thousands."""
    sheet: str | None = None
    """The sheet of a workbook. Left out: the only one that has the target."""
    seed: Whole = 0
    """Fixes the test split, the partition and the start."""
    dimension: Count = 10
    """The quadratic's number of parameters."""
    condition: Positive = 10.0
    """The quadratic's M/μ. Its eigenvalues fall geometrically from 1 to 1/condition."""
    start: NonNegative | tuple[Finite, ...] = 1.0
    """The quadratic's w₀ − w*: a distance, spread evenly, or one number for each eigenvector."""

    @property
    def roles(self) -> tuple[str, ...]:
        """The columns that are not features."""
        names = (self.target, self.client_column, self.split_column, *self.ignore)
        return tuple(name for name in names if name is not None)

    @property
    def features(self) -> tuple[str, ...]:
        """The other columns that have a range or categories by name."""
        others = {EVERY_COLUMN, *self.roles}
        return tuple(name for name in (*self.ranges, *self.categories) if name not in others)

    @property
    def named(self) -> tuple[str, ...]:
        """Every column that this table speaks of, the target first."""
        return (*dict.fromkeys(self.roles), *self.features)

    def with_defaults(self, ranges: dict[str, Any], categories: dict[str, Any]) -> Self:
        """With these for the columns that have neither a range nor categories."""
        own = {*self.ranges, *self.categories}
        ranges = {} if EVERY_COLUMN in own or self.scale == "none" else ranges
        ranges = {k: v for k, v in ranges.items() if k not in self.categories} | self.ranges
        categories = {k: v for k, v in categories.items() if k not in own} | self.categories
        return self.model_copy(update={"ranges": ranges, "categories": categories})

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        for name, (low, high) in self.ranges.items():
            if low > high:
                raise ValueError(f"the range of {name!r} must be [low, high], not [{low}, {high}]")
            if name in self.categories:
                raise ValueError(f"{name!r} is in both ranges and categories; keep one")
        lists = {f"the categories of {name!r}": levels for name, levels in self.categories.items()}
        for what, values in {**lists, "positive": self.positive, "columns": self.columns}.items():
            if values is not None and not values:
                raise ValueError(f"{what} must list at least one value")
        if self.columns and (len(set(self.columns)) < len(self.columns) or "" in self.columns):
            raise ValueError("columns must give each column a name of its own")
        if self.target is not None and self.roles.count(self.target) > 1:
            raise ValueError(f"the target {self.target!r} cannot be ignored, or name the clients")
        splits = {"split_column": self.split_column, "test": self.test}
        given = [key for key, value in splits.items() if value is not None]
        if len(given := given + ["test_fraction"] * bool(self.test_fraction)) > 1:
            raise ValueError(f"{' and '.join(given)} each choose the test rows; keep one")
        return self

    def anchored(self, folder: Path) -> Self:
        def anchor(origin: object) -> object:
            if isinstance(origin, tuple):
                return tuple(map(anchor, origin))
            if not isinstance(origin, str) or origin.startswith(InMemory.PREFIX):
                return origin
            path = Path(os.path.expanduser(origin))  # noqa: PTH111 (Path's raises on "~nobody")
            # The folder's own brackets and stars are not part of a pattern.
            is_pattern = glob.has_magic(origin) and not os.path.exists(folder / path)  # noqa: PTH110
            base = str(folder.absolute())
            return str((glob.escape(base) if is_pattern else base) / path)

        source = self.source if built_in_name(self.source) else anchor(self.source)
        return self.model_copy(update={"source": source, "test": anchor(self.test)})

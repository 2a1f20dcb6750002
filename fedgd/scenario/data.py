"""The [data] table: where the rows come from and how they are coded."""

from typing import Literal

from fedgd.scenario.section import Count, Finite, NonNegative, Positive, Section, Share, Whole

Value = str | int | float | bool


class Data(Section):
    source: str
    """A built-in name, a file, a glob (one client a file) or a folder of IDX files."""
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
    test: str | None = None
    """A file of test rows."""
    ignore: tuple[str, ...] = ()
    """Columns that the model must not see."""
    ranges: dict[str, tuple[Finite, Finite]] = {}
    """Public bounds for each numeric column: values are clamped, then mapped to [-1, 1]."""
    categories: dict[str, tuple[Value, ...]] = {}
    """The public levels of each categorical column, the target's labels included."""
    scale: Literal["auto", "unit-rows", "none"] = "auto"
    """"auto" maps columns to [-1, 1]; "unit-rows" then gives each row length 1."""
    seed: Whole = 0
    """Fixes the test split, the partition and the start."""
    dimension: Count = 10
    """The quadratic's number of parameters."""
    condition: Positive = 10.0
    """The quadratic's M/μ. Its eigenvalues fall geometrically from 1 to 1/condition."""
    start: NonNegative | tuple[Finite, ...] = 1.0
    """The quadratic's w₀ − w*: a distance, spread evenly, or one number for each eigenvector."""

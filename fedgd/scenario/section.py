"""What every table of a scenario shares: strict, frozen, and the kinds of number it takes."""

import math
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field


def _in_range(value: float) -> float:
    """Bounds square these numbers and divide by them."""
    if value not in (0, math.inf) and not 1e-30 <= value <= 1e30:
        raise ValueError(f"{value:g} is outside the range 1e-30 to 1e30")
    return value


Count = Annotated[int, Field(strict=True, ge=1, le=10**9)]
Whole = Annotated[int, Field(strict=True, ge=0, lt=2**63)]
Finite = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Positive = Annotated[float, Field(strict=True, gt=0, le=1e30), AfterValidator(_in_range)]
NonNegative = Annotated[float, Field(strict=True, ge=0, le=1e30), AfterValidator(_in_range)]
PositiveOrInfinite = Annotated[float, Field(strict=True, gt=0), AfterValidator(_in_range)]
Share = Annotated[float, Field(strict=True, ge=0, lt=1)]


class Section(BaseModel):
    """A table of a scenario. Each key's docstring is its entry in docs/scenario.md."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, arbitrary_types_allowed=True
    )

    def anchored(self, folder: Path) -> Self:
        """This table with its paths made absolute, taking them as relative to `folder`."""
        return self

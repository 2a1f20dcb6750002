"""What every table of a scenario shares: strict, frozen, and the kinds of number it takes."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field

Count = Annotated[int, Field(strict=True, ge=1)]
Whole = Annotated[int, Field(strict=True, ge=0)]
Finite = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Positive = Annotated[float, Field(strict=True, gt=0, le=1e30)]
NonNegative = Annotated[float, Field(strict=True, ge=0, le=1e30)]
PositiveOrInfinite = Annotated[float, Field(strict=True, gt=0)]
Share = Annotated[float, Field(strict=True, ge=0, lt=1)]


class Section(BaseModel):
    """A table of a scenario. Each key's docstring is its entry in docs/scenario.md."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, arbitrary_types_allowed=True
    )

    def anchored(self, folder: Path) -> Self:
        """This table with its paths made absolute, taking them as relative to `folder`."""
        return self

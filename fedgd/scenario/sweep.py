"""The [sweep] table: the keys that `fedgd sweep` varies. Other commands pass over it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import field_validator

from fedgd.scenario.data import Data
from fedgd.scenario.section import Section
from fedgd.scenario.training import Model


class Sweep(Section):
    over: dict[str, tuple[Any, ...]] = {}
    """Each key that `fedgd sweep` varies, with its values: `privacy.epsilon = [0.5, 1, 2]`."""

    @field_validator("over", mode="before")
    @classmethod
    def _dotted(cls, table: Any) -> Any:
        """TOML reads a dotted key as nested tables."""
        if not isinstance(table, Mapping):
            return table
        flat: dict[str, Any] = {}
        for key, value in table.items():
            if isinstance(value, Mapping):
                flat |= {f"{key}.{inner}": values for inner, values in cls._dotted(value).items()}
            elif isinstance(value, list | tuple) and value:
                flat[key] = value
            else:
                raise ValueError(f"give {key} a list of values, such as [1, 2]")
        return flat

    def anchored(self, folder: Path) -> Self:
        def anchor(key: str, value: Any) -> Any:
            table, _, name = key.partition(".")
            if key not in ("data.source", "data.test", "model.name") or not isinstance(value, str):
                return value
            kind: type[Section] = Model if table == "model" else Data
            section = kind.model_construct(None, **{"source": value, name: value})
            return getattr(section.anchored(folder), name)

        over = {key: tuple(anchor(key, v) for v in values) for key, values in self.over.items()}
        return self.model_copy(update={"over": over})

"""Rows that stay where the block keeps them. A compiled product reads them there."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Picked:
    """`table[index]`, with each row flattened. Its methods are those of that tensor."""

    table: Tensor
    """[rows, *shape], contiguous."""
    index: Tensor
    """A compiled product does not check it. `Batch.take` does, as it gathers the targets."""

    @cached_property
    def shape(self) -> torch.Size:
        return torch.Size((*self.index.shape, self.table.shape[1:].numel()))

    @property
    def device(self) -> torch.device:
        return self.table.device

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, key: Any) -> Self:
        """Along the leading axes."""
        return type(self)(self.table, self.index[key])

    def reshape(self, *shape: int) -> Self:
        assert shape[-1] == self.shape[-1]
        return type(self)(self.table, self.index.reshape(shape[:-1]))

    def rows(self) -> Tensor:
        """A copy, as [*index.shape, *shape]."""
        found = self.table.index_select(0, self.index.flatten())
        return torch.unflatten(found, 0, self.index.shape)


Inputs = Tensor | Picked


def whole(inputs: Inputs) -> Tensor:
    return inputs if isinstance(inputs, Tensor) else inputs.rows().view(inputs.shape)

"""What a pass through a module is given, and what its layers keep on the way back."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fedgd.models.copies import Moved, Parts
from fedgd.models.forms import Form
from fedgd.models.network.dropout import masks
from fedgd.models.network.parameters import Layout
from fedgd.models.network.sites import Forms, Layer, Site
from fedgd.models.picked import Inputs


@dataclass(frozen=True)
class Work:
    parts: Parts
    rows: Inputs
    """[runs, records, *shape]"""
    seeds: Tensor | None = None
    """[runs, records]: keys each record's dropout masks."""

    @cached_property
    def x(self) -> Tensor:
        return self.rows if isinstance(self.rows, Tensor) else self.rows.rows()

    def dense(self, name: str) -> Tensor:
        """[runs, entries]"""
        part = self.parts[name]
        assert isinstance(part, Tensor)
        return part


class Uses:
    """Of the layers that have a fast rule, in one pass."""

    def __init__(self, layout: Layout, work: Work, owners: int) -> None:
        self.layout, self.work, self.owners = layout, work, owners
        self.anchor = torch.empty(0, device=work.rows.device, requires_grad=True)
        self.kept: dict[str, list[Form]] = defaultdict(list)
        self._masks = 0

    def site(self, layer: Layer, density: float = 1) -> Site:
        names = [self.layout.name_of(p) for p in (layer.weight, layer.bias)]
        kept = self.kept

        def keep(forms: Forms) -> None:
            for name, form in zip(names, forms, strict=True):
                if name is not None and form is not None:
                    kept[name].append(form)

        assert names[0] is not None
        weight = self.work.parts[names[0]]
        if not isinstance(weight, Moved):
            weight = self.layout.shaped(names[0], weight)
        bias = layer.bias
        if names[1] is not None:
            bias = self.layout.shaped(names[1], self.work.dense(names[1]))
        elif bias is not None:  # It is frozen.
            bias = bias.expand(len(self.work.rows), *bias.shape)
        return Site(weight, bias, self.owners, self.anchor, keep, density)

    def mask(self, shape: tuple[int, ...], p: float, dtype: torch.dtype) -> Tensor:
        """[runs, records, *shape]: the next of dropout's."""
        assert self.work.seeds is not None
        self._masks += 1
        return masks(self.work.seeds, self._masks, shape, p, dtype)

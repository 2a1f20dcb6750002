"""The forms in which one parameter's gradients are kept, each as cheap as its layer allows.

Tensors lead with `[runs, owners]`. An owner is whatever is clipped as one: a record, or a client's
whole batch. A form gives each owner's squared norm and weighted sums over the owners.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fedgd.models.dense import outer_sums
from fedgd.models.picked import Inputs, whole
from fedgd.models.products import product

# Writing one gradient entry and reading it twice costs about this many multiply-adds.
_COST_OF_AN_ENTRY = 20
# torch adds squares up one after another, so a longer sum would come out too small.
_LONGEST_SUM = 1 << 13


class Form(ABC):
    @abstractmethod
    def squares(self) -> Tensor:
        """[runs, owners]: squared norms, never below the truth by more than rounding."""

    @abstractmethod
    def sums(self, weights: Tensor | None, groups: int) -> Tensor:
        """[runs, groups, entries]: weighted sums over equal stretches of the owners."""

    @abstractmethod
    def without(self, erased: Tensor) -> Form:
        """With zeros, whatever they held, for the owners where `erased[runs, owners]` is set."""

    def add_to(self, target: Tensor, weights: Tensor | None) -> None:
        """Add the weighted sum of all owners to `target[runs, entries]`."""
        target += self.sums(weights, 1)[:, 0]

    def for_norms(self) -> Form:
        """The same gradients, in the form that is cheapest if norms are needed too."""
        return self

    def gathered(self, owners: int, stretch: slice, groups: int) -> Form:
        """With a stretch of its `owners`, in so many equal groups, as the new owners."""
        return Dense(Dense(self.sums(None, owners)[:, stretch]).sums(None, groups))


def _together(values: Any, stretch: slice, groups: int) -> Any:
    """For values[runs, owners, places, ...]: a group has the places of all its owners."""
    return values[:, stretch].reshape(len(values), groups, -1, *values.shape[3:])


def squares(values: Tensor) -> Tensor:
    """Squared norms along the last axis."""
    blocks, rest = divmod(values.shape[-1], _LONGEST_SUM)
    if values.shape[-1] > _LONGEST_SUM:
        whole = squares(torch.unflatten(values[..., rest:], -1, (blocks, -1))).sum(-1)
        return whole.add_(squares(values[..., :rest]))
    norms: Tensor = torch.linalg.vector_norm(values, dim=-1)
    return norms.square_()


def _gram(values: Tensor) -> Tensor:
    return values @ values.mT


def grams_are_cheaper(places: int, inputs: int, outputs: int, known: bool = False) -> bool:
    """For the norm of an Outer, than writing it out. The inputs' Gram matrix may be `known`."""
    return places**2 * (outputs + (0 if known else inputs)) < _COST_OF_AN_ENTRY * inputs * outputs


@dataclass(frozen=True)
class Dense(Form):
    values: Tensor
    """[runs, owners, entries]"""

    @cached_property
    def _squares(self) -> Tensor:
        return squares(self.values)

    def squares(self) -> Tensor:
        return self._squares

    def sums(self, weights: Tensor | None, groups: int) -> Tensor:
        values = torch.unflatten(self.values, 1, (groups, -1))
        if weights is None:
            return values[:, :, 0] if values.shape[2] == 1 else values.sum(2)
        return product(weights.unflatten(1, (groups, 1, -1)), values)[:, :, 0]

    def without(self, erased: Tensor) -> Form:
        return Dense(self.values.masked_fill(erased[..., None], 0))


@dataclass(frozen=True)
class Outer(Form):
    """Σ_t g_t a_tᵀ, over the places t where a layer multiplied an input a_t by its matrix."""

    a: Inputs
    """[runs, owners, places, inputs]"""
    g: Tensor
    """[runs, owners, places, outputs]: the loss's gradient at the layer's output."""
    gram: Tensor | None = None
    """[runs or 1, owners, places, places]: a aᵀ, where it is already known."""
    bias: Form | None = None
    """Σ_t g_t, if the layer has a bias. With one place, its norms serve here too."""

    def for_norms(self) -> Form:
        _, owners, places, inputs = self.a.shape
        if grams_are_cheaper(places, inputs, self.g.shape[3], known=self.gram is not None):
            return self
        return Dense(self.sums(None, owners))

    def squares(self) -> Tensor:
        """‖Σ g_t a_tᵀ‖² = ⟨a aᵀ, g gᵀ⟩, which never forms the gradient."""
        a, g = self.a, self.g
        if a.shape[2] == 1:
            inputs = squares(whole(a)) if self.gram is None else self.gram[..., 0]
            return inputs[..., 0] * (self.bias or Dense(g[:, :, 0])).squares()
        terms = (g @ g.mT).mul_(_gram(whole(a)) if self.gram is None else self.gram)
        # Large terms can cancel and leave mostly their rounding error, which must not let a long
        # gradient pass for a short one. Products of n numbers are off by up to nε/2, and in
        # practice by under 2√n·ε. That is added, and where the worst case matters, float64 decides.
        unit = terms.diagonal(dim1=2, dim2=3).sqrt().sum(2).square_().mul_(torch.finfo(g.dtype).eps)
        n, found = a.shape[3] + g.shape[3], terms.sum((2, 3)).abs_()
        doubtful = unit * (n / 2) > found / 100
        found.add_(unit, alpha=2 * math.sqrt(n) + 4)
        if g.dtype != torch.float64 and doubtful.any():
            exact = Outer(whole(a[doubtful])[None].double(), g[doubtful][None].double())
            # The gradient is rounded too.
            found[doubtful] = exact.squares()[0].to(found) + 4 * unit[doubtful]
        return found

    def _factors(self, weights: Tensor | None, groups: int) -> tuple[Inputs, Tensor, Tensor | None]:
        """Each with [runs × groups, places] in front."""
        runs, owners, places, outputs = self.g.shape
        stacks = runs * groups, owners // groups * places
        if weights is not None:
            weights = weights.expand(runs, owners)
            weights = (weights.repeat_interleave(places, 1) if places > 1 else weights).reshape(
                stacks
            )
        return self.a.reshape(*stacks, self.a.shape[3]), self.g.reshape(*stacks, outputs), weights

    def sums(self, weights: Tensor | None, groups: int) -> Tensor:
        return outer_sums(*self._factors(weights, groups)).reshape(len(self.g), groups, -1)

    def add_to(self, target: Tensor, weights: Tensor | None, bias: Tensor | None = None) -> None:
        """The same pass adds the bias's weighted sum to bias[runs, outputs]."""
        outer_sums(*self._factors(weights, 1), target.view(len(self.g), -1, self.a.shape[3]), bias)

    def without(self, erased: Tensor) -> Form:
        a, g = (t.masked_fill(erased[..., None, None], 0) for t in (whole(self.a), self.g))
        return Outer(a, g)

    def gathered(self, owners: int, stretch: slice, groups: int) -> Form:
        return Outer(*(_together(values, stretch, groups) for values in (self.a, self.g)))


@dataclass(frozen=True)
class Lookups(Form):
    """An embedding's gradient: g_t in the table's row `index_t`, and zeros elsewhere."""

    index: Tensor
    """[runs, owners, places]"""
    g: Tensor
    """[runs, owners, places, width]"""
    table_rows: int

    def _cells(self, tables: int) -> Tensor:
        """Each place's row among `tables` stacked tables."""
        first = torch.arange(tables, device=self.index.device) * self.table_rows
        return (self.index.reshape(tables, -1) + first[:, None]).flatten()

    def squares(self) -> Tensor:
        runs, owners, _, width = self.g.shape
        cells, cell = self._cells(runs * owners).unique(return_inverse=True)
        merged = self.g.new_zeros(len(cells), width).index_add_(0, cell, self.g.flatten(0, 2))
        found = self.g.new_zeros(runs * owners)
        return found.index_add_(0, cells // self.table_rows, squares(merged)).view(runs, owners)

    def sums(self, weights: Tensor | None, groups: int) -> Tensor:
        runs, _, _, width = self.g.shape
        g = self.g if weights is None else self.g * weights[..., None, None]
        tables = g.new_zeros(runs * groups * self.table_rows, width)
        tables.index_add_(0, self._cells(runs * groups), g.flatten(0, 2))
        return tables.view(runs, groups, -1)

    def without(self, erased: Tensor) -> Form:
        return replace(self, g=self.g.masked_fill(erased[..., None, None], 0))

    def gathered(self, owners: int, stretch: slice, groups: int) -> Form:
        index, g = (_together(values, stretch, groups) for values in (self.index, self.g))
        return replace(self, index=index, g=g)


@dataclass(frozen=True)
class Permuted(Form):
    """A gradient whose entries were computed in another order, and are summed in torch's."""

    form: Form
    shape: tuple[int, ...]
    """Of its entries, as computed."""
    order: tuple[int, ...]

    def for_norms(self) -> Form:
        return replace(self, form=self.form.for_norms())

    def squares(self) -> Tensor:
        return self.form.squares()

    def sums(self, weights: Tensor | None, groups: int) -> Tensor:
        sums = torch.unflatten(self.form.sums(weights, groups), 2, self.shape)
        return sums.permute(0, 1, *(2 + axis for axis in self.order)).flatten(2)

    def without(self, erased: Tensor) -> Form:
        return replace(self, form=self.form.without(erased))


@dataclass(frozen=True)
class Joined(Form):
    """Owners of unequal sizes: a form for each stretch of them, one after another."""

    forms: tuple[Form, ...]
    owners: tuple[int, ...]

    @staticmethod
    def of(forms: Iterable[Form], owners: Iterable[int]) -> Form:
        """Neighbours that are written out become one, which takes fewer calls."""
        parts: list[tuple[Form, int]] = []
        pairs = zip(forms, owners, strict=True)
        for _, alike in itertools.groupby(pairs, lambda pair: type(pair[0])):
            stretch = list(alike)
            values = [form.values for form, _ in stretch if isinstance(form, Dense)]
            if len(values) > 1:
                stretch = [(Dense(torch.cat(values, 1)), sum(count for _, count in stretch))]
            parts += stretch
        return parts[0][0] if len(parts) == 1 else Joined(*zip(*parts, strict=True))

    def _beside(self, values: Tensor | None) -> Iterator[tuple[Form, Any]]:
        """Each form, and its part of values[runs, owners]."""
        parts = [None] * len(self.forms) if values is None else values.split(self.owners, 1)
        return zip(self.forms, parts, strict=True)

    def for_norms(self) -> Form:
        return Joined.of((form.for_norms() for form in self.forms), self.owners)

    def squares(self) -> Tensor:
        return torch.cat([form.squares() for form in self.forms], 1)

    def sums(self, weights: Tensor | None, groups: int) -> Tensor:
        parts = zip(self._beside(weights), self.owners, strict=True)
        each = torch.cat([form.sums(own, count) for (form, own), count in parts], 1)
        return Dense(each).sums(None, groups)

    def add_to(self, target: Tensor, weights: Tensor | None) -> None:
        for form, own in self._beside(weights):
            form.add_to(target, own)

    def without(self, erased: Tensor) -> Form:
        return Joined(tuple(form.without(own) for form, own in self._beside(erased)), self.owners)


def merge(forms: list[Form], owners: int) -> Form:
    """The gradient of a parameter that is used several times: its norm is that of the sum."""
    if len(forms) == 1:
        return forms[0]
    outers = [form for form in forms if isinstance(form, Outer)]
    if len(outers) == len(forms):
        a, g = torch.cat([whole(f.a) for f in outers], 2), torch.cat([f.g for f in outers], 2)
        return Outer(a, g)
    lookups = [form for form in forms if isinstance(form, Lookups)]
    if len(lookups) == len(forms):
        index, g = torch.cat([f.index for f in lookups], 2), torch.cat([f.g for f in lookups], 2)
        return replace(lookups[0], index=index, g=g)
    values = forms[0].sums(None, owners)
    for form in forms[1:]:
        values = values + form.sums(None, owners)
    return Dense(values)

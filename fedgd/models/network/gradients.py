"""A network's gradients on a batch, computed once it is known whose norms are wanted."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedgd.models.base import Gradients, clip_factors
from fedgd.models.forms import Form
from fedgd.models.network.parameters import Layout

Backward = Callable[[Tensor, int], dict[str, Form]]
"""From weights[runs, records] and a number of owners to each parameter's gradients."""


class NetworkGradients(Gradients):
    def __init__(
        self, backward: Backward, layout: Layout, w: Tensor, shape: torch.Size, mixes_rows: bool
    ) -> None:
        self._mixes_rows = mixes_rows
        self._backward, self._layout, self._w = backward, layout, w
        self._shape = (len(w), *shape)
        """[runs, units, rows]"""
        self._records: dict[str, Form] | None = None
        """Each record's own gradient, if that was asked for."""
        self._factors = w.new_ones(())

    def _flat(self, weights: Tensor) -> Tensor:
        return weights.to(self._w).expand(self._shape).flatten(1)

    def _with_norms(self, weights: Tensor, owners: int) -> dict[str, Form]:
        found = self._backward(self._flat(weights), owners)
        return {name: form.for_norms() for name, form in found.items()}

    def _each_record(self) -> dict[str, Form]:
        if self._records is None:
            self._records = self._with_norms(self._factors, self._shape[1] * self._shape[2])
        return self._records

    def _norms(self, forms: dict[str, Form], owners: int) -> Tensor:
        squares = self._w.new_zeros(len(self._w), owners)
        for form in forms.values():
            squares += form.squares()
        return squares.sqrt_()

    def _sums(self, forms: dict[str, Form], weights: Tensor | None, groups: int) -> Tensor:
        sums = self._w.new_empty(len(self._w), groups, self._layout.size)
        for name, part in self._layout.slices.items():
            sums[..., part] = forms[name].sums(weights, groups) if name in forms else 0
        return sums

    def _weighted(self, weights: Tensor, owners: int) -> tuple[dict[str, Form], Tensor | None]:
        """Gradients of at least this many owners, and the weights that they still lack."""
        if self._records is not None:
            return self._records, self._flat(weights * self._factors)
        owners = self._shape[1] if self._mixes_rows else owners
        return self._backward(self._flat(weights), owners), None

    def record_norms(self) -> Tensor:
        norms = self._norms(self._each_record(), self._shape[1] * self._shape[2])
        return norms.view(self._shape) * self._factors

    def rescale(self, factors: Tensor) -> None:
        self._records = _erasing(self._each_record(), self._flat(factors))
        self._factors = self._factors * factors

    def messages(self, weights: Tensor) -> Tensor:
        return self._sums(*self._weighted(weights, self._shape[1]), self._shape[1])

    def total(self, weights: Tensor) -> Tensor:
        return self._sums(*self._weighted(weights, 1), 1)[:, 0]

    def add_to(self, target: Tensor, weights: Tensor) -> None:
        forms, lacking = self._weighted(weights, 1)
        for name, form in forms.items():
            form.add_to(target[:, self._layout.slices[name]], lacking)

    def clipped_total(self, weights: Tensor, bound: Tensor, shares: Tensor) -> Tensor:
        if self._records is not None:
            return super().clipped_total(weights, bound, shares)
        forms = self._with_norms(weights, self._shape[1])
        factors = clip_factors(self._norms(forms, self._shape[1]), bound)
        return self._sums(_erasing(forms, factors), (factors * shares).to(self._w), 1)[:, 0]


def _erasing(forms: dict[str, Form], factors: Tensor) -> dict[str, Form]:
    """Zero times NaN is NaN, so the gradients whose factor is 0 are overwritten."""
    if factors.all():
        return forms
    return {name: form.without(factors == 0) for name, form in forms.items()}

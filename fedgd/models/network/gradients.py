"""A network's gradients on a batch, computed once it is known whose norms are wanted."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from fedgd.models.base import Batch, Gradients
from fedgd.models.forms import Form, Joined, Outer
from fedgd.models.vectors import Vectors

Backward = Callable[[Tensor, int], Vectors]
"""From weights[runs, records] and a number of owners to each owner's gradient."""


def _by_stretch(records: Vectors, batch: Batch) -> Vectors:
    """From each record's gradient to each unit's."""
    edges = accumulate((units * rows for units, rows in batch.stretches), initial=0)
    spans = [slice(*ends) for ends in pairwise(edges)]
    owners = [units for units, _ in batch.stretches]

    def gathered(form: Form, span: slice, units: int) -> Form:
        found = form.gathered(records.zeros.shape[1], span, units)
        rows = (span.stop - span.start) // units
        of_rows = isinstance(form, Outer) and form.gram is not None
        if not of_rows or batch.gram is None or rows > batch.gram.shape[3]:
            return found
        assert isinstance(found, Outer)
        gram = batch.gram[:, 0, span, :rows]
        return replace(found, gram=torch.unflatten(gram, 1, (units, rows)))

    forms = {
        name: Joined.of(map(partial(gathered, form), spans, owners, strict=True), owners)
        for name, form in records.forms.items()
    }
    return Vectors(forms, records.places, records.zeros[:, : sum(owners)])


class NetworkGradients(Gradients):
    def __init__(
        self, backward: Backward, like: Tensor, runs: int, batch: Batch, mixes_rows: bool
    ) -> None:
        """`like` has the gradients' type."""
        self._backward, self._batch, self._mixes_rows = backward, batch, mixes_rows
        self._shape = (runs, *batch.y.shape[1:])
        self._records: Vectors | None = None
        """Each record's own gradient, if that was asked for."""
        self._like = like
        self._factors: Tensor | None = None

    def _flat(self, weights: Tensor) -> Tensor:
        return weights.to(self._like).expand(self._shape).flatten(1)

    def _rescaled(self, values: Tensor) -> Tensor:
        return values if self._factors is None else values * self._factors

    def _each_record(self) -> Vectors:
        if self._records is None:
            runs, units, rows = self._shape
            ones = self._like.new_ones(runs, units * rows)
            self._records = self._backward(ones, units * rows).for_norms()
        return self._records

    def record_norms(self) -> Tensor:
        return self._rescaled(self._each_record().norms().view(*self._shape))

    def rescale(self, factors: Tensor) -> None:
        self._records = self._each_record().erasing(self._flat(factors))
        self._factors = self._rescaled(factors)

    def messages(self, weights: Tensor) -> Vectors:
        units = self._shape[1]
        if self._batch.stretches:
            assert self._records is None
            return _by_stretch(self._backward(self._flat(weights), self._shape[2]), self._batch)
        if self._records is None:
            return self._backward(self._flat(weights), units)
        sums = self._records.sums(self._flat(self._rescaled(weights)), units)
        return Vectors.of(sums, self._records.places)

    def add_to(self, target: Tensor, weights: Tensor) -> None:
        if self._records is None:
            owners = self._shape[1] if self._mixes_rows else 1
            self._backward(self._flat(weights), owners).add_to(target, None)
        else:
            self._records.add_to(target, self._flat(self._rescaled(weights)))

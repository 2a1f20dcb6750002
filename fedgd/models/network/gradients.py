"""A network's gradients on a batch, computed once it is known whose norms are wanted."""

from collections.abc import Callable

from torch import Tensor

from fedgd.models.base import Gradients
from fedgd.models.vectors import Vectors

Backward = Callable[[Tensor, int], Vectors]
"""From weights[runs, records] and a number of owners to each owner's gradient."""


class NetworkGradients(Gradients):
    def __init__(
        self, backward: Backward, like: Tensor, shape: tuple[int, ...], mixes_rows: bool
    ) -> None:
        """`shape` is [runs, units, rows], and `like` has the gradients' type."""
        self._backward, self._shape, self._mixes_rows = backward, shape, mixes_rows
        self._records: Vectors | None = None
        """Each record's own gradient, if that was asked for."""
        self._factors = like.new_ones(())

    def _flat(self, weights: Tensor) -> Tensor:
        return weights.to(self._factors).expand(self._shape).flatten(1)

    def _each_record(self) -> Vectors:
        if self._records is None:
            ones = self._flat(self._factors)
            self._records = self._backward(ones, ones.shape[1]).for_norms()
        return self._records

    def record_norms(self) -> Tensor:
        return self._each_record().norms().view(self._shape) * self._factors

    def rescale(self, factors: Tensor) -> None:
        self._records = self._each_record().erasing(self._flat(factors))
        self._factors = self._factors * factors

    def messages(self, weights: Tensor) -> Vectors:
        units = self._shape[1]
        if self._records is None:
            return self._backward(self._flat(weights), units)
        sums = self._records.sums(self._flat(weights * self._factors), units)
        return Vectors.of(sums, self._records.places)

    def add_to(self, target: Tensor, weights: Tensor) -> None:
        if self._records is None:
            owners = self._shape[1] if self._mixes_rows else 1
            self._backward(self._flat(weights), owners).add_to(target, None)
        else:
            self._records.add_to(target, self._flat(weights * self._factors))

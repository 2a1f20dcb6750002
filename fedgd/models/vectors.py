"""Whole vectors of size d, one for each owner, whose parts each keep their cheapest form."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from fedgd.models.forms import Dense, Form, Outer

Places = Mapping[str, slice]
"""Where each part lies in a flat vector, in order."""

WHOLE = ""
"""The name of the only part of a vector that is not divided."""


@dataclass(frozen=True)
class Vectors:
    forms: Mapping[str, Form]
    """A part that is left out is zero."""
    places: Places
    zeros: Tensor
    """[runs, owners], of the vectors' type."""

    @classmethod
    def of(cls, values: Tensor, places: Places | None = None) -> Self:
        """From values[runs, owners, d]."""
        places = places or {WHOLE: slice(0, values.shape[2])}
        forms = {name: Dense(values[..., place]) for name, place in places.items()}
        return cls(forms, places, values.new_zeros(values.shape[:2]))

    def for_norms(self) -> Self:
        return replace(self, forms={name: form.for_norms() for name, form in self.forms.items()})

    def norms(self) -> Tensor:
        """[runs, owners]"""
        return sum((form.squares() for form in self.forms.values()), self.zeros).sqrt()

    def erasing(self, factors: Tensor) -> Self:
        """Zero times NaN is NaN, so the vectors whose factor[runs, owners] is 0 are overwritten."""
        if factors.all():
            return self
        erased = factors == 0
        return replace(self, forms={name: f.without(erased) for name, f in self.forms.items()})

    def sums(self, weights: Tensor | None, groups: int) -> Tensor:
        """[runs, groups, d]: weighted sums over equal stretches of the owners."""
        parts = [
            self.forms[name].sums(weights, groups)
            if name in self.forms
            else self.zeros.new_zeros(len(self.zeros), groups, place.stop - place.start)
            for name, place in self.places.items()
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 2)

    def dense(self) -> Tensor:
        """[runs, owners, d]"""
        return self.sums(None, self.zeros.shape[1])

    def add_to(self, target: Tensor, weights: Tensor | None) -> None:
        """Add the weighted sum of all owners to target[runs, d]."""
        targets = {name: target[:, self.places[name]] for name in self.forms}
        names = {id(form): name for name, form in self.forms.items()}
        for name, form in self.forms.items():
            # At several places a bias's terms may cancel, so only its measured sum is safe.
            if isinstance(form, Outer) and form.g.shape[2] == 1 and id(form.bias) in names:
                form.add_to(targets.pop(name), weights, targets.pop(names[id(form.bias)]))
        for name, own in targets.items():
            self.forms[name].add_to(own, weights)

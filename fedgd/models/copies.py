"""Many trainees' copies of w, as they move apart in local steps.

A step changes a layer's matrix by gᵀa, whose rank is at most the batch's rows. While those factors
are smaller than the matrix, they are kept in its place: all trainees then multiply by the one
shared matrix, and none has its own to write and read at every step.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fedgd.models.forms import Dense, Form, Outer
from fedgd.models.picked import whole
from fedgd.models.products import product
from fedgd.models.vectors import Places, Vectors


@dataclass(frozen=True)
class Moved:
    """For each trainee, the matrix `shared` + gᵀa. Trainees lie as [units, runs]."""

    shared: Tensor
    """[runs, outputs, inputs]"""
    g: Tensor
    """[trainees, places, outputs]"""
    a: Tensor
    """[trainees, places, inputs]"""

    @property
    def mT(self) -> Moved:
        return Moved(self.shared.mT, self.a, self.g)

    def __len__(self) -> int:
        return len(self.a)

    def __getitem__(self, trainees: slice) -> Moved:
        return Moved(self.shared, self.g[trainees], self.a[trainees])

    def after(self, x: Tensor) -> Tensor:
        """x[trainees, rows, outputs] @ the matrix"""
        runs, rows = len(self.shared), x.shape[1]
        by_run = torch.unflatten(x, 0, (-1, runs)).transpose(0, 1).flatten(1, 2)
        result = torch.unflatten(product(by_run, self.shared), 1, (-1, rows))
        result = result.transpose(0, 1).flatten(0, 1)
        return result.baddbmm_(x @ self.g.mT, self.a) if self.a.shape[1] else result

    def plus(self, step: Form) -> Moved | None:
        """After a step of the first trainees, unless the matrices themselves would be cheaper."""
        _, outputs, inputs = self.shared.shape
        if not isinstance(step, Outer):
            return None
        if 2 * (self.a.shape[1] + step.a.shape[2]) * (outputs + inputs) > outputs * inputs:
            return None
        resting = (0, 0, 0, 0, 0, len(self.a) - len(step.a))
        factors = step.g[:, 0], whole(step.a)[:, 0]
        g, a = (F.pad(t, resting) for t in factors) if any(resting) else factors
        return Moved(self.shared, torch.cat([self.g, g], 1), torch.cat([self.a, a], 1))

    def dense(self) -> Tensor:
        """[trainees, entries]"""
        own = torch.cat([self.shared] * (len(self.a) // len(self.shared)))
        return own.baddbmm_(self.g.mT, self.a).flatten(1)


Parts = Mapping[str, Tensor | Moved]
"""Each part of w for each run, as [runs, entries] or in factors."""


class Copies:
    """Trainees lie as [units, runs], and those who still take steps come first."""

    def __init__(
        self, w: Tensor, units: int, places: Places, matrices: Mapping[str, Collection[int]]
    ) -> None:
        """`matrices` has the shapes of the parts that the model can take in factors."""
        self._places, self._runs, self._units = places, len(w), units
        self._start = {name: w[:, place] for name, place in places.items()}
        self._parts: dict[str, Tensor | Moved] = {}
        for name, start in self._start.items():
            if name in matrices:
                g, a = (w.new_empty(units * len(w), 0, side) for side in matrices[name])
                self._parts[name] = Moved(start.view(len(w), *matrices[name]), g, a)
            else:
                self._parts[name] = torch.cat([start] * units)

    def first(self, trainees: int) -> Parts:
        return {name: part[:trainees] for name, part in self._parts.items()}

    def _dense(self, name: str) -> Tensor:
        part = self._parts[name]
        self._parts[name] = part = part.dense() if isinstance(part, Moved) else part
        return part

    def pull(self, to_zero: Tensor, to_start: Tensor) -> None:
        """Move the first trainees these shares[trainees, 1] of the way to 0 and to w."""
        count, kept = len(to_zero), 1 - to_zero - to_start
        for name, part in self._parts.items():
            if isinstance(part, Moved) and not to_zero.any():
                part.g[:count] *= kept[..., None]
            else:
                own = torch.unflatten(self._dense(name)[:count].mul_(kept), 0, (-1, self._runs))
                own.addcmul_(to_start.view(-1, self._runs, 1), self._start[name])

    def add(self, steps: Vectors) -> None:
        """To the first trainees, each of which is a run with one owner."""
        for name, step in steps.forms.items():
            part = self._parts[name]
            if isinstance(part, Moved) and (moved := part.plus(step)):
                self._parts[name] = moved
            else:
                step.add_to(self._dense(name)[: len(steps.zeros)], None)

    def rest(self, taken: int, steps: int) -> None:
        """After those `taken`, go to the forms that so many steps of the same shape would leave."""
        for name, part in self._parts.items():
            if isinstance(part, Moved) and taken < steps:
                places = part.a.shape[1] // taken * (steps - taken)
                a, g = (t.new_zeros(()).expand(1, 1, places, t.shape[2]) for t in (part.a, part.g))
                self._parts[name] = part.plus(Outer(a, g)) or part.dense()

    def changes(self) -> Vectors:
        """[runs, units]: w minus where each trainee is. This uses the copies up."""

        def by_run(values: Tensor) -> Tensor:
            return torch.unflatten(values, 0, (-1, self._runs)).transpose(0, 1)

        forms: dict[str, Form] = {}
        for name, start in self._start.items():
            part = self._parts[name]
            if isinstance(part, Tensor):
                own = by_run(part)
                forms[name] = Dense(torch.sub(start[:, None], own, out=own))
            elif part.a.shape[1]:
                forms[name] = Outer(by_run(part.a), by_run(-part.g))
        return Vectors(forms, self._places, start.new_zeros(self._runs, self._units))

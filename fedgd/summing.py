"""A round's weighted sum, as it grows. Each message is clipped and perturbed on its way in."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from fedgd.hosted import Clip
from fedgd.models.base import Gradients, clip_factors
from fedgd.models.vectors import Vectors
from fedgd.perturbations import Perturbation
from fedgd.randomness import Stream


@dataclass(frozen=True, eq=False)
class Sum:
    total: Tensor
    """[runs, d]"""
    shares: Tensor
    """[runs or 1, units]: each message's weight."""
    clip: Clip | None
    noise: Sequence[tuple[Perturbation, Tensor, Stream]]
    """What is done to each message in turn, with its scales[runs or 1, units]."""

    def add(self, messages: Vectors, units: slice) -> None:
        shares, factors = self.shares[:, units].expand_as(messages.zeros), None
        if self.noise:
            messages = Vectors.of(messages.dense())
        if self.clip:
            messages = messages.for_norms()
            norms = messages.norms()
            self.clip.show(norms, shares)
            factors = clip_factors(norms, self.clip.bound)
            messages = messages.erasing(factors)
        if self.noise:
            values = messages.dense() if factors is None else messages.dense() * factors[..., None]
            values = values.transpose(0, 1)
            for perturbation, scales, stream in self.noise:
                values = perturbation.apply(values, scales[:, units].T[..., None], stream)
            messages, factors = Vectors.of(values.transpose(0, 1)), None
        messages.add_to(self.total, shares if factors is None else shares * factors)

    def add_rows(self, pieces: Iterable[tuple[Gradients, Tensor]], units: slice) -> None:
        """The messages that are the weighted sums of these pieces' records."""
        if self.clip or self.noise:
            self.add(gathered(pieces), units)
            return
        for gradients, weights in pieces:
            gradients.add_to(self.total, weights * self.shares[:, units, None])


def gathered(pieces: Iterable[tuple[Gradients, Tensor]]) -> Vectors:
    """Each unit's message. It is written out only if its rows come in several pieces."""
    found = None
    for gradients, weights in pieces:
        part = gradients.messages(weights)
        found = part if found is None else Vectors.of(found.dense() + part.dense(), part.places)
    assert found is not None
    return found

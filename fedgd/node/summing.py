"""A round's weighted sum, as it grows. Each message is clipped and perturbed on its way in."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from fedgd.gradient.perturbations import Perturbation
from fedgd.models.base import Gradients, clip_factors
from fedgd.models.vectors import Vectors
from fedgd.node.hosted import Clip, Piece
from fedgd.randomness import Stream

GradientsOf = Callable[[Piece], Gradients]
"""Called for one piece at a time, so that only one piece's working memory is alive."""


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


def gathered(gradients: GradientsOf, pieces: Iterable[Piece]) -> Vectors:
    """Each unit's message. It is written out only if its rows come in several pieces."""
    found = None
    for piece in pieces:
        before = None if found is None else found.dense()
        del found
        found = gradients(piece).messages(piece.weights)
        if before is not None:
            found = Vectors.of(before + found.dense(), found.places)
    assert found is not None
    return found

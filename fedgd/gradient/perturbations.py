"""Unbiased things to do to a message. Each knows how to draw, and its second moment."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fedgd.errors import InputError, nearest
from fedgd.gradient.moments import Moments
from fedgd.randomness import Floats, Stream
from fedgd.scenario import Noise


class Perturbation(ABC):
    """P, with E P(x) = x.

    `apply` takes x[clients, runs, d] and scale[clients, runs, 1]. It makes one draw of a fixed
    length for each message, in order, so that splitting the clients into chunks changes nothing.
    """

    additive: ClassVar[bool] = False
    """Whether P(x) − x is independent of x."""

    @abstractmethod
    def apply(self, x: Tensor, scale: Tensor, stream: Stream) -> Tensor: ...

    @abstractmethod
    def moments(self, before: Moments, scale: Floats, size: int) -> Moments: ...


class Additive(Perturbation):
    additive = True

    @abstractmethod
    def draw(self, stream: Stream, *shape: int) -> Tensor:
        """Noise of scale 1."""

    @abstractmethod
    def energy(self, size: int) -> float:
        """ν = E‖noise‖² at scale 1."""

    def apply(self, x: Tensor, scale: Tensor, stream: Stream) -> Tensor:
        return torch.addcmul(x, self.draw(stream, *x.shape).to(x), scale)

    def moments(self, before: Moments, scale: Floats, size: int) -> Moments:
        return before.perturbed(0, self.energy(size) * scale**2)


@dataclass(frozen=True)
class Gaussian(Additive):
    def draw(self, stream: Stream, *shape: int) -> Tensor:
        return stream.normal(*shape)

    def energy(self, size: int) -> float:
        return size


@dataclass(frozen=True)
class Laplace(Additive):
    def draw(self, stream: Stream, *shape: int) -> Tensor:
        signed = torch.from_numpy(stream.signed(*shape))
        return signed.abs().log_().copysign_(signed)

    def energy(self, size: int) -> float:
        return 2 * size


@dataclass(frozen=True)
class Uniform(Additive):
    def draw(self, stream: Stream, *shape: int) -> Tensor:
        return torch.from_numpy(stream.signed(*shape))

    def energy(self, size: int) -> float:
        return size / 3


@dataclass(frozen=True)
class Sphere(Additive):
    def draw(self, stream: Stream, *shape: int) -> Tensor:
        normal = stream.normal(*shape)
        return normal.div_(_length(normal))

    def energy(self, size: int) -> float:
        return 1


@dataclass(frozen=True)
class RandK(Perturbation):
    """Keep k random coordinates, times d/k. ω = d/k − 1."""

    k: int

    def apply(self, x: Tensor, scale: Tensor, stream: Stream) -> Tensor:
        kept = np.argpartition(stream.signed(*x.shape), self.k - 1)[..., : self.k]
        index = torch.from_numpy(kept).to(x.device)
        return torch.zeros_like(x).scatter_(2, index, x.gather(2, index) * (x.shape[2] / self.k))

    def moments(self, before: Moments, scale: Floats, size: int) -> Moments:
        return before.perturbed(size / self.k - 1)


@dataclass(frozen=True)
class Qsgd(Perturbation):
    """Round each coordinate at random to a multiple of ‖x‖/s. ω ≤ min(d/(4s²), √d/s)."""

    levels: int

    def apply(self, x: Tensor, scale: Tensor, stream: Stream) -> Tensor:
        unit = _length(x) / self.levels
        dither = torch.from_numpy(stream.uniform(*x.shape)).to(x)
        return (x / unit.where(unit > 0, 1)).add_(dither).floor_().mul_(unit)

    def moments(self, before: Moments, scale: Floats, size: int) -> Moments:
        return before.perturbed(min(size / (4 * self.levels**2), math.sqrt(size) / self.levels))


@dataclass(frozen=True)
class Duchi(Perturbation):
    """The ε-private randomiser of Duchi, Jordan and Wainwright, for ‖x‖ at most the scale."""

    epsilon: float

    def radius(self, size: int) -> float:
        """K = coth(ε/2) √π Γ((d + 1)/2)/Γ(d/2), the length of every output at scale 1."""
        gammas = math.exp(math.lgamma((size + 1) / 2) - math.lgamma(size / 2))
        return math.sqrt(math.pi) * gammas / math.tanh(self.epsilon / 2)

    def apply(self, x: Tensor, scale: Tensor, stream: Stream) -> Tensor:
        draws = stream.normal(*x.shape[:2], x.shape[2] + 1).to(x.device)
        point, coin = draws[..., 1:], torch.erf(draws[..., :1] / math.sqrt(2))
        # The two sign flips of the definition are one: its mean is tanh(ε/2)‖x‖/c.
        lean = math.tanh(self.epsilon / 2) * (_length(x).double() / scale).clamp_(max=1)
        facing = (point * x).sum(2, keepdim=True) >= 0
        sign = torch.where(facing == (coin < lean), 1.0, -1.0)
        return (point / _length(point) * sign).to(x) * (scale * self.radius(x.shape[2]))

    def moments(self, before: Moments, scale: Floats, size: int) -> Moments:
        square = (scale * self.radius(size)) ** 2
        return replace(before, variance=square, second=square)


@dataclass(frozen=True, eq=False)
class Stage:
    """A perturbation, with its scale at each client."""

    perturbation: Perturbation
    scales: Floats


def _length(x: Tensor) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return length


def _rand_k(noise: Noise, size: int) -> Perturbation:
    if noise.k is not None and noise.k > size:
        raise InputError(f"noise.k = {noise.k} is more than the model's {size} parameters")
    return RandK(noise.k or math.ceil(size / 4))


KINDS: dict[str, Callable[[Noise, int], Perturbation]] = {
    "gaussian": lambda noise, size: Gaussian(),
    "laplace": lambda noise, size: Laplace(),
    "uniform": lambda noise, size: Uniform(),
    "sphere": lambda noise, size: Sphere(),
    "rand-k": _rand_k,
    "qsgd": lambda noise, size: Qsgd(noise.levels),
}


def noise_stage(noise: Noise, size: int, clients: int) -> Stage:
    """The stage that a scenario's [noise] table asks for."""
    if noise.kind not in KINDS:
        raise InputError(
            f'noise.kind = "{noise.kind}" is not known; did you mean '
            f'"{nearest(noise.kind, KINDS)}"? The kinds are {", ".join(KINDS)}.'
        )
    return Stage(KINDS[noise.kind](noise, size), np.full(clients, noise.scale))

"""Every draw of a run, from a cryptographic generator, addressed by purpose and round."""

import hashlib
import math
import secrets
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from numpy.typing import NDArray
from torch import Tensor

from fedgd import loops
from fedgd.loops.words import as_signed

Floats = NDArray[Any]
"""Of float64. NumPy's own annotations lose the element type in most arithmetic."""
Ints = NDArray[Any]
"""Of int64."""

_ZEROS = memoryview(bytes(1 << 16))
_FROM_ZERO = modes.CTR(bytes(16))
_WORTH_COMPILING = 1 << 16
_ROUNDS_AHEAD = 16
_NUMBERS_AHEAD = _WORTH_COMPILING - 1
"""Drawing ahead must not be what starts Numba, which takes longer than a small run."""

Streams = Callable[..., "Stream"]
"""`Randomness.stream`, with the first part of the address filled in."""


class Randomness:
    """A secret key, from the operating system or, to simulate, from a seed."""

    def __init__(self, seed: int | None) -> None:
        seeded = hashlib.sha256(f"fedgd {seed}".encode()).digest()
        self._key = secrets.token_bytes(32) if seed is None else seeded

    def stream(self, *address: str | int) -> Stream:
        """The same address gives the same draws, and any other gives independent ones."""
        return Stream(hashlib.blake2s(repr(address).encode(), key=self._key).digest())


class Ahead[Draw]:
    """Each round's draw of about `size` numbers, which the caller must leave as they are.

    A small draw costs mostly its calls, so those of several rounds are made together. Its address
    fixes a draw whenever it is made.
    """

    def __init__(self, size: int) -> None:
        self.count = max(1, min(_ROUNDS_AHEAD, _NUMBERS_AHEAD // max(size, 1)))
        """Of the rounds that are drawn together."""
        self._made: dict[int, Draw] = {}

    def get(self, round: int, draw: Callable[[range], Iterable[Draw]]) -> Draw:
        """`draw` must always be the same. Kept here, it would tie its owner into a cycle."""
        if round not in self._made:
            first = round - round % self.count
            rounds = range(first, first + self.count)
            self._made = dict(zip(rounds, draw(rounds), strict=True))
        return self._made[round] if self.count > 1 else self._made.pop(round)


class GaussianNoise:
    """Each round's standard Gaussians, of one shape. The caller must leave them as they are."""

    def __init__(self, streams: Streams, shape: tuple[int, ...], like: Tensor) -> None:
        self._streams, self._shape, self._like = streams, shape, like
        self._ahead = Ahead[Tensor](math.prod(shape))

    def of(self, round: int) -> Tensor:
        return self._ahead.get(round, self._draw)

    def _draw(self, rounds: range) -> Iterable[Tensor]:
        stream, like = self._streams(rounds.start, len(rounds)), self._like
        return stream.normal(len(rounds), *self._shape, dtype=like.dtype).to(like.device).unbind()


class Stream:
    """AES-256 in counter mode. Two short draws give the same numbers as one long draw."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    @cached_property
    def _cipher(self) -> CipherContext:
        return Cipher(algorithms.AES(self._key), _FROM_ZERO).encryptor()

    def words(self, count: int) -> Ints:
        """Uniform on all 64-bit integers."""
        found = np.empty(count + 2, "<i8")  # The cipher asks for a block to spare.
        target, end = found.data.cast("B"), 8 * count
        for first in range(0, end, len(_ZEROS)):
            self._cipher.update_into(_ZEROS[: end - first], target[first:])
        return found[:count]

    def seed(self) -> int:
        """A seed for a generator that need not be secret, such as a dropout layer's."""
        return int(self.words(1)[0]) % 2**63

    def signed(self, *shape: int) -> Floats:
        """Uniform on the odd multiples of 2⁻⁵¹ in (−1, 1): Gaussian tails then reach 8.1σ."""
        values: Floats = as_signed(self.words(math.prod(shape)))
        return values.reshape(shape)

    def uniform(self, *shape: int) -> Floats:
        """Uniform on (0, 1)."""
        return np.abs(self.signed(*shape))

    def normal(self, *shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
        """Standard Gaussian. It is computed in float64, and then rounded."""
        count = math.prod(shape)
        if count < _WORTH_COMPILING or not loops.can_run():
            return torch.from_numpy(self.signed(*shape)).erfinv_().mul_(math.sqrt(2)).to(dtype)
        from fedgd.loops.gaussian import gaussians

        return gaussians(torch.from_numpy(self.words(count).reshape(shape)), dtype)

    def integers(self, sizes: Ints, count: int) -> Ints:
        """[len(sizes), count]: independent picks below each size."""
        return (self.uniform(len(sizes), count) * sizes[:, None]).astype(np.int64)

    def shuffles(self, sizes: Ints) -> Ints:
        """A uniform order of the numbers below each size, one after another."""
        owner = np.repeat(np.arange(len(sizes)), sizes)
        order = np.argsort(owner + self.uniform(len(owner)) / 2)
        order -= (sizes.cumsum() - sizes)[owner]
        return order

    def subsets(self, sizes: Ints, count: int) -> Ints:
        """[len(sizes), count]: uniform subsets. A row's first min(size, count) entries count."""
        picks = np.empty((len(sizes), count), np.int64)
        crowded = sizes <= 4 * count
        if crowded.any():
            few = sizes[crowded, None]
            width = max(count, int(few.max()))
            keys = self.uniform(len(few), width) + (np.arange(width) >= few)
            picks[crowded] = np.argsort(keys, axis=1)[:, :count]
        # Elsewhere a repeat is rare, and drawing it again costs far less than a key for each row.
        pending = np.flatnonzero(~crowded)
        drawn = self.integers(sizes[pending], count)
        while len(pending):
            drawn.sort(axis=1)
            row, column = np.nonzero(drawn[:, 1:] == drawn[:, :-1])
            drawn[row, column] = self.integers(sizes[pending[row]], 1)[:, 0]
            picks[pending] = drawn
            again = np.unique(row)
            pending, drawn = pending[again], drawn[again]
        return picks

    def poisson(self, sizes: Ints, rates: Floats) -> tuple[Ints, Ints]:
        """Keep each index below a size with its rate. Returns padded picks, and their counts.

        The gaps between kept indices are geometric, so the work follows the sample's size.
        """
        mean = float((sizes * rates).max())
        width = min(int(mean + 4 * math.sqrt(mean)) + 4, int(sizes.max()))
        with np.errstate(divide="ignore"):
            log_miss = np.log1p(-rates)[:, None]
        picks = np.full((len(sizes), 1), -1)
        while (picks[:, -1] < sizes - 1).any():
            skipped = np.log(self.uniform(len(sizes), width)) / log_miss
            gaps = np.minimum(skipped, sizes[:, None]).astype(np.int64) + 1
            picks = np.hstack([picks, picks[:, -1:] + gaps.cumsum(axis=1)])
        counts = (picks[:, 1:] < sizes[:, None]).sum(axis=1)
        return picks[:, 1 : 1 + max(int(counts.max()), 1)], counts

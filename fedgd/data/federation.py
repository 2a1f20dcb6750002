"""The data as the later stages see them: public facts, and coded rows sorted by client."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Facts:
    """All that a plan may know of the data.

    When the scenario has a [privacy] table, no value here depends on what any row holds: they
    come from the scenario's public ranges and categories, and from the clients' public sizes.
    """

    shape: tuple[int, ...]
    """Of one coded row: (features,) for a table, (channels, height, width) for an image."""
    labels: tuple[str, ...] | None
    """The classes, in the order of their indices. None for regression."""
    row_norm: float
    """A bound on ‖x‖ for every training row, without the intercept. inf if none is known."""
    target_bound: float
    """Y, a bound on the size of a coded regression target. inf if none is known."""
    clients: tuple[str, ...]
    sizes: NDArray[np.int64]
    """Each client's training rows, all at least 1."""
    intercept: bool = True
    """Whether a linear model has an intercept unless the scenario says otherwise."""
    public: bool = False
    """Whether the rows themselves are public, as the built-in data sets are."""


@dataclass(frozen=True, eq=False)
class Rows:
    x: NDArray[Any]
    """[rows, *shape], C-contiguous and finite. Tables are float64, images float32."""
    y: NDArray[Any]
    """[rows]: class indices as int64 (with two classes, 1 is yes), or float64 targets."""

    def __len__(self) -> int:
        return len(self.y)


@dataclass(frozen=True, eq=False)
class Federation:
    facts: Facts
    train: Rows
    """Client 0's rows, then client 1's, and so on."""
    test: Rows
    """May be empty."""
    test_clients: NDArray[np.int64] | None = None
    """The client of each test row, where the data say."""
    coding: dict[str, Any] = field(default_factory=dict)
    """How raw rows became x and y, as JSON values, so that new rows can be coded alike."""
    notes: tuple[str, ...] = ()
    """What loading assumed or changed, in sentences for the user."""
    credit: str | None = None
    """Whose public data these are."""


def fingerprint(federation: Federation) -> str:
    """A hash of the coded rows and of who holds them. It is not covered by any ε."""
    facts, train, test = federation.facts, federation.train, federation.test
    digest = hashlib.sha256(repr((facts.shape, facts.labels, facts.clients)).encode())
    for array in (facts.sizes, train.x, train.y, test.x, test.y):
        digest.update(array.reshape(-1).data)
    return digest.hexdigest()

"""Which rows are held out, and which client gets each of the others.

The split and the clients' sizes follow from the seed and from counts alone, never from what a
row holds, because a private run publishes them.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgd.data.table import Indices
from fedgd.errors import InputError
from fedgd.scenario import Clients

DEFAULT_CLIENTS = 10
_SPLIT, _DEAL = 0, 1
_TARGET_BANDS = 10
_BALANCING_PASSES = 30


def client_names(count: int) -> tuple[str, ...]:
    return tuple(f"client-{i}" for i in range(count))


def hold_out(rows: int, fraction: float, seed: int, owners: Indices | None) -> NDArray[np.bool_]:
    """Which rows are for testing. Every owner keeps a row to train on."""
    order = np.random.default_rng([seed, _SPLIT]).permutation(rows)
    kept = [0] if owners is None else np.unique(owners[order], return_index=True)[1]
    test = np.zeros(rows, np.bool_)
    test[np.delete(order, kept)[: round(fraction * rows)]] = True
    return test


def deal(y: NDArray[Any], classes: int | None, clients: Clients, seed: int) -> Indices:
    """Each row's client. `classes` is None for regression, whose targets are banded by rank."""
    rows = len(y)
    count = clients.count or min(DEFAULT_CLIENTS, rows)
    if count > rows:
        raise InputError(
            f"clients.count is {count:,}, but there are only {rows:,} training rows"
            " and each client needs one"
        )
    rng = np.random.default_rng([seed, _DEAL])
    order = rng.permutation(rows)
    if clients.partition in ("shards", "dirichlet"):
        order = order[np.argsort(y[order], kind="stable")]
    if clients.partition == "shards":
        shards = count * min(clients.shards, rows // count)
        dealt = (rng.permutation(shards) % count)[np.arange(rows) * shards // rows]
    elif clients.partition == "dirichlet":
        bands = np.arange(rows) * _TARGET_BANDS // rows if classes is None else y[order]
        totals = np.bincount(bands, minlength=classes or _TARGET_BANDS)
        dealt = _by_label(totals, count, clients.alpha, rng)
    elif clients.partition == "quantity":
        shares = rng.dirichlet(np.full(count, clients.alpha))
        dealt = np.repeat(np.arange(count), 1 + _apportion(rows - count, shares))
    else:
        dealt = np.arange(rows) % count
    owners = np.empty(rows, np.int64)
    owners[order] = dealt
    return owners


def _apportion(total: int, shares: NDArray[np.float64]) -> Indices:
    """Whole numbers that sum to `total`, each within 1 of its share."""
    ends = np.cumsum(shares)
    return np.asarray(np.diff(np.rint(ends / ends[-1] * total), prepend=0), np.int64)


def _by_label(totals: Indices, count: int, alpha: float, rng: np.random.Generator) -> Indices:
    """The clients of label-sorted rows, each label being shared out by a Dirichlet(α) draw.

    A client's size is what the draws would give it if labels were equally common. The shares are
    then rescaled (Sinkhorn) to meet both these sizes and the labels' true totals.
    """
    rows = int(totals.sum())
    shares = rng.dirichlet(np.full(count, alpha), len(totals)) + 1e-12
    sizes = 1 + _apportion(rows - count, shares.sum(axis=0))
    factors = np.ones(count)
    for _ in range(_BALANCING_PASSES):
        factors = sizes / ((totals / (shares @ factors)) @ shares)
    counts = [_apportion(n, share * factors) for n, share in zip(totals, shares, strict=True)]
    dealt = np.concatenate([np.repeat(np.arange(count), taken) for taken in counts])

    # Rounding leaves some clients over their size and some under: move the surplus across.
    held = np.bincount(dealt, minlength=count)
    order = rng.permutation(rows)
    order = order[np.argsort(dealt[order], kind="stable")]
    rank = np.arange(rows) - np.repeat(np.cumsum(held) - held, held)
    surplus = order[rank >= np.repeat(sizes, held)]
    dealt[surplus] = np.repeat(np.arange(count), np.maximum(sizes - held, 0))
    return dealt

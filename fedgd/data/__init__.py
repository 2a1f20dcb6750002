"""From a scenario's [data] and [clients] tables to coded rows, sorted by client."""

from typing import TYPE_CHECKING

from fedgd.data.catalogue import BUILT_IN

if TYPE_CHECKING:
    from fedgd.data.federation import Federation
    from fedgd.scenario import Scenario

__all__ = ["BUILT_IN", "fingerprint", "load_federation"]


def load_federation(scenario: "Scenario") -> "Federation":
    """Read, split, code and deal the scenario's rows."""
    from fedgd.data.loading import load

    return load(scenario)


def fingerprint(federation: "Federation") -> str:
    """A hash of the coded rows and of who holds them. It is not covered by any ε."""
    import hashlib

    facts, train, test = federation.facts, federation.train, federation.test
    digest = hashlib.sha256(repr((facts.shape, facts.labels, facts.clients)).encode())
    for array in (facts.sizes, train.x, train.y, test.x, test.y):
        digest.update(array.reshape(-1).data)
    return digest.hexdigest()

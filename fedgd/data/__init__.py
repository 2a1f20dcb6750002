"""From a scenario's [data] and [clients] tables to coded rows, sorted by client."""

from fedgd.data.federation import fingerprint
from fedgd.data.loading import load_federation

__all__ = ["fingerprint", "load_federation"]

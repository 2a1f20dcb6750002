"""Keeping what a module remembers of one call from reaching the next."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

_TORCHS_OWN = frozenset(vars(nn.Module()))


@contextmanager
def forgetting(module: nn.Module) -> Iterator[None]:
    """Undo whatever the module writes into its attributes, such as a running maximum."""
    saved = [(vars(layer), vars(layer).copy()) for layer in module.modules()]
    for attributes, before in saved:
        for key in before.keys() - _TORCHS_OWN:
            if isinstance(value := before[key], Tensor):
                attributes[key] = value.clone()
            elif isinstance(value, list | dict | set):
                attributes[key] = copy.copy(value)
    try:
        yield
    finally:
        for attributes, before in saved:
            attributes.clear()
            attributes.update(before)


def copied(module: nn.Module, sharing: bool = False) -> nn.Module:
    """A deep copy, which may share the parameters and buffers. Activations lose their graph."""
    kept = (value for layer in module.modules() for value in vars(layer).values())
    memo = {id(t): t.detach().clone() for t in kept if isinstance(t, Tensor) and not t.is_leaf}
    if sharing:
        memo |= {id(t): t for t in itertools.chain(module.parameters(), module.buffers())}
    return copy.deepcopy(module, memo)

"""Pooling before the activation that precedes it: the result is the same, from fewer numbers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

RISING = {
    F.relu,
    *(
        getattr(owner, name + ending)
        for owner in (torch, Tensor)
        for name in ("relu", "tanh", "sigmoid")
        for ending in ("", "_")
    ),
}
"""Activations that never fall, and so commute with a maximum. Calls to them are numbered."""
_POOLS = (F.max_pool1d, F.max_pool2d, F.max_pool3d)
_OWED = "_fedgd_activation"
"""Of a tensor that lacks its activation: that call, or its result once it has been made."""

Call = Callable[[Any, Any, dict[str, Any]], Any]


def _memory(x: Tensor) -> int:
    return x.untyped_storage().data_ptr() if x.layout == torch.strided else 0


class Finder:
    """Watches a plain pass for activations whose result is pooled at once and not used again."""

    def __init__(self) -> None:
        self._calls = 0
        self._latest: Tensor | None = None
        self.found: dict[int, Tensor] = {}

    def see(self, func: Any, args: Any, given: Sequence[Tensor], result: Any) -> None:
        used = {_memory(x) for x in given}
        self.found = {call: x for call, x in self.found.items() if _memory(x) not in used}
        if func in _POOLS and given and given[0] is self._latest:
            self.found[self._calls] = given[0]
        self._calls += func in RISING
        self._latest = result if func in RISING and len(given) == 1 and args else None


class Postponer:
    """Holds the activations with these numbers back until the pooling is done.

    A module may take another branch than the one that was watched. Any other use of such a result
    therefore applies the activation first.
    """

    def __init__(self, numbers: frozenset[int]) -> None:
        self._numbers, self._calls = numbers, 0

    def through(self, call: Call, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._numbers:
            return call(func, args, kwargs)
        if func in _POOLS and args and isinstance(owed := getattr(args[0], _OWED, None), tuple):
            activation, options = owed
            return call(activation, (call(func, args, kwargs),), options)
        args, kwargs = (
            self.settled(call, args),
            {k: self.settled(call, v) for k, v in kwargs.items()},
        )
        self._calls += func in RISING
        if func not in RISING or self._calls not in self._numbers or len(args) != 1:
            return call(func, args, kwargs)
        in_place = func.__name__.endswith("_") or kwargs.get("inplace")
        result = args[0] if in_place else args[0].view_as(args[0])
        setattr(result, _OWED, (func, kwargs))
        return result

    def settled(self, call: Call, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self.settled(call, part) for part in value)
        owed = getattr(value, _OWED, value)
        if isinstance(value, Tensor) and isinstance(owed, tuple):
            owed = call(owed[0], (value.clone(),), owed[1])
            setattr(value, _OWED, owed)
        return owed

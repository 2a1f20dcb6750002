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

Call = Callable[[Any, Any, dict[str, Any]], Any]


def _pools(func: Any, args: Any, x: Tensor) -> bool:
    return func in (F.max_pool1d, F.max_pool2d, F.max_pool3d) and bool(args) and args[0] is x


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
        if self._latest is not None and _pools(func, args, self._latest):
            self.found[self._calls] = self._latest
        self._calls += func in RISING
        self._latest = result if func in RISING and len(given) == 1 and args else None


class Postponer:
    """Holds the activations with these numbers back until the pooling is done."""

    def __init__(self, numbers: frozenset[int]) -> None:
        self._numbers, self._calls = numbers, 0
        self._held: tuple[Any, Any, dict[str, Any]] | None = None

    def through(self, call: Call, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._held:
            (activation, (x, *rest), options), self._held = self._held, None
            if not _pools(func, args, x):
                raise RuntimeError("its layers do not always come in the same order")
            return call(activation, (call(func, args, kwargs), *rest), options)
        if func in RISING:
            self._calls += 1
            if self._calls in self._numbers:
                self._held = func, args, kwargs
                return args[0]
        return call(func, args, kwargs)

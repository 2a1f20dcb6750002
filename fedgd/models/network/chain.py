"""A module that is only a chain of layers needs no vmap, and a dense one no copy of its rows.

Its `forward` is followed on one made-up row. If each call takes the result of the one before, and
none hands a value to Python, then every record takes those same calls.
"""

import contextlib
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedgd.models.internals import has_hooks, writes
from fedgd.models.network.kernels import MAX_POOLS, POOLS, window_of
from fedgd.models.network.layers import RULES
from fedgd.models.network.links import Dropout, Link, Plain, Ruled
from fedgd.models.network.parameters import Layout
from fedgd.models.network.passes import Batched
from fedgd.models.network.uses import Uses, Work
from fedgd.models.picked import whole


def _named(names: str, homes: tuple[Any, ...] = (torch, F, Tensor)) -> set[Any]:
    return {getattr(home, name) for name in names.split() for home in homes if hasattr(home, name)}


_QUESTIONS = _named("size dim numel __len__") | {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")
}
_RESHAPES = _named("view reshape flatten unflatten squeeze unsqueeze contiguous float to")
_RISING = _named("relu relu_ tanh tanh_ sigmoid sigmoid_")
"""These never fall, and are flat wherever two numbers give the same result."""
_ELEMENTWISE = _RISING | _named(
    "relu6 leaky_relu elu selu celu gelu silu mish softplus hardtanh hardswish add sub mul div neg"
)
_SOFTMAXES = _named("softmax log_softmax")


class _Tracer(TorchFunctionMode):
    def __init__(self, layout: Layout, row: Tensor) -> None:
        super().__init__()
        self.layout, self.latest = layout, row
        self.links: list[Link] = []
        self.broken, self._writes = False, writes(row)

    def is_latest(self, value: object) -> bool:
        """Nor has anything written into it unseen, as a function of TorchScript's would."""
        return value is self.latest and writes(self.latest) == self._writes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _QUESTIONS or self.broken:
            return func(*args, **kwargs)
        goes_on = args and self.is_latest(args[0]) and torch.is_grad_enabled()
        result = func(*args, **kwargs)
        if goes_on and self._follow(func, args, kwargs, result):
            self.latest, self._writes = result, writes(result)
        else:
            self.broken = True
        return result

    def _follow(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
        """Add the call's link, if it needs one. False if it can be none."""
        x, rest = args[0], args[1:]
        if not isinstance(result, Tensor) or (result.dtype, result.device) != (x.dtype, x.device):
            return False
        tensors = [value for value in (*rest, *kwargs.values()) if isinstance(value, Tensor)]
        if func in RULES:
            own = all(isinstance(tensor, nn.Parameter) for tensor in tensors)
            return own and self._layer(func, args, kwargs, tensors)
        if tensors:
            return False
        if func in _ELEMENTWISE:
            # Never in place: the numbers may be the block's rows, or needed on the way back.
            func = getattr(torch, func.__name__[:-1]) if func.__name__.endswith("_") else func
            options = {key: value for key, value in kwargs.items() if key != "inplace"}
            self.links.append(Plain(func, rest, options))
        elif func is F.dropout:
            self.links += [Dropout(kwargs["p"])] if kwargs["training"] and kwargs["p"] else []
        elif func in _SOFTMAXES and x.ndim and kwargs.get("dim", *rest[:1]) in (-1, x.ndim - 1):
            self.links.append(Plain(func, (-1,), shape=x.shape[-1:]))
        elif x.ndim - 2 == MAX_POOLS.get(func):
            self._max_pool(Plain(func, rest, kwargs, x.shape[1:]), x, result)
        elif x.ndim - 2 == POOLS.get(func):
            self.links.append(Plain(func, rest, kwargs, x.shape[1:]))
        else:
            return func in _RESHAPES
        return True

    def _max_pool(self, pool: Plain, x: Tensor, result: Tensor) -> None:
        links = self.links
        # Taking the maxima first gives the same, and leaves the activation fewer numbers.
        rises = links and isinstance(links[-1], Plain) and links[-1].func in _RISING
        at = len(links) - bool(rises)
        if at and isinstance(before := links[at - 1], Ruled):
            layer, window = before.layer, window_of(pool.func, (x, *pool.args), pool.kwargs)
            if layer.pooled and window and before.shape == x.shape:
                both = replace(layer, apply=partial(layer.pooled, window), pooled=None)
                links[at - 1] = replace(before, layer=both)
                return
            links[at - 1] = replace(before, density=result.numel() / x.numel())
        links.insert(at, pool)

    def _layer(self, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> bool:
        x, layer = args[0], RULES[func](*args, **kwargs)
        flat = func is F.linear and x.shape[-1] == x.numel()
        if layer is not None and self.layout.name_of(layer.weight):
            self.links.append(Ruled(layer, x.shape[-1:] if flat else x.shape, in_place=flat))
        elif layer is not None and flat and not any(tensor.requires_grad for tensor in tensors):
            self.links.append(Plain(func, args[1:], kwargs, x.shape[-1:]))
        else:
            return False
        return True


@dataclass(frozen=True)
class Chain:
    links: list[Link]
    outputs: torch.Size
    """For one record."""


def _cannot_change(module: nn.Module) -> bool:
    """Whether it runs only torch's own layers, which do the same in every call."""
    return all(
        type(layer) is getattr(nn, type(layer).__name__, None)
        and "forward" not in vars(layer)
        and not has_hooks(layer)
        for layer in module.modules()
    )


@dataclass(frozen=True)
class Chained(Batched):
    """A user's own `forward` is followed anew in every call. Once it is no chain, vmap runs it."""

    row: Tensor = field(kw_only=True)
    """[1, *shape], made up."""
    _broken: set[bool] = field(default_factory=set, init=False)
    """Not empty once a call was no chain. A set, as the pass is frozen."""

    @torch.enable_grad()
    def trace(self) -> Chain | None:
        if self._broken or len(self.ruled) < len(self.layout.slices):
            return None
        if not (self.loss.of_torch or _cannot_change(self.module)):
            return None  # A user's loss may read what their module has put aside, for a penalty.
        tracer = _Tracer(self.layout, self.row.clone())
        with contextlib.suppress(Exception):  # Which vmap will meet again, if it is real.
            with tracer:
                result = self.layout.call(self.module, {}, tracer.latest)
            if tracer.is_latest(result) and not tracer.broken:
                return Chain(tracer.links, result.shape[1:])
        self._broken.add(True)
        return None

    @cached_property
    def _lasting(self) -> Chain | None:
        return self.trace() if _cannot_change(self.module) else None

    def _forward(self, work: Work, owners: int) -> tuple[Tensor, Uses, dict[str, Tensor]]:
        chain = self._lasting or self.trace()
        if chain is None:
            return super()._forward(work, owners)
        uses, x = Uses(self.layout, work, owners), work.rows
        for link in chain.links:
            x = link(x, uses)
        return whole(x).reshape(*x.shape[:2], *chain.outputs), uses, {}

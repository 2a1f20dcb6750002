"""A module that is only a chain of dense layers and activations needs no vmap, and no copy of rows.

Its `forward` is followed on one made-up row. If each call takes the result of the one before, and
none hands a value to Python, then every record takes those same calls.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedgd.models.internals import has_hooks
from fedgd.models.network.kernels import kernel
from fedgd.models.network.layers import RULES
from fedgd.models.network.passes import Batched
from fedgd.models.network.uses import Uses, Work
from fedgd.models.picked import Inputs, whole


def _named(names: str) -> set[Any]:
    found = (getattr(home, name, None) for name in names.split() for home in (torch, F, Tensor))
    return set(found) - {None}


_QUESTIONS = _named("size dim numel __len__") | {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")
}
_RESHAPES = _named("view reshape flatten unflatten squeeze unsqueeze contiguous float to")
_ELEMENTWISE = _named(
    "relu relu_ relu6 leaky_relu elu selu celu gelu silu mish softplus hardtanh hardswish "
    "tanh tanh_ sigmoid sigmoid_ add sub mul div neg"
)
_NORMS = {F.layer_norm, F.rms_norm}
_SOFTMAXES = _named("softmax log_softmax")

Link = Callable[[Inputs, Uses], Tensor]
"""From x[runs, records, entries] to the next."""


class _NoChain(Exception):
    pass


def _plainly(func: Any, args: Any, kwargs: dict[str, Any], x: Inputs, _: Uses) -> Tensor:
    args = whole(x), *args
    faster = kernel(func, args, kwargs)
    result: Tensor = faster(args[0]) if faster else func(*args, **kwargs)
    return result


def _dropout(kwargs: dict[str, Any], x: Inputs, uses: Uses) -> Tensor:
    x = whole(x)
    if uses.work.seeds is None:
        return F.dropout(x, **kwargs)
    mask = uses.mask(tuple(x.shape[2:]), kwargs["p"], x.dtype)
    return x.mul_(mask) if kwargs["inplace"] else x * mask


class _Tracer(TorchFunctionMode):
    def __init__(self, route: Batched, row: Tensor) -> None:
        super().__init__()
        self.route, self.latest = route, row
        self.links: list[Link] = []
        self.broken = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func not in _QUESTIONS and not self.broken:
            try:
                self._follow(func, args, kwargs, result)
            except _NoChain:
                self.broken = True
            self.latest = result
        return result

    def _follow(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        x, rest = self.latest, args[1:]
        if not (args and args[0] is x and isinstance(result, Tensor) and torch.is_grad_enabled()):
            raise _NoChain
        if (result.dtype, result.device) != (x.dtype, x.device):
            raise _NoChain
        tensors = [value for value in (*rest, *kwargs.values()) if isinstance(value, Tensor)]
        vector = x.shape[-1:] == (x.numel(),)
        if func is F.linear or func in _NORMS:
            if not vector or (func in _NORMS and len(rest[0]) > 1):
                raise _NoChain
            self.links.append(self._layer(func, args, kwargs, tensors))
        elif tensors:
            raise _NoChain
        elif func in _ELEMENTWISE:
            self._add(partial(_plainly, func, rest, kwargs), in_place=result is x)
        elif func is F.dropout:
            if kwargs["training"] and kwargs["p"]:
                self._add(partial(_dropout, kwargs), kwargs["inplace"])
        elif func in _SOFTMAXES and vector and kwargs.get("dim", *rest[:1]) in (-1, x.ndim - 1):
            self.links.append(partial(_plainly, func, (-1,), {}))
        elif func not in _RESHAPES:
            raise _NoChain

    def _add(self, link: Link, in_place: bool) -> None:
        if in_place and not self.links:  # The rows may be the block's own.
            self.links.append(partial(_plainly, torch.clone, (), {}))
        self.links.append(link)

    def _layer(self, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Link:
        if not all(isinstance(tensor, nn.Parameter) for tensor in tensors):
            raise _NoChain
        layer = RULES[func](*args, **kwargs)
        if layer is not None and self.route.layout.name_of(layer.weight):
            given = (lambda x: x) if func is F.linear else whole
            return lambda x, uses: layer.apply(given(x), uses.site(layer))
        if any(tensor.requires_grad for tensor in tensors) or (func is F.linear and not layer):
            raise _NoChain
        return partial(_plainly, func, args[1:], kwargs)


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

    @torch.enable_grad()
    def trace(self) -> Chain | None:
        if self._broken or len(self.ruled) < len(self.layout.slices):
            return None
        tracer = _Tracer(self, self.row.clone())
        with contextlib.suppress(Exception):  # Which vmap will meet again, if it is real.
            with tracer:
                result = self.layout.call(self.module, {}, tracer.latest)
            if result is tracer.latest and not tracer.broken:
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
        x = x.flatten(2) if isinstance(x, Tensor) else x
        for link in chain.links:
            x = link(x, uses)
        return whole(x).view(*x.shape[:2], *chain.outputs), uses, {}

"""Faster ways to do what some of torch's functions without parameters do on a CPU."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedgd import loops
from fedgd.loops.windows import Window, along

LARGE = 1 << 16
"""For tanh on fewer numbers than this, the detour costs more than it saves."""
FEW_CHANNELS = 4
MAX_POOLS = {getattr(F, f"max_pool{axes}d"): axes for axes in (1, 2, 3)}
POOLS = MAX_POOLS | {getattr(F, f"avg_pool{axes}d"): axes for axes in (1, 2, 3)}
"""And how many axes each pools."""
_COVERED = {*POOLS, torch.tanh, Tensor.tanh}

Kernel = Callable[[Tensor], Tensor]


def _window(
    axes: int,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Window | None:
    if any(along(axes, padding)) or ceil_mode:
        return None
    return Window(*(along(axes, term) for term in (kernel_size, stride or kernel_size, dilation)))


def _avg_window(
    axes: int,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Window | None:
    return None if divisor_override else _window(axes, kernel_size, stride, padding, 1, ceil_mode)


def window_of(func: Any, args: Any, kwargs: dict[str, Any]) -> Window | None:
    """Of this call of a pooling, if a compiled loop can take it."""
    x, axes = args[0], POOLS[func]
    if x.ndim != axes + 2 or x.shape[1] < FEW_CHANNELS or not loops.can_take(x):
        return None
    return (_window if func in MAX_POOLS else _avg_window)(axes, *args[1:], **kwargs)


def _pooling(func: Any, args: Any, kwargs: dict[str, Any]) -> Kernel | None:
    window, axes = window_of(func, args, kwargs), POOLS[func]

    def by_loop(x: Tensor) -> Tensor:
        from fedgd.loops.pooling import pool

        assert window is not None
        images = x.flatten(0, -axes - 2).movedim(1, -1)
        result = pool(images, window, func not in MAX_POOLS).movedim(-1, 1)
        return result.view(*x.shape[:-axes], *result.shape[2:])

    def by_torch(x: Tensor) -> Tensor:
        result: Tensor = func(x.flatten(0, -4), *args[1:], **kwargs)
        if result.requires_grad:  # The derivative is several times faster on channels last.
            result.register_hook(lambda g: g.contiguous(memory_format=torch.channels_last))
        return result.view(*x.shape[:-2], *result.shape[-2:])

    # The loop's result has its channels last, so the input must too.
    if window and args[0].stride(1) == 1:
        return by_loop
    return by_torch if (func, args[0].ndim) == (F.max_pool2d, 4) else None


def kernel(func: Any, args: Any, kwargs: dict[str, Any], copies: int = 1) -> Kernel | None:
    """A stand-in for this call, as a function of `args[0]` or of `copies` of it, stacked."""
    if func not in _COVERED or not args or "out" in kwargs or not loops.can_take(args[0]):
        return None
    if func in POOLS:  # It may change the layout, so it takes one way whatever the size.
        return _pooling(func, args, kwargs)
    if args[0].numel() * copies < LARGE:
        return None
    from fedgd.loops.tanh import Tanh

    tanh: Kernel = Tanh.apply
    return tanh

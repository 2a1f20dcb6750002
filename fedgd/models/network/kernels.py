"""Faster ways to do what some of torch's functions without parameters do on a CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedgd import loops
from fedgd.loops.windows import Window, along

LARGE = 1 << 16
"""For tanh on fewer numbers than this, the detour costs more than it saves."""
FEW_CHANNELS = 4

Kernel = Callable[[Tensor], Tensor]


def _pooling(axes: int, input: Tensor, terms: tuple[Any, ...], averaging: bool) -> Kernel | None:
    """`terms` are the window's size, stride and dilation."""
    if input.ndim != axes + 2 or input.shape[1] < FEW_CHANNELS or input.stride(1) != 1:
        return None  # The result has its channels last, so the input must too.
    from fedgd.loops.pooling import pool

    window = Window(*(along(axes, term) for term in terms))

    def pooled(x: Tensor) -> Tensor:
        result = pool(x.flatten(0, -axes - 2).movedim(1, -1), window, averaging).movedim(-1, 1)
        return result.view(*x.shape[:-axes], *result.shape[2:])

    return pooled


def _max_pool(
    axes: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Kernel | None:
    def by_torch(x: Tensor) -> Tensor:
        images = x.flatten(0, -4)
        result: Tensor = F.max_pool2d(images, kernel_size, stride, padding, dilation, ceil_mode)
        if result.requires_grad:  # The derivative is several times faster on channels last.
            result.register_hook(lambda g: g.contiguous(memory_format=torch.channels_last))
        return result.view(*x.shape[:-2], *result.shape[-2:])

    inside = not any(along(axes, padding)) and not ceil_mode
    terms = kernel_size, stride or kernel_size, dilation
    by_loop = _pooling(axes, input, terms, False) if inside else None
    return by_loop or (by_torch if (axes, input.ndim) == (2, 4) else None)


def _avg_pool(
    axes: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Kernel | None:
    if any(along(axes, padding)) or ceil_mode or divisor_override:
        return None
    return _pooling(axes, input, (kernel_size, stride or kernel_size, 1), True)


def _tanh(input: Tensor) -> Kernel:
    from fedgd.loops.tanh import Tanh

    kernel: Kernel = Tanh.apply
    return kernel


_KERNELS: dict[Any, Callable[..., Kernel | None]] = {
    **{getattr(F, f"max_pool{axes}d"): partial(_max_pool, axes) for axes in (1, 2, 3)},
    **{getattr(F, f"avg_pool{axes}d"): partial(_avg_pool, axes) for axes in (1, 2, 3)},
    torch.tanh: _tanh,
    Tensor.tanh: _tanh,
}


def kernel(func: Any, args: Any, kwargs: dict[str, Any], copies: int = 1) -> Kernel | None:
    """A stand-in for this call, as a function of `args[0]` or of `copies` of it, stacked."""
    if func not in _KERNELS or not args or "out" in kwargs:
        return None
    # Pooling may change the layout, so it takes one way whatever the size, the survey's rows too.
    small = _KERNELS[func] is _tanh and args[0].numel() * copies < LARGE
    return _KERNELS[func](*args, **kwargs) if not small and loops.can_take(args[0]) else None

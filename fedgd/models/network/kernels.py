"""Faster ways to do what some of torch's functions without parameters do on a CPU."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedgd.models import loops
from fedgd.models.windows import Window, along

LARGE = 1 << 16
"""On fewer numbers than this, the detour costs more than it saves."""
FEW_CHANNELS = 4

Kernel = Callable[[Tensor], Tensor]


def _max_pool(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Kernel | None:
    from fedgd.models.loops.pooling import max_pool

    window = Window(*(along(2, value) for value in (kernel_size, stride or kernel_size, dilation)))

    def by_loop(x: Tensor) -> Tensor:
        result = max_pool(x.flatten(0, -4).movedim(1, -1), window).movedim(-1, 1)
        return result.view(*x.shape[:-2], *result.shape[-2:])

    def by_torch(x: Tensor) -> Tensor:
        images = x.flatten(0, -4)
        result: Tensor = F.max_pool2d(images, kernel_size, stride, padding, dilation, ceil_mode)
        if result.requires_grad:  # The derivative is several times faster on channels last.
            result.register_hook(lambda g: g.contiguous(memory_format=torch.channels_last))
        return result.view(*x.shape[:-2], *result.shape[-2:])

    if input.ndim != 4:
        return None
    inside = not any(along(2, padding)) and not ceil_mode
    return by_loop if inside and input.shape[1] >= FEW_CHANNELS else by_torch


def _tanh(input: Tensor) -> Kernel:
    from fedgd.models.loops.tanh import Tanh

    return Tanh.apply


_KERNELS: dict[Any, Callable[..., Kernel | None]] = {
    F.max_pool2d: _max_pool,
    torch.tanh: _tanh,
    Tensor.tanh: _tanh,
}


def kernel(func: Any, args: Any, kwargs: dict[str, Any], copies: int = 1) -> Kernel | None:
    """A stand-in for this call, as a function of `args[0]` or of `copies` of it, stacked."""
    if func not in _KERNELS or not args or "out" in kwargs:
        return None
    worth = args[0].numel() * copies >= LARGE and loops.can_take(args[0])
    return _KERNELS[func](*args, **kwargs) if worth else None

"""Faster ways to do what some of torch's functions without parameters do on a CPU."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

LARGE = 1 << 16
"""On fewer numbers than this, the detour costs more than it saves."""


def _max_pool(images: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Its derivative is several times faster on a gradient that is channels-last too."""
    result: Tensor = F.max_pool2d(images.flatten(0, -4), *args, **kwargs)
    if result.requires_grad:
        result.register_hook(lambda g: g.contiguous(memory_format=torch.channels_last))
    return result.view(*images.shape[:-2], *result.shape[-2:])


class _Tanh(torch.autograd.Function):
    """2σ(2x) − 1 takes under half the time of torch's tanh, and is within 2e-7 of it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = (x * 2).sigmoid_().mul_(2).sub_(1)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Tensor:
        result: Tensor = torch.ops.aten.tanh_backward(g, *ctx.saved_tensors)
        return result


def kernel(func: Any, args: Any, copies: int = 1) -> Callable[..., Tensor] | None:
    """A stand-in for `func(*args)`, if it is worth one. It also takes `copies` inputs, stacked."""
    if func not in (F.max_pool2d, torch.tanh, Tensor.tanh) or not args:
        return None
    if not args[0].is_cpu or args[0].numel() * copies < LARGE:
        return None
    if func is F.max_pool2d:
        return _max_pool if args[0].ndim == 4 else None
    return _Tanh.apply if args[0].dtype in (torch.float32, torch.float64) else None

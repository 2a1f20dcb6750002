"""Faster ways to do what some of torch's functions without parameters do on a CPU."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

LARGE = 1 << 16
"""On fewer numbers than this, the detour costs more than it saves."""
_VECTOR = 16
"""torch's elementwise loops use vector instructions on at least this many adjacent numbers."""

Kernel = Callable[[Tensor], Tensor]


def _pairs(x: Tensor, axis: int, stride: int) -> tuple[Tensor, ...]:
    """The first and the second of each window of two."""
    return x.unfold(axis, 2, stride).unbind(-1)


class _PoolPairs(torch.autograd.Function):
    """The maximum of 2×2 windows of [images, height, width, channels], one axis after the other.

    Unlike torch's, it writes no table of indices. As there, a tie goes to the first in the row.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, stride: int) -> Tensor:
        across = torch.maximum(*_pairs(x, 2, stride))
        ctx.stride = stride
        ctx.save_for_backward(x, across)
        return torch.maximum(*_pairs(across, 1, stride))

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None]:
        g, stride = g.contiguous(), ctx.stride
        for axis, x in zip((1, 2), reversed(ctx.saved_tensors), strict=True):
            # As floats, because torch compares into booleans several times more slowly.
            won = torch.lt(*_pairs(x, axis, stride), out=torch.empty_like(g))
            spread, covered = x.new_empty(x.shape), g.shape[axis] * stride
            spread.narrow(axis, covered, x.shape[axis] - covered).zero_()
            first, second = _pairs(spread, axis, stride)
            torch.addcmul(g, g, won, value=-1, out=first)
            if stride == 1:
                second.addcmul_(g, won)
            else:
                torch.mul(g, won, out=second)
            g = spread
        return g, None


def _max_pool(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Kernel | None:
    size, step, margin, gap = (
        set(value) if isinstance(value, Iterable) else {value}
        for value in (kernel_size, stride or kernel_size, padding, dilation)
    )
    plain = (size, margin, gap, ceil_mode) == ({2}, {0}, {1}, False)

    def in_pairs(x: Tensor) -> Tensor:
        images = x.flatten(0, -4).movedim(1, -1)
        result: Tensor = _PoolPairs.apply(images, *step).movedim(-1, 1)  # type: ignore[no-untyped-call]
        return result.view(*x.shape[:-2], *result.shape[-2:])

    def by_torch(x: Tensor) -> Tensor:
        images = x.flatten(0, -4)
        result: Tensor = F.max_pool2d(images, kernel_size, stride, padding, dilation, ceil_mode)
        if result.requires_grad:  # The derivative is several times faster on channels last.
            result.register_hook(lambda g: g.contiguous(memory_format=torch.channels_last))
        return result.view(*x.shape[:-2], *result.shape[-2:])

    if input.ndim != 4:
        return None
    adjacent = step == {1} or (step == {2} and input.shape[1] >= _VECTOR)
    return in_pairs if plain and adjacent and input.stride(1) == 1 else by_torch


class _Tanh(torch.autograd.Function):
    """2σ(2x) − 1 takes under half the time of torch's tanh, and is within 2e-7 of it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = (x + x).sigmoid_()
        ctx.save_for_backward(torch.add(x.new_full((), -1), y, alpha=2, out=y))
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Tensor:
        result: Tensor = torch.ops.aten.tanh_backward(g, *ctx.saved_tensors)
        return result


def _tanh(input: Tensor) -> Kernel:
    return _Tanh.apply


_KERNELS: dict[Any, Callable[..., Kernel | None]] = {
    F.max_pool2d: _max_pool,
    torch.tanh: _tanh,
    Tensor.tanh: _tanh,
}


def kernel(func: Any, args: Any, kwargs: dict[str, Any], copies: int = 1) -> Kernel | None:
    """A stand-in for this call, as a function of `args[0]` or of `copies` of it, stacked."""
    if func not in _KERNELS or not args or "out" in kwargs:
        return None
    x = args[0]
    worth = x.is_cpu and x.dtype in (torch.float32, torch.float64) and x.numel() * copies >= LARGE
    return _KERNELS[func](*args, **kwargs) if worth else None

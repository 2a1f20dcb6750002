"""All the private torch API that fedgd uses. The tests of the fast rules fail if it moves."""

from collections.abc import Callable

import torch
from torch import Tensor


def for_all(x: Tensor, sizes: tuple[int, ...], function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `function` to the whole of x, as [*sizes, *x.shape], inside nested vmaps of `sizes`.

    The public way, an autograd.Function with a `vmap` method, costs ten times as much.
    """
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    core = torch._C._functorch
    levels = range(1, len(sizes) + 1)
    if core.current_level() != len(sizes):
        raise NotImplementedError("the module uses torch.func itself")
    for level in reversed(levels):
        x = core._remove_batch_dim(x, level, sizes[level - 1], 0)
    with temporarily_clear_interpreter_stack():
        result = function(x)
    for level in levels:
        result = core._add_batch_dim(result, 0, level)
    return result


def writes(x: Tensor) -> int:
    """How often anything has written into x or a view of it, even the same values."""
    return x._version


def was_written(x: Tensor) -> bool:
    return writes(x) > 0


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks)


def has_hooks(layer: torch.nn.Module) -> bool:
    """Of its own, or of all modules."""
    forward = layer._forward_hooks or layer._forward_pre_hooks
    backward = layer._backward_hooks or layer._backward_pre_hooks
    return bool(forward or backward or torch.nn.modules.module._has_any_global_hook())


def onednn_product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right for two matrices of float32, by oneDNN in place of the BLAS."""
    # It falls back to a very slow loop for a right side with gaps.
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left, weight, None, "none", [], "")
    return result


def onednn_packed(right: Tensor, rows: int) -> Callable[[Tensor], Tensor]:
    """The same for any left side of so many rows, with the right side laid out only once."""
    weight = torch.ops.mkldnn._reorder_linear_weight(right.T.contiguous(), rows)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda left: linear(left, weight, None, "none", [], "")

"""A dense layer's two products: by the compiled loop where that is faster, or by the libraries."""

from typing import Any

import torch
from torch import Tensor

from fedgd import loops
from fedgd.models.picked import Inputs, Picked, whole
from fedgd.models.products import NARROW, product

# The loops' tiles are made for these registers.
LOOP_KEEPS_UP = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
NUMBERS = 1 << 18
"""With fewer on both sides of a layer, the loop would not earn back Numba's start."""
ROWS_FOR_A_CORE = 128
"""Each core lays out the whole matrix for itself, which so many rows pay for."""
LONG_ROW = 64
"""Shorter rows are gathered about as fast as they are read."""


def _suits_the_loop(like: Tensor, stacks: int, rows: int, width: int) -> bool:
    enough = rows * min(stacks, cores := torch.get_num_threads()) >= ROWS_FOR_A_CORE * cores
    return LOOP_KEEPS_UP and enough and stacks * rows * width >= NUMBERS and loops.can_take(like)


def worth_reading_in_place(rows: Inputs) -> bool:
    """Or else they are to be gathered, once."""
    if isinstance(rows, Tensor) or rows.shape[-1] < LONG_ROW or not rows.table.is_contiguous():
        return False
    return _suits_the_loop(rows.table, len(rows), rows.shape[1:-1].numel(), rows.shape[-1])


def _operand(x: Inputs, outputs: int) -> Any:
    """x for the loop, or None."""
    stacks, rows, width = x.shape
    if not rows * width * outputs:
        return None
    if isinstance(x, Tensor) and not _suits_the_loop(x, stacks, rows, max(width, outputs)):
        return None
    from fedgd.loops.multiplying import Axis, Operand, evenly, plain

    if isinstance(x, Picked):
        starts = Axis(x.index.reshape(-1) * width, stacks * rows, 0)
        return Operand(x.table, starts, evenly(width), stacks, rows, scattered=True)
    return plain(x.contiguous())


def _is_narrow(inputs: int, outputs: int) -> bool:
    return outputs < NARROW and inputs >= LONG_ROW


def affine(x: Inputs, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """x[stacks, rows, inputs] @ matrix[stacks, inputs, outputs] + bias[stacks, outputs]"""
    if operand := _operand(x, matrix.shape[2]):
        from fedgd.loops import multiplying, narrow

        times = narrow.times if _is_narrow(*matrix.shape[1:]) else multiplying.times
        return times(operand, matrix, bias)
    result = product(whole(x), matrix).contiguous()
    return result if bias is None else result.add_(bias[:, None])


def outer_sums(
    a: Inputs,
    g: Tensor,
    weights: Tensor | None,
    onto: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """gᵀa as [stacks, outputs, inputs], or added `onto` that. Rows weigh weights[stacks, rows].

    The sum of g's rows is added to bias[stacks, outputs].
    """
    (stacks, rows, inputs), outputs = a.shape, g.shape[2]
    # Cores that share a stack each sum into a matrix of their own. Those may not outgrow the rows.
    copies = -(-torch.get_num_threads() // stacks)
    fits = copies == 1 or copies * inputs * outputs <= rows * (inputs + outputs)
    operand = _operand(a, outputs) if fits else None
    if operand and not _is_narrow(inputs, outputs):
        from fedgd.loops.multiplying import plain, summed
        from fedgd.loops.turning import turned

        parts, biases = summed(operand, plain(g.contiguous()), weights)
        if bias is not None:
            bias += biases.sum(1)
        return turned(parts, onto)
    g = g if weights is None else g * weights[..., None]
    if bias is not None:
        bias += g.sum(1)
    if operand:
        from fedgd.loops import narrow

        sums = narrow.summed(operand, g.contiguous())
    elif onto is not None and len(onto) > 1 and onto.is_contiguous():
        return onto.baddbmm_(g.mT, whole(a))
    else:
        sums = product(g.mT, whole(a))
    return sums if onto is None else onto.add_(sums)

"""Matrix products, turned the way that the BLAS is fast."""

import torch
from torch import Tensor

ROWS_FOR_A_CORE = 16


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right, for stacks of equal depth. The result may be a transposed view."""
    columns = right.shape[-1]
    # So few columns leave vector registers half empty: the transpose is several times faster.
    if columns < min(32, left.shape[-2]) and columns != 16:
        return product(right.mT, left.mT).mT
    if left.shape[:-2].numel() == right.shape[:-2].numel() == 1:
        single = left.reshape(left.shape[-2:]) @ right.reshape(right.shape[-2:])
        return single.view(*left.shape[:-1], -1)
    return left @ right


def by_core(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """A stack of one product as a stack of one for each core, if left's rows divide so.

    Each core then keeps the same rows through the elementwise steps between two products.
    Moving them from one core's cache to another's takes as long as a small product does.
    """
    cores, (depth, rows, _) = torch.get_num_threads(), left.shape
    if depth > 1 or rows % cores or rows < ROWS_FOR_A_CORE * cores or not left.is_cpu:
        return left, right
    return left.reshape(cores, rows // cores, -1), right.expand(cores, -1, -1)

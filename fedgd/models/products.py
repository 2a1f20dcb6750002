"""Matrix products, turned the way that the BLAS is fast."""

from torch import Tensor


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

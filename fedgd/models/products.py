"""Matrix products, each arranged the way that the libraries are fast.

The way depends on the shapes and the processor, and never on a timing: a seed must fix the result.
"""

import torch
from torch import Tensor

from fedgd.models.internals import onednn_product

ROWS_FOR_A_CORE = 16
TERMS_FOR_A_CORE = 256
SMALL = 1 << 20
"""With fewer multiplications than this, arranging a product takes longer than it saves."""
NARROW = 16
"""Fewer columns than this leave MKL's vector registers partly empty."""
LONG, LARGE = 1 << 13, 1 << 20
"""From this many narrow rows on, or this many numbers, oneDNN gains more than its call costs."""


def _onednn_is_faster() -> bool:
    """MKL does not use AVX-512 on AMD's processors, and oneDNN does."""
    cpu = torch.cpu.get_capabilities()
    return bool(cpu.get("avx512_f")) and "AMD" in cpu.get("cpu_name", "")


HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
PREFERS_ONEDNN = _onednn_is_faster()


def worth_packing(right: Tensor, rows: int) -> bool:
    """For oneDNN, if many left sides of so many rows are to be multiplied by it."""
    suits = HAS_ONEDNN and PREFERS_ONEDNN and right.is_cpu and right.dtype == torch.float32
    return suits and rows >= NARROW and rows * right.numel() >= SMALL


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right, for stacks of equal depth. The result may be a transposed view."""
    *depth, rows, terms = left.shape
    columns = right.shape[-1]
    if left.numel() == rows * terms and left.is_cpu and rows * terms * columns >= SMALL:
        single = _single(left.reshape(rows, terms), right.reshape(terms, columns))
        return single.view(*depth, rows, columns)
    return _stacked(left, right)


def _stacked(left: Tensor, right: Tensor) -> Tensor:
    rows, columns = left.shape[-2], right.shape[-1]
    times = torch.bmm if left.ndim == 3 else torch.matmul  # The second makes a dozen calls.
    if columns < 2 * NARROW and columns != NARROW and (rows > columns or rows == NARROW):
        return times(right.mT, left.mT).mT
    return times(left, right)


def _single(left: Tensor, right: Tensor) -> Tensor:
    """Each core takes the same stretch of the batch that it has in the elementwise steps.

    Left to itself, MKL shares a product out in a way that moves the batch between their caches.
    """
    (rows, terms), columns, cores = left.shape, right.shape[1], torch.get_num_threads()
    if HAS_ONEDNN and left.dtype == torch.float32:
        narrow = columns < NARROW and rows >= LONG
        slim = 4 * columns <= terms and rows * terms >= LARGE
        if (narrow or slim) and rows >= terms and left.is_contiguous():
            # As a 1×1 convolution, which oneDNN does without first copying the rows as MKL does.
            image = left.view(1, rows, 1, terms).permute(0, 3, 1, 2)
            return torch.conv2d(image, right.T[..., None, None])[0, :, :, 0].T
        if PREFERS_ONEDNN and rows > 1:
            return onednn_product(left, right)
    if terms >= max(rows, columns, TERMS_FOR_A_CORE * cores):
        if rest := terms % cores:
            return _single(left[:, rest:], right[rest:]).addmm_(left[:, :rest], right[:rest])
        lefts, rights = left.view(rows, cores, -1).transpose(0, 1), right.view(cores, -1, columns)
        if 2 * NARROW <= rows <= columns / 4:
            return (rights.mT @ lefts.mT).sum(0).T
        return _stacked(lefts, rights).sum(0)
    if columns >= NARROW:
        return torch.bmm(*by_core(left[None], right[None])).view(rows, columns)
    if rows > cores and (rest := rows % cores):
        return torch.cat([left[:rest] @ right, _single(left[rest:], right)])
    return _stacked(*by_core(left[None], right[None])).reshape(rows, columns)


def by_core(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """A stack of one product as a stack of one for each core, if left's rows divide so."""
    cores, (depth, rows, _) = torch.get_num_threads(), left.shape
    if depth > 1 or rows % cores or rows < ROWS_FOR_A_CORE * cores or not left.is_cpu:
        return left, right
    return left.reshape(cores, rows // cores, -1), right.expand(cores, -1, -1)

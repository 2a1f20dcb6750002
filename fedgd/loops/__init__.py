"""Loops that Numba compiles for the CPU, where torch's operators would need many passes.

Import its modules only when they are needed: Numba takes half a second to start.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor

_ALLOWED = os.environ.get("NUMBA_DISABLE_JIT", "0") == "0"

WIDE = torch.backends.cpu.get_cpu_capability() == "AVX512"
"""Whether one register holds all the lanes."""

MAY_SKIP_ZEROS = ContextVar("may_skip_zeros", default=False)


@contextmanager
def skipping_zeros() -> Iterator[None]:
    """A product's time then tells of the data, so this is for simulations only."""
    before = MAY_SKIP_ZEROS.set(True)
    try:
        yield
    finally:
        MAY_SKIP_ZEROS.reset(before)


@cache
def openmp() -> Any:
    """The OpenMP runtime that holds torch's threads, if it has GNU's interface, as on Linux."""
    library = ctypes.CDLL(torch._C.__file__)  # Names are also sought in what it links to.
    return library if hasattr(library, "GOMP_parallel") else None


def can_run() -> bool:
    return _ALLOWED and openmp() is not None


def can_take(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and can_run()

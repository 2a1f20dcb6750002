"""Loops that Numba compiles for the CPU, where torch's operators would need many passes.

Import its modules only when they are needed: Numba takes half a second to start.
"""

import os

import torch
from torch import Tensor

from fedgd.models.internals import openmp

_ALLOWED = os.environ.get("NUMBA_DISABLE_JIT", "0") == "0"


def can_take(x: Tensor) -> bool:
    return _ALLOWED and x.is_cpu and x.dtype == torch.float32 and openmp() is not None

"""Float32 with all its bits, whatever the rest of the process has chosen."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_BACKENDS: Any = torch.backends
_OPERATIONS = {
    "cpu": (_BACKENDS.mkldnn.matmul, _BACKENDS.mkldnn.conv),
    "cuda": (_BACKENDS.cuda.matmul, _BACKENDS.cudnn.conv, _BACKENDS.cudnn.rnn),
}


def _restore(operation: Any, chosen: str) -> None:
    """An operation set to "none" follows its backend's setting, and reads as that."""
    operation.fp32_precision = "none"
    if operation.fp32_precision != chosen:
        operation.fp32_precision = chosen


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """A norm allows for float32's rounding. In TF32 or bfloat16, a long gradient could pass."""
    with ExitStack() as undo:
        for operation in _OPERATIONS[device.type]:
            if (chosen := operation.fp32_precision) not in ("none", "ieee"):
                undo.callback(_restore, operation, chosen)
                operation.fp32_precision = "ieee"
        if torch.is_autocast_enabled(device.type):
            undo.enter_context(torch.autocast(device.type, enabled=False))
        yield

"""Float32 with all its bits, whatever the rest of the process has chosen."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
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
def _overriding(kind: str, reduced: list[Any]) -> Iterator[None]:
    with ExitStack() as undo, torch.autocast(kind, enabled=False):
        for operation in reduced:
            undo.callback(_restore, operation, operation.fp32_precision)
            operation.fp32_precision = "ieee"
        yield


def full_precision(device: torch.device) -> AbstractContextManager[None]:
    """A norm allows for float32's rounding. In TF32 or bfloat16, a long gradient could pass."""
    kind = device.type
    reduced = [each for each in _OPERATIONS[kind] if each.fp32_precision not in ("none", "ieee")]
    if reduced or torch.is_autocast_enabled(kind):
        return _overriding(kind, reduced)
    return nullcontext()

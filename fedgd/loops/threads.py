"""Compiling a loop, and running it on torch's own threads.

Numba's threads would be a second pool, and would share the cores with torch's, which spin while
they wait. A loop takes a NamedTuple of numbers, tensors and further NamedTuples. It sees a tensor
as a bare pointer, so nothing checks its indices.
"""

import ctypes
import struct
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numba
import torch
from llvmlite import binding
from numba import types
from torch import Tensor

from fedgd.loops import WIDE, openmp

_KINDS = {
    torch.float32: types.CPointer(types.float32),
    torch.float64: types.CPointer(types.float64),
    torch.int64: types.CPointer(types.int64),
    int: types.int64,
    bool: types.int64,
    float: types.float64,
}
_SOURCES = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))
"""Part of a loop's name in Numba's cache, which notices changes to the loop's own file only."""
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract"}}

helper: Callable[[Callable[..., Any]], Any] = numba.njit(forceinline=True, **_OPTIONS)
"""Marks a function that loops call."""


def _of_openmp(name: str) -> Any:
    binding.add_symbol(name, ctypes.cast(getattr(openmp(), name), ctypes.c_void_p).value)
    return types.ExternalFunction(name, types.int32())


_thread, _threads = _of_openmp("omp_get_thread_num"), _of_openmp("omp_get_num_threads")


@helper
def share(count: int) -> range:
    """This thread's stretch of so many tasks."""
    return range(count * _thread() // _threads(), count * (_thread() + 1) // _threads())


def _flatten(job: tuple[Any, ...], kinds: list[Any], numbers: list[Any]) -> None:
    for value in job:
        if (kind := type(value)) in _KINDS:
            kinds.append(kind)
            numbers.append(value)
        elif isinstance(value, tuple):
            _flatten(value, kinds, numbers)
        else:
            assert value.is_cpu
            assert value.is_contiguous()
            kinds.append(value.dtype)
            numbers.append(value.data_ptr())


def _type(value: Any) -> Any:
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([_type(part) for part in value], type(value))
    return _KINDS[value.dtype if isinstance(value, Tensor) else type(value)]


def _compile(loop: Callable[[Any], None], job: tuple[Any, ...]) -> Any:
    make = partial(numba.cfunc, types.void(types.CPointer(_type(job))), **_OPTIONS)
    loop.__qualname__ = f"{loop.__name__}_{_SOURCES}_{WIDE}"
    try:
        return make(cache=True)(loop)
    except Exception:  # The cache cannot be written, or is damaged.
        return make()(loop)


_compiled: dict[object, Any] = {}


def run(loop: Callable[[Any], None], job: tuple[Any, ...]) -> None:
    """Every thread calls `loop([job])`."""
    kinds: list[Any] = []
    numbers: list[Any] = []
    _flatten(job, kinds, numbers)
    if (found := _compiled.get(key := (loop, *kinds))) is None:
        layout = struct.Struct("".join("d" if kind is float else "q" for kind in kinds))
        function = _compile(loop, job)
        found = _compiled[key] = ctypes.c_void_p(function.address), layout, function
    openmp().GOMP_parallel(found[0], found[1].pack(*numbers), torch.get_num_threads(), 0)

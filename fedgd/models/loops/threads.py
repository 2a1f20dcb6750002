"""Compiling a loop, and running it on torch's own threads.

Numba's threads would be a second pool, and would share the cores with torch's, which spin while
they wait. A loop takes a NamedTuple of numbers, tensors and further NamedTuples. It sees a tensor
as a bare pointer, so nothing checks its indices.
"""

import ctypes
import struct
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numba
import torch
from llvmlite import binding
from numba import types
from torch import Tensor

from fedgd.models.internals import openmp

_KINDS = {
    torch.float32: types.CPointer(types.float32),
    torch.int64: types.CPointer(types.int64),
    int: types.int64,
    bool: types.int64,
    float: types.float64,
}
_SOURCES = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))
"""Part of a loop's name in Numba's cache, which notices changes to the loop's own file only."""
_OPTIONS: dict[str, Any] = {"error_model": "numpy"}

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


def _leaves(values: tuple[Any, ...]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple):
            yield from _leaves(value)
        else:
            yield value


def _kind(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return type(leaf)
    assert leaf.is_cpu
    assert leaf.is_contiguous()
    return leaf.dtype


def _type(value: Any) -> Any:
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([_type(part) for part in value], type(value))
    return _KINDS[_kind(value)]


def _compile(loop: Callable[[Any], None], job: tuple[Any, ...]) -> Any:
    make = partial(numba.cfunc, types.void(types.CPointer(_type(job))), **_OPTIONS)
    loop.__qualname__ = f"{loop.__name__}_{_SOURCES}"
    try:
        return make(cache=True)(loop)
    except Exception:  # The cache cannot be written, or is damaged.
        return make()(loop)


_compiled: dict[object, Any] = {}


def run(loop: Callable[[Any], None], job: tuple[Any, ...]) -> None:
    """Every thread calls `loop([job])`."""
    leaves = list(_leaves(job))
    kinds = tuple(map(_kind, leaves))
    if (loop, kinds) not in _compiled:
        layout = struct.Struct("".join("d" if kind is float else "q" for kind in kinds))
        _compiled[loop, kinds] = _compile(loop, job), layout
    function, layout = _compiled[loop, kinds]
    packed = layout.pack(*(v.data_ptr() if isinstance(v, Tensor) else v for v in leaves))
    openmp().GOMP_parallel(ctypes.c_void_p(function.address), packed, torch.get_num_threads(), 0)

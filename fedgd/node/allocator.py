"""Keeping the memory that one chunk frees for the next."""

import ctypes
import platform
from functools import cache

# From glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


@cache
def keep_freed_memory() -> None:
    """glibc hands large freed blocks back, and faulting them in again can double a round's time."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        for megabytes in (32, 256):  # Before version 2.35 it takes only the first.
            mallopt(_MMAP_THRESHOLD, megabytes << 20)
        mallopt(_TRIM_THRESHOLD, 512 << 20)

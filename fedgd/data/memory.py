"""Refusing rows that cannot fit, before the system kills the process for them."""

import os
from pathlib import Path

from fedgd.errors import InputError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def total_memory() -> float:
    """The bytes that this machine, or this container, has."""
    if not hasattr(os, "sysconf"):
        return float("inf")
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    return min(total, int(limit)) if limit.isdigit() else total


def check_memory(size: int, what: str) -> None:
    """A run holds the coded rows about twice, so they may take half of the memory."""
    if 2 * size > (total := total_memory()):
        raise InputError(
            f"{what} need about {2e-9 * size:,.1f} GB, and this machine has {total / 1e9:,.1f} GB"
        )

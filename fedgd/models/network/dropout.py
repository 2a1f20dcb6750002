"""Randomness inside a module, drawn from the run's keys and not from torch's global generator."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

# How many leading axes of the input get draws of their own; None is all of them.
DROPOUTS: dict[Callable[..., Tensor], int | None] = {
    F.dropout: None,
    F.dropout1d: -1,
    F.dropout2d: 2,
    F.dropout3d: -3,
}

_LEVELS = 2**16
# SplitMix64 (Steele, Lea and Flood, 2014), with its constants as signed integers.
_STEP = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))


def masks(seeds: Tensor, call: int, shape: tuple[int, ...], p: float, dtype: torch.dtype) -> Tensor:
    """[*seeds.shape, *shape]: 0 with probability p, else what keeps the mean at 1.

    A record's mask depends on its own seed alone, so the size of a chunk does not change it.
    `call` counts the masks that the record has had.
    """
    entries = math.prod(shape)
    first = call << 32
    counter = torch.arange(first, first + (entries + 3) // 4, device=seeds.device)
    bits = seeds[..., None] + counter * _STEP
    for shift, factor in _ROUNDS:
        bits.bitwise_xor_((bits >> shift).bitwise_and_((1 << 64 - shift) - 1)).mul_(factor)
    kept = round((1 - p) * _LEVELS)
    draws = bits.view(torch.int16)[..., :entries].to(dtype)
    return draws.lt_(kept - _LEVELS // 2).mul_(_LEVELS / max(kept, 1)).view(*seeds.shape, *shape)


class WithoutDropout(TorchFunctionMode):
    """Inside it, a module in training mode drops nothing."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func in DROPOUTS else func(*args, **(kwargs or {}))


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generator that torch's layers draw from, and put its state back afterwards."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield

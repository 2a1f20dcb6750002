"""How the server turns the aggregate g into the direction of its step."""

from collections.abc import Callable

import numpy as np

from fedgd.randomness import Floats

Memory = dict[str, Floats]


def _plain(g: Floats, memory: Memory, decay: float, round: int) -> Floats:
    return g


def _momentum(g: Floats, memory: Memory, decay: float, round: int) -> Floats:
    memory["velocity"] = decay * memory.get("velocity", 0.0) + g
    return memory["velocity"]


def _adam(g: Floats, memory: Memory, decay: float, round: int) -> Floats:
    """With torch's constants: β₂ = 0.999, and 1e-8 under the ratio."""
    memory["mean"] = decay * memory.get("mean", 0.0) + (1 - decay) * g
    memory["square"] = 0.999 * memory.get("square", 0.0) + 0.001 * g * g
    spread = np.sqrt(memory["square"] / (1 - 0.999**round)) + 1e-8
    direction: Floats = memory["mean"] / (1 - decay**round) / spread
    return direction


OPTIMIZERS: dict[str, Callable[[Floats, Memory, float, int], Floats]] = {
    "gd": _plain,
    "momentum": _momentum,
    "adam": _adam,
}

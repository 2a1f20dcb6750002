"""A simulation's clients, dealt out to nodes in blocks."""

from functools import lru_cache
from typing import Any

import numpy as np
from flwr.app import Context
from numpy.typing import NDArray

from fedgd.data.federation import Federation, Rows
from fedgd.node.block import Block
from fedgd.node.client import Host
from fedgd.randomness import Ints, Randomness
from fedgd.rounds.stack import Stack
from fedgd.scenario import Scenario
from fedgd.scenario.files import load_scenario
from fedgd.simulation import prepare


def deal(sizes: Ints, nodes: int) -> list[range]:
    """At most this many runs of clients, none empty, with about equal numbers of rows."""
    ends, blocks, first = sizes.cumsum(), [], 0
    for left in range(min(nodes, len(sizes)), 0, -1):
        before = ends[first - 1] if first else 0
        even = int(np.abs(ends - before - (ends[-1] - before) / left).argmin()) + 1
        stop = min(max(even, first + 1), len(sizes) - left + 1)
        blocks.append(range(first, stop))
        first = stop
    return blocks


def rows_of(federation: Federation, clients: range) -> Rows:
    sizes = federation.facts.sizes
    own = slice(sizes[: clients.start].sum(), sizes[: clients.stop].sum())
    return Rows(federation.train.x[own], federation.train.y[own])


def simulated_scenario(source: str, run_id: int) -> Scenario:
    """What `flwr run` asks for. With no privacy and no seed, Flower's run id is the seed."""
    scenario = load_scenario(source or None)
    if scenario.seed is None and scenario.privacy is None:
        return scenario.model_copy(update={"seed": run_id % 2**48})
    return scenario


def simulated_host(context: Context) -> Host:
    """The block of a node that Flower's simulation has numbered."""
    index, nodes = (int(context.node_config[key]) for key in ("partition-id", "num-partitions"))
    blocks = _blocks(str(context.run_config["scenario"]), context.run_id, nodes)
    return blocks[index] if index < len(blocks) else _Idle()


@lru_cache(maxsize=1)
def _blocks(source: str, run_id: int, nodes: int) -> list[Block]:
    plan, federation = prepare(simulated_scenario(source, run_id))
    return [
        Block(Stack([plan]), rows_of(federation, clients), clients, Randomness(plan.scenario.seed))
        for clients in deal(federation.facts.sizes, nodes)
    ]


class _Idle:
    """A node beyond the number of clients."""

    clients = range(0)

    def answer(self, round: int, w: NDArray[Any], members: Ints | None) -> NDArray[Any]:
        return np.zeros_like(w)

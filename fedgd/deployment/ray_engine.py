"""`--engine ray`: blocks of clients on Flower's Ray engine, here or on the cluster at RAY_ADDRESS.

Each block stays in one actor for the whole run, on the other end of a stream. Flower's own way
would send the rows again with every message, and looks for work only ten times a second.
"""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable
from flwr.serverapp import Grid, ServerApp

from fedgd.data.federation import Federation, Rows
from fedgd.deployment import frames
from fedgd.deployment.partitions import deal, rows_of
from fedgd.deployment.stream import streamed
from fedgd.deployment.stream_node import accept_streams
from fedgd.errors import FedgdError, InputError
from fedgd.node.block import Block
from fedgd.node.client import client_app
from fedgd.randomness import Randomness
from fedgd.rounds import wire
from fedgd.rounds.stack import Stack


@contextlib.contextmanager
def ray_grid(federation: Federation, stack: Stack) -> Iterator[Grid]:
    if find_spec("ray") is None:
        raise InputError("--engine ray needs Ray: pip install 'flwr[simulation]'")
    with _cluster():
        import ray

        resources, actors = _actors(stack.first.scenario.device != "cpu")
        blocks = deal(federation.facts.sizes, actors)
        portable = ray.put(_without_rows(stack))
        shipped = [(clients, ray.put(rows_of(federation, clients))) for clients in blocks]
        limit = wire.reply_bytes(stack.runs * stack.first.model.size)
        with (
            _simulation(_node_app(portable, shipped), len(blocks), resources) as flower,
            streamed(flower, limit, ray.util.get_node_ip_address()) as grid,
        ):
            yield grid


@contextlib.contextmanager
def _cluster() -> Iterator[None]:
    address = os.environ.get("RAY_ADDRESS")
    switches = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
    if not address:
        # Despite its name, this keeps Ray on loopback on every system. Ray takes no credentials.
        switches["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    frames.stop_telemetry()
    with contextlib.ExitStack() as undo:
        undo.enter_context(patch.dict(os.environ, switches))
        import ray

        flower_log = logging.getLogger("flwr")
        undo.callback(flower_log.setLevel, flower_log.level)
        flower_log.setLevel(logging.ERROR)
        undo.callback(ray.shutdown)
        try:
            ray.init(
                address or "local",
                include_dashboard=False,
                ignore_reinit_error=True,
                configure_logging=False,
                log_to_driver=False,
            )
        except ConnectionError as error:
            raise InputError(f"cannot use the Ray cluster at {address}: {error}") from None
        yield


def _actors(on_gpu: bool) -> tuple[dict[str, Any], int]:
    """What one actor takes, and how many can work at once."""
    import ray

    machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    cpus = [int(machine.get("CPU", 0)) for machine in machines]
    # Flower drives its actors from a default thread pool. Past its size, actors get more cores.
    most = min(32, (os.process_cpu_count() or 1) + 4)
    each = 1 if on_gpu else max(1, min(sum(cpus) // most, *filter(None, cpus), sum(cpus)))
    fitting = sum(
        min(count // each, int(machine.get("GPU", 0))) if on_gpu else count // each
        for count, machine in zip(cpus, machines, strict=True)
    )
    if not fitting:
        raise InputError(f"the Ray cluster has no {'GPU' if on_gpu else 'CPU'} to offer")
    return {"num_cpus": each, "num_gpus": float(on_gpu)}, min(fitting, most)


def _without_rows(stack: Stack) -> Stack:
    """A scenario from Python holds its data, and an actor needs only its own block's."""
    data = stack.first.scenario.data.model_copy(update={"source": "", "test": None})
    return Stack(
        [replace(p, scenario=p.scenario.model_copy(update={"data": data})) for p in stack.plans]
    )


def _node_app(stack: Any, shipped: list[tuple[range, Any]]) -> ClientApp:
    """`stack` and the rows are references into Ray's object store."""
    hosted: dict[int, Block] = {}

    def block_of(context: Context) -> Block:
        import ray

        index = int(context.node_config["partition-id"])
        if index not in hosted:
            clients, reference = shipped[index]
            plans, rows = ray.get([stack, reference])
            randomness = Randomness(plans.first.scenario.seed)
            hosted[index] = Block(plans, Rows(rows.x, rows.y.copy()), clients, randomness)
        return hosted[index]

    return accept_streams(client_app(block_of, _openly))


def _openly(request: Message, context: Context, handle: ClientAppCallable) -> Message:
    """A simulated node has no secrets, so its error's text goes to the user."""
    try:
        return handle(request, context)
    except Exception as error:
        reason = wire.printable(f"{type(error).__name__}: {error}")
        return Message(Error(wire.FAILED, reason), reply_to=request)


@contextlib.contextmanager
def _simulation(app: ClientApp, nodes: int, resources: dict[str, Any]) -> Iterator[Grid]:
    """The Grid of Flower's simulation, which runs aside so that Ctrl-C reaches the rounds."""
    from flwr.simulation import run_simulation

    lender, lent, returned = ServerApp(), Future[Any](), threading.Event()

    @lender.main()
    def lend(grid: Grid, context: Context) -> None:
        lent.set_result(grid)
        returned.wait()

    with ThreadPoolExecutor(1) as aside:
        config = {"client_resources": resources}
        engine: Future[Any] = aside.submit(
            run_simulation, lender, app, nodes, backend_config=config
        )
        try:
            wait([engine, lent], return_when=FIRST_COMPLETED)
            if engine.done():
                raise FedgdError(f"Flower's Ray engine did not start: {engine.exception()}")
            yield lent.result()
        finally:
            returned.set()

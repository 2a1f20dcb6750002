"""The Flower Strategy and ServerApp. They see messages and nothing else, on any Grid."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from logging import INFO

import numpy as np
from flwr.app import (
    ArrayRecord,
    ConfigRecord,
    Context,
    Message,
    MessageType,
    MetricRecord,
    RecordDict,
)
from flwr.common import log
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import Strategy

from fedgd.errors import FedgdError
from fedgd.gradient.cohorts import ABSENT
from fedgd.randomness import Ints
from fedgd.rounds import records, wire
from fedgd.rounds.descent import Descent
from fedgd.theory.objective import squares


@dataclass(frozen=True)
class Fault:
    """A reply that was wanted and could not be used, or one that was not wanted."""

    round: int
    clients: range
    reason: str
    lost: bool
    """Whether these clients' part is missing from the round's sum."""
    rounds: int = 1
    """How many rounds in a row it lasted."""


class NoisyDescent(Strategy):
    """Asks the nodes that host a round's cohort for their sums, and takes the step."""

    def __init__(self, descent: Descent) -> None:
        self.descent = descent
        self.hosts: dict[int, range] = {}
        """The clients that each node hosts, in the clients' order."""
        self._hosted, self._wait = 0, descent.stack.first.scenario.deployment.wait
        self.faults: list[Fault] = []
        self.missed = np.zeros(len(descent.stack.first.facts.sizes), np.int64)
        """For each client, the rounds that it was asked for and is missing from."""
        self._latest_fault: dict[range, int] = {}
        self._asked: dict[int, range] = {}
        self._members: Ints | None = None
        self._dtype = descent.stack.first.dtype

    def summary(self) -> None:
        plan = self.descent.stack.first
        log(INFO, "\t└──> %s rounds of step %.3g", plan.rounds, plan.problem.step)

    def iterate(self) -> ArrayRecord:
        return records.arrays(w=wire.pack(self.descent.w.astype(self._dtype)))

    def meet(self, grid: Grid) -> None:
        """Ask new nodes which clients they host, until every client has a node."""
        deadline, clients = time.monotonic() + self._wait, len(self.missed)
        while True:
            if strangers := [node for node in grid.get_node_ids() if node not in self.hosts]:
                self._ask_hosting(grid, strangers)
            if self._hosted >= clients:
                return
            if time.monotonic() > deadline:
                raise FedgdError(
                    f"after deployment.wait = {self._wait:g} s, nodes host {self._hosted} of "
                    f"{clients} clients"
                )
            time.sleep(0.05)

    def _ask_hosting(self, grid: Grid, nodes: list[int]) -> None:
        questions = [Message(RecordDict(), node, MessageType.QUERY) for node in nodes]
        for reply in grid.send_and_receive(questions, timeout=self._wait):
            if reply.has_error():
                raise FedgdError(f"a node cannot start: {wire.printable(reply.error.reason)}")
            self.hosts[reply.metadata.src_node_id] = wire.read_hosting_reply(reply)
        self.hosts = dict(sorted(self.hosts.items(), key=lambda host: host[1].start))
        self._hosted = sum(map(len, self.hosts.values()))

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.meet(grid)  # before the round is charged for, since a Grid may end the run here
        members, messages = self.descent.choose_cohort(), []
        self._asked, self._members = {}, members
        for node, clients in self.hosts.items():
            own = None
            if members is not None:
                # A node learns of its own clients only: the rest of the cohort may be secret.
                hosted = (members >= clients.start) & (members < clients.stop)
                own = np.where(hosted, members, ABSENT)[:, hosted.any(axis=0)]
            if clients and (own is None or own.size):
                content = wire.train_request(server_round, arrays, own)
                messages.append(records.request(content, node))
                self._asked[node] = clients
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        sums, reasons = {}, {}
        for reply in replies:
            node = reply.metadata.src_node_id
            if node not in self._asked or node in sums:
                clients = self.hosts.get(node, range(0))
                self._note(Fault(server_round, clients, "an unwanted reply", lost=False))
                continue
            try:
                sums[node] = self._checked(reply, server_round)
            except KeyError:
                reasons[node] = "a malformed reply"
            except ValueError as problem:
                reasons[node] = wire.printable(str(problem))
        # A fixed order, so that rounding is too.
        parts = [sums[node] for node in self._asked if node in sums]
        total = parts[0].astype(np.float64) if parts else np.zeros_like(self.descent.w)
        for part in parts[1:]:
            total += part
        for node, clients in self._asked.items():
            if node not in sums:
                reason = reasons.get(node, "no reply in time")
                self._note(Fault(server_round, clients, reason, lost=True))
        self.descent.step(total)
        return self.iterate(), None

    def _note(self, fault: Fault) -> None:
        if fault.lost:
            own = np.arange(fault.clients.start, fault.clients.stop)
            self.missed[own] += True if self._members is None else np.isin(own, self._members[0])
        index = self._latest_fault.get(fault.clients)
        if index is not None:
            earlier = self.faults[index]
            if replace(earlier, round=earlier.round + earlier.rounds, rounds=1) == fault:
                self.faults[index] = replace(earlier, rounds=earlier.rounds + 1)
                return
        self._latest_fault[fault.clients] = len(self.faults)
        self.faults.append(fault)

    @np.errstate(all="ignore")
    def _checked(self, reply: Message, round: int) -> np.ndarray:
        if reply.has_error():
            raise ValueError(f"no sum ({wire.printable(reply.error.reason)})")
        answered, total = wire.read_train_reply(reply)
        if answered != round:
            raise ValueError(f"a late reply, for round {answered}")
        if total.shape != self.descent.w.shape:
            raise ValueError(f"a reply of shape {total.shape}")
        if total.dtype.kind != "f" or not math.isfinite(squares(total.ravel())):
            raise ValueError("a reply that is not finite")
        return total

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Clients are never asked for a loss: it would leave them without noise."""
        return []

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return None


def server_app(strategy: NoisyDescent, go_on: Callable[[], bool]) -> ServerApp:
    """Runs the remaining rounds. `go_on` is called after each, and may end the run."""
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        descent, config = strategy.descent, ConfigRecord()
        timeout = descent.stack.first.scenario.deployment.timeout
        arrays: ArrayRecord | None = strategy.iterate()
        # Strategy.start would log every round, and cannot resume.
        while arrays is not None and not descent.finished:
            round = descent.round + 1
            messages = strategy.configure_train(round, arrays, config, grid)
            replies = grid.send_and_receive(messages, timeout=timeout)
            arrays, _ = strategy.aggregate_train(round, replies)
            if not go_on():
                break

    return app

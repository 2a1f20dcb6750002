"""A Grid of the nodes that a deployment lists, whether or not they are there just now."""

import logging
import time
from collections.abc import Iterable, Sequence

from flwr.app import ConfigRecord, Error, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedgd.deployment.folders import Member
from fedgd.errors import BudgetError, FedgdError
from fedgd.rounds import wire
from fedgd.rounds.grid import SERVER, BasicGrid
from fedgd.scenario import Deployment

log = logging.getLogger(__name__)

RUN = "run"
"""The record in every request that describes the run, so that a node may join at any round."""
POOR_ROUNDS = 3
"""After this many in a row, in which too many nodes were there and gave nothing, a run stops."""
REMINDER_SECONDS = 15
"""How often a run that waits says for whom."""


class RosterGrid(BasicGrid):
    """Each member keeps one node id, and an absent one answers with an error.

    A node is known by the name that its key is registered under, and which clients it hosts is
    read from the roster. Neither is ever taken from what the node says.
    """

    def __init__(
        self, flower: Grid, members: Sequence[Member], settings: Deployment, run: ConfigRecord
    ) -> None:
        super().__init__()
        self._flower, self._settings, self._description = flower, settings, run
        self._members = dict(enumerate(members, SERVER + 1))
        self._needed = min(settings.min_nodes or len(members) // 2 + 1, len(members))
        self._present: dict[str, int] = {}
        """Flower's node id for each name."""
        self._poor_rounds = 0
        self._begun = False

    def get_node_ids(self) -> list[int]:
        """Every member, once enough are there. At the start, the rest get one round's time too."""
        self._wait_for(self._needed, self._settings.wait)
        if len(self._present) < self._needed:
            raise FedgdError(
                f"Only {len(self._present)} of {len(self._members)} nodes are there, and the run "
                f"needs {self._needed} (deployment.min_nodes). Waited {self._settings.wait:g} s "
                f"for {self._absent()}."
            )
        if not self._begun:
            self._begun = True
            self._wait_for(len(self._members), self._settings.timeout)
        if self._poor_rounds >= POOR_ROUNDS:
            raise FedgdError(
                f"For {POOR_ROUNDS} rounds in a row, fewer than {self._needed} nodes "
                "(deployment.min_nodes) could answer. The report has their reasons."
            )
        return list(self._members)

    def _wait_for(self, count: int, seconds: float) -> None:
        deadline, names = time.monotonic() + seconds, self._names()
        due = time.monotonic() + REMINDER_SECONDS
        while True:
            present = {n.name: n.node_id for n in self._flower.get_nodes() if n.name in names}
            for name in sorted(present.keys() ^ self._present.keys()):
                log.info("Node %s %s", name, "has joined" if name in present else "is gone")
            self._present = present
            if len(present) >= count or time.monotonic() > deadline:
                return
            if time.monotonic() > due:
                due += REMINDER_SECONDS
                log.info(
                    "Waiting up to %.0f s more for %s", deadline - time.monotonic(), self._absent()
                )
            time.sleep(0.1)

    def _names(self) -> set[str]:
        return {member.name for member in self._members.values()}

    def _absent(self) -> str:
        return ", ".join(sorted(self._names() - self._present.keys()))

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        requests = [(self._members[m.metadata.dst_node_id], m) for m in messages]
        forwarded = [
            # Past its time to live, Flower drops a request that its node has not fetched.
            Message(
                RecordDict({**request.content, RUN: self._description}),
                self._present[member.name],
                request.metadata.message_type,
                ttl=timeout,
            )
            for member, request in requests
            if member.name in self._present
        ]
        replies = self._flower.send_and_receive(forwarded, timeout=timeout) if forwarded else ()
        names = {node: name for name, node in self._present.items()}
        by_name = {names.get(reply.metadata.src_node_id): reply for reply in replies}
        answered = sum(reply.has_content() for reply in by_name.values())
        poor = len(self._present) - len(forwarded) + answered < self._needed
        self._poor_rounds = self._poor_rounds + 1 if poor else 0
        return [self._reply(member, sent, by_name.get(member.name)) for member, sent in requests]

    def _reply(self, member: Member, request: Message, reply: Message | None) -> Message:
        if reply and reply.has_error() and reply.error.code == wire.REFUSED:
            reason = wire.printable(reply.error.reason).rstrip(".")
            raise BudgetError(f"Node {member.name} refuses the run: {reason}.")
        if request.metadata.message_type == MessageType.QUERY:
            return Message(wire.hosting_reply(member.hosted), reply_to=request)
        if reply and reply.has_content():
            return Message(reply.content, reply_to=request)
        silence = "none came in time" if member.name in self._present else "the node was absent"
        return Message(reply.error if reply else Error(wire.UNAVAILABLE, silence), reply_to=request)

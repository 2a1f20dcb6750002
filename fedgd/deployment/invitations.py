"""The one message that Flower carries to a node: where its stream is, and a token to open it.

Flower says nothing when a node's ClientApp dies or an invitation is lost. So a node that has no
stream is invited again as soon as its last invitation is seen to be spent, and else after a while.
"""

import logging
import secrets
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedgd.deployment import frames
from fedgd.rounds.wire import printable

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 60.0
"""For a node to start its ClientApp. If it was only slow, it has an invitation to spare."""
_AWAITED = 4
"""How many of a node's latest invitations are looked at for an answer."""


@dataclass(eq=False)
class _Invitation:
    id: str
    token: str
    activated: str
    """A node that restarted has lost its invitation, and shows a later activation."""
    due: float
    look: Future[bool] | None = None
    """For its answer, while one is under way."""


class Invitations:
    def __init__(self, flower: Grid) -> None:
        self._flower, self._threads = flower, ThreadPoolExecutor(frames.MAX_NODES)
        self.nodes: dict[int, Any] = {}
        """What Flower last said of each node."""
        self._tokens: dict[str, int] = {}
        self._sent = defaultdict[int, deque[_Invitation]](lambda: deque(maxlen=_AWAITED))

    def redeem(self, token: str) -> int | None:
        """The node that was sent this token, the first time only."""
        return self._tokens.pop(token, None)

    def renew(self, offer: dict[str, str | int], has_stream: Callable[[int], bool]) -> None:
        """See that every node that Flower has online has a stream or a good invitation."""
        for info in self._flower.get_nodes():
            node = info.node_id
            self.nodes[node] = info
            # Asked again, since the token may have been redeemed meanwhile.
            if not (has_stream(node) or self._is_invited(info) or has_stream(node)):
                self._invite(info, offer)

    def note(self, node: int, event: str) -> None:
        log.warning("Node %s: %s", self.nodes[node].name or node, event)

    def _is_invited(self, info: Any) -> bool:
        sent = self._sent[info.node_id]
        if not sent:
            return False
        last = sent[-1]
        for answered in [each for each in sent if self._is_answered(each, info.node_id)]:
            sent.remove(answered)
            self._tokens.pop(answered.token, None)
        fresh = last.activated == info.last_activated_at and time.monotonic() < last.due
        return fresh and last.token in self._tokens

    def _is_answered(self, invitation: _Invitation, node: int) -> bool:
        """Without waiting: Flower takes minutes to give up on an answer that has broken off."""
        look = invitation.look or self._threads.submit(self._look, invitation.id, node)
        done = look.done()
        invitation.look = None if done else look
        return done and look.result()

    def _look(self, id: str, node: int) -> bool:
        """A node answers when its stream ends, or cannot be opened."""
        try:
            pulled = self._flower.pull_messages([id])
            answers = [each for each in pulled if each.metadata.src_node_id == node]
        except ValueError, TypeError:
            self.note(node, "its answer to the invitation is malformed")
            return True
        for answer in answers:
            if answer.has_error():
                self.note(node, printable(answer.error.reason))
        return bool(answers)

    def _invite(self, info: Any, offer: dict[str, str | int]) -> None:
        node, token = info.node_id, secrets.token_urlsafe(32)
        self._tokens[token] = node
        content = RecordDict({"stream": ConfigRecord({**offer, "token": token})})
        (id,) = self._flower.push_messages([Message(content, node, frames.INVITATION)])
        due = time.monotonic() + PATIENCE_SECONDS
        self._sent[node].append(_Invitation(id, token, info.last_activated_at, due))

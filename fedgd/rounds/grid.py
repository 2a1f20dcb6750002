"""A Flower Grid inside this process: it hands each Message to a ClientApp."""

from collections.abc import Iterable
from itertools import count

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedgd.rounds import records

SERVER = 1
"""The node id that Flower gives the server."""


def context(node: int) -> Context:
    return Context(run_id=0, node_id=node, node_config={}, state=RecordDict(), run_config={})


def _allow_messages() -> None:
    """Flower builds no Message until its runtime has named the sender. That is private API."""
    for name, value in (("run_id", 0), ("node_id", SERVER), ("task_id", 0)):
        try:
            getattr(TaskIdentity, name)
        except RuntimeError:
            setattr(TaskIdentity, name, value)


class BasicGrid(Grid):
    """All of a Grid but `get_node_ids` and `send_and_receive`."""

    def __init__(self) -> None:
        _allow_messages()
        self._run = Run.create_empty(0)
        self._unpulled: dict[str, Message] = {}
        self._ids = count()

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str,
        ttl: float | None = None,
    ) -> Message:  # fmt: skip
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        """Returns only once the replies are there, however long that takes."""
        sent = list(messages)
        for message in sent:
            records.name(message, str(next(self._ids)))
        for reply in self.send_and_receive(sent):
            self._unpulled[reply.metadata.reply_to_message_id] = reply
        return [message.metadata.message_id for message in sent]

    def pull_messages(
        self, reply_to_message_ids: Iterable[str] | None = None, *,
        message_ids: Iterable[str] | None = None,
    ) -> Iterable[Message]:  # fmt: skip
        choices = (reply_to_message_ids, message_ids, list(self._unpulled))
        wanted = next(ids for ids in choices if ids is not None)
        return [self._unpulled.pop(id) for id in wanted if id in self._unpulled]


class LocalGrid(BasicGrid):
    def __init__(self, app: ClientApp, nodes: int = 1) -> None:
        """Node ids count up from SERVER + 1."""
        super().__init__()
        self._app = app
        self._contexts = {node: context(node) for node in range(SERVER + 1, SERVER + 1 + nodes)}

    def get_node_ids(self) -> Iterable[int]:
        return list(self._contexts)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return [self._app(sent, self._contexts[sent.metadata.dst_node_id]) for sent in messages]

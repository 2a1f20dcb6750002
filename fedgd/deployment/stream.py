"""A Grid that carries Messages over one long-lived TLS stream for each node.

Flower's own transport starts a process for every message and polls for replies, which takes
seconds. Here Flower carries one message a node: an invitation with the stream's port, its
certificate and a secret token. So only nodes that Flower has admitted can open a stream, and a
node whose stream breaks is simply invited again.
"""

import logging
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import grpc
from flwr.app import Error, Message, Metadata, RecordDict
from flwr.serverapp import Grid

from fedgd.deployment import frames
from fedgd.deployment.invitations import Invitations
from fedgd.deployment.keys import server_identity
from fedgd.errors import FedgdError
from fedgd.rounds import records
from fedgd.rounds.grid import BasicGrid
from fedgd.rounds.wire import UNAVAILABLE

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.5


@dataclass(frozen=True)
class _Request:
    id: str
    metadata: Metadata
    frame: bytes


@dataclass(eq=False)
class _Stream:
    node: int
    outbox: SimpleQueue[_Request | None] = field(default_factory=SimpleQueue)
    unanswered: dict[str, _Request] = field(default_factory=dict)
    overdue: bool = False
    """It missed a deadline, and is left out until it answers."""


class StreamGrid(BasicGrid):
    """`flower`'s nodes, as far as they have a stream open. Made by `streamed`."""

    def __init__(self, flower: Grid, reply_bytes: int) -> None:
        super().__init__()
        self._invitations = Invitations(flower)
        self.reply_bytes = reply_bytes
        self._streams: dict[int, _Stream] = {}
        self._replies: dict[str, Message | None] = {}
        """For each request that someone still waits for: its reply, once there is one."""
        self._changed = threading.Condition()
        self._closing = threading.Event()

    def get_node_ids(self) -> list[int]:
        with self._changed:
            return [node for node, stream in self._streams.items() if not stream.overdue]

    def get_nodes(self) -> list[Any]:
        return [self._invitations.nodes[node] for node in self.get_node_ids()]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """The replies that came in time, in the order of `messages`. Later ones are dropped."""
        ids = [self._send(message) for message in messages]
        with self._changed:
            self._changed.wait_for(lambda: all(self._replies[id] for id in ids), timeout)
            replies = {id: self._replies.pop(id) for id in ids}
            for stream in self._streams.values():
                stream.overdue |= not replies.keys().isdisjoint(stream.unanswered)
        return [reply for reply in replies.values() if reply]

    def _send(self, message: Message) -> str:
        records.name(message, id := str(next(self._ids)))
        request = _Request(id, message.metadata, frames.encode(message))
        with self._changed:
            stream = self._streams.get(message.metadata.dst_node_id)
            if stream is None or stream.overdue:
                self._replies[id] = _failure(request, "it is not connected")
            else:
                self._replies[id] = None
                stream.unanswered[id] = request
                stream.outbox.put(request)
        return id

    def serve(self, incoming: Iterator[bytes], call: grpc.ServicerContext) -> Iterator[bytes]:
        """One node's stream, on a thread of its own: a request out, its reply in, and again."""
        token = dict(call.invocation_metadata()).get(frames.TOKEN_HEADER)
        with self._changed:
            node = self._invitations.redeem(str(token))
            if node is None or self._closing.is_set():
                call.abort(grpc.StatusCode.UNAUTHENTICATED, "this node has no invitation")
            if node in self._streams:  # On Ray, any idle actor takes a node's spare invitation.
                call.abort(grpc.StatusCode.ALREADY_EXISTS, "this node has a stream")
            stream = self._streams[node] = _Stream(node)
            if not call.add_callback(lambda: self._end(stream)):
                self._end(stream)
        for request in iter(stream.outbox.get, None):
            yield request.frame
            reply = self._reply_to(request, incoming)
            if reply is None:
                self._end(stream)  # now, or the next round would be lost on this stream too
                return
            with self._changed:
                stream.unanswered.pop(request.id, None)
                stream.overdue &= bool(stream.unanswered)
                if request.id not in self._replies and reply.has_content():
                    self._invitations.note(node, "its reply came late and was dropped")
                self._deliver(request, reply)

    def _reply_to(self, request: _Request, incoming: Iterator[bytes]) -> Message | None:
        """None if the stream ends first."""
        try:
            for frame in incoming:
                reply = frames.decode(frame)
                if reply.metadata.reply_to_message_id == request.id:
                    return _reply(request, reply.content if reply.has_content() else reply.error)
                self._invitations.note(request.metadata.dst_node_id, "a repeated reply was dropped")
        except frames.FrameError as error:
            return _failure(request, f"its reply is malformed: {error}")
        except grpc.RpcError:
            pass
        return None

    def _deliver(self, request: _Request, reply: Message) -> None:
        if self._replies.get(request.id, reply) is None:
            self._replies[request.id] = reply
            self._changed.notify_all()

    def _end(self, stream: _Stream) -> None:
        # gRPC ends the stream of an oversized frame before reading it, and does not say so here.
        reason = f"its stream broke, or its reply was over the limit of {self.reply_bytes:,} bytes"
        with self._changed:
            if self._streams.get(stream.node) is stream:
                del self._streams[stream.node]
            for request in stream.unanswered.values():
                self._deliver(request, _failure(request, reason))
            stream.outbox.put(None)

    def keep_inviting(self, offer: dict[str, str | int]) -> None:
        """Until `close`."""
        while True:
            try:
                self._invitations.renew(offer, self._has_stream)
            except Exception as error:  # if this thread ended, no node could return
                log.warning("Could not invite the nodes just now: %r", error)
            if self._closing.wait(LOOK_SECONDS):
                return

    def _has_stream(self, node: int) -> bool:
        with self._changed:
            return node in self._streams

    def close(self) -> None:
        with self._changed:
            self._closing.set()
            for stream in list(self._streams.values()):
                self._end(stream)


@contextmanager
def streamed(
    flower: Grid, reply_bytes: int, listen: str = "127.0.0.1", port: int = 0
) -> Iterator[StreamGrid]:
    """`flower`'s nodes over streams. Their ClientApp must have passed `accept_streams`.

    A reply of more than `reply_bytes` is refused unread. Port 0 takes any free one.
    """
    grid = StreamGrid(flower, min(reply_bytes, frames.MAX_FRAME_BYTES))
    identity = server_identity([frames.CERTIFIED_NAME])
    handler: grpc.RpcMethodHandler[bytes, bytes] = grpc.stream_stream_rpc_method_handler(grid.serve)
    options = (
        *frames.KEEPALIVE,
        ("grpc.max_receive_message_length", grid.reply_bytes),
        ("grpc.so_reuseport", 0),  # or two runs would share a port, and each other's nodes
    )
    with ThreadPoolExecutor(frames.MAX_NODES + 24) as threads:
        service = grpc.method_handlers_generic_handler(frames.SERVICE, {frames.METHOD: handler})
        server = grpc.server(threads, [service], options=options)
        credentials = grpc.ssl_server_credentials([(identity.private, identity.public)])
        try:
            port = server.add_secure_port(f"{listen}:{port}", credentials)
        except RuntimeError:
            raise FedgdError(f"The stream's port {port} is in use. Is another run on?") from None
        server.start()
        offer = {"host": listen, "port": port, "certificate": identity.public.decode()}
        inviter = threading.Thread(target=grid.keep_inviting, args=(offer,), daemon=True)
        inviter.start()
        try:
            yield grid
        finally:
            grid.close()
            server.stop(grace=1).wait()
            inviter.join(timeout=5)


def _reply(request: _Request, payload: RecordDict | Error) -> Message:
    """Sender and round are taken from the request, so that a node can pose as no other."""
    asked = request.metadata
    metadata = Metadata(
        run_id=asked.run_id,
        message_id="",
        src_node_id=asked.dst_node_id,
        dst_node_id=asked.src_node_id,
        reply_to_message_id=request.id,
        group_id=asked.group_id,
        created_at=asked.created_at,
        ttl=asked.ttl,
        message_type=asked.message_type,
    )
    return frames.message(metadata, payload)


def _failure(request: _Request, reason: str) -> Message:
    return _reply(request, Error(UNAVAILABLE, reason))

"""Flower's own transport, held to the round's timeout whatever a node sends.

Flower's `send_and_receive` raises if one reply is malformed, and loses the others with it. It also
waits for minutes, past its timeout, on a reply whose upload has broken off. So each reply is pulled
on a thread of its own.
"""

import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from flwr.app import Error, Message, RecordDict
from flwr.serverapp import Grid

from fedgd.rounds.grid import BasicGrid
from fedgd.rounds.wire import UNAVAILABLE

LOOK_SECONDS = 0.25
DOWNLOAD_SECONDS = 2.0
"""What a reply that has begun to come at the deadline gets to come in full."""


class MessageGrid(BasicGrid):
    def __init__(self, flower: Grid, reply_bytes: int) -> None:
        """The gate keeps out what is over `reply_bytes`."""
        super().__init__()
        self._flower = flower
        self._broken = f"its reply broke off, or was over the limit of {reply_bytes:,} bytes"

    def get_node_ids(self) -> Iterable[int]:
        return self._flower.get_node_ids()

    def get_nodes(self) -> Iterable[Any]:
        return self._flower.get_nodes()

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        requests, over = list(messages), threading.Event()
        threads = ThreadPoolExecutor(len(requests) or 1)
        pulls = [
            threads.submit(self._pull, id, request.metadata.dst_node_id, over)
            for id, request in zip(self._flower.push_messages(requests), requests, strict=True)
        ]
        threads.shutdown(wait=False)
        try:
            wait(pulls, timeout)
        finally:
            over.set()
        wait(pulls, DOWNLOAD_SECONDS)
        broken = Error(UNAVAILABLE, self._broken)
        payloads = [pull.result() if pull.done() else broken for pull in pulls]
        return [
            Message(payload, reply_to=request)
            for request, payload in zip(requests, payloads, strict=True)
            if payload is not None
        ]

    def _pull(self, id: str, node: int, over: threading.Event) -> RecordDict | Error | None:
        while True:
            try:
                for reply in self._flower.pull_messages([id]):
                    if reply.metadata.src_node_id == node:  # Flower lets any node answer.
                        return reply.content if reply.has_content() else reply.error
            except Exception:  # Flower's records raise all kinds on bad fields
                return Error(UNAVAILABLE, "its reply is malformed")
            if over.wait(LOOK_SECONDS):
                return None

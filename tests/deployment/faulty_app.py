"""In place of clients/app.py: a node whose sum is all 1/round, but where its faults.json says."""

import json
import sys
import time
from pathlib import Path
from queue import SimpleQueue
from unittest.mock import MagicMock

import numpy as np
from flwr.app import ConfigRecord, Message
from flwr.clientapp import ClientApp

# Flower starts a process for each message, which would spend most of the timeout importing torch.
sys.modules["fedgd.randomness"] = MagicMock()

from fedgd.deployment import stream_node  # noqa: E402
from fedgd.rounds import wire  # noqa: E402

app = stream_node.accept_streams(ClientApp())
state = {"fault": None}


class Unreadable(ConfigRecord):
    """Flower's SuperLink stores it, and the ServerApp cannot rebuild it."""

    def deflate(self):
        return ConfigRecord({}).deflate().replace(b"ConfigRecord", b"Array")


@app.query()
def hosting(request, context):
    return Message(wire.hosting_reply(range(0)), reply_to=request)


@app.train()
def train(request, context):
    round, w, _ = wire.read_train_request(request)
    faults = json.loads(Path(context.node_config["folder"], "faults.json").read_text())
    state["fault"] = fault = faults.get(str(round))
    shape = (1, 100_000) if fault == "oversized" else w.shape
    total = np.full(shape, np.nan if fault == "not finite" else 1 / round)
    content = wire.train_reply(round - (fault == "replayed"), total)
    if fault == "unreadable":
        content["more"] = Unreadable()
    # The server gives a request its own timeout to live.
    while fault == "late" and time.time() < request.metadata.created_at + request.metadata.ttl + 2:
        time.sleep(0.1)
    return Message(content, reply_to=request)


class Outbox(SimpleQueue):
    def put(self, frame):
        fault = frame and state["fault"]
        for _ in range(2 if fault == "repeated" else 1):
            super().put(b"\xff" + frame if fault == "garbled" else frame)


stream_node.SimpleQueue = Outbox

"""The stream over real TLS on loopback, with threads standing in for Flower's runtime."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from types import SimpleNamespace
from unittest.mock import Mock
from urllib.error import URLError

import grpc
import numpy as np
import pytest
from flwr.app import ArrayRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.supercore import telemetry
from flwr.supercore.task_identity import TaskIdentity

from fedgd.deployment import frames, invitations, stream
from fedgd.deployment.messages import MessageGrid
from fedgd.deployment.stream import streamed
from fedgd.deployment.stream_node import accept_streams
from fedgd.errors import FedgdError


class Flower:
    """Hands each message to `app` on a thread. With no app, it only keeps the invitations."""

    def __init__(self, app, nodes):
        self.app, self.nodes = app, nodes
        self.invitations = SimpleQueue()
        self.answers, self.ids, self.threads = {}, itertools.count(), ThreadPoolExecutor(8)

    def get_nodes(self):
        return [SimpleNamespace(node_id=n, name=f"n{n}", last_activated_at="") for n in self.nodes]

    def push_messages(self, messages):
        (message,), id = messages, str(next(self.ids))
        self.invitations.put(message.content["stream"])
        if self.app:
            context = Context(1, message.metadata.dst_node_id, {}, RecordDict(), {})
            self.answers[id] = self.threads.submit(self.app, message, context)
        return [id]

    def pull_messages(self, ids):
        return [
            self.answers[i].result() for i in ids if i in self.answers and self.answers[i].done()
        ]


@pytest.fixture(autouse=True)
def _server_identity(monkeypatch):
    for name in ("_run_id", "_node_id", "_task_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)
    monkeypatch.setattr(stream, "LOOK_SECONDS", 0.02)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def request(node, values=(1.0, 2.0)):
    return Message(RecordDict({"w": ArrayRecord([np.array(values)])}), node, "train", group_id="7")


def values(reply):
    return reply.content["w"].to_numpy_ndarrays()[0].tolist()


@contextmanager
def serving(compute, nodes=(11, 12), reply_bytes=10_000):
    app = ClientApp()

    @app.train()
    def train(message, context):
        result = compute(np.array(values(message)), context.node_id)
        return Message(RecordDict({"w": ArrayRecord([result])}), reply_to=message)

    flower = Flower(accept_streams(app), nodes)
    with flower.threads, streamed(flower, reply_bytes) as grid:
        until(lambda: len(grid.get_node_ids()) == len(nodes))
        yield grid


@contextmanager
def by_hand(offer, token=None, certificate=None):
    """A node's end that the test drives: the incoming that come in, and a queue to send by."""
    credentials = grpc.ssl_channel_credentials(certificate or offer["certificate"].encode())
    options = [("grpc.ssl_target_name_override", frames.CERTIFIED_NAME)]
    outbox = SimpleQueue()
    with grpc.secure_channel(f"127.0.0.1:{offer['port']}", credentials, options) as channel:
        call = channel.stream_stream(f"/{frames.SERVICE}/{frames.METHOD}")
        metadata = [(frames.TOKEN_HEADER, offer["token"] if token is None else token)]
        incoming = call(iter(outbox.get, None), metadata=metadata, timeout=60)
        try:
            yield incoming, outbox
        finally:
            outbox.put(None)


def test_replies_come_from_the_right_nodes_in_the_order_asked():
    with serving(lambda w, node: w * node) as grid:
        for _ in range(20):
            replies = grid.send_and_receive([request(12), request(11)], timeout=60)
            assert [values(reply) for reply in replies] == [[12, 24], [11, 22]]
            assert [reply.metadata.src_node_id for reply in replies] == [12, 11]
            assert {reply.metadata.group_id for reply in replies} == {"7"}


def test_a_slow_node_costs_one_timeout_and_its_late_reply_is_dropped(caplog):
    thaw = threading.Event()

    def compute(w, node):
        assert node == 11 or thaw.wait(60)
        return w

    with serving(compute) as grid:
        assert grid.send_and_receive([request(12, [1.0])], timeout=0.05) == []
        assert grid.get_node_ids() == [11]
        absent, present = grid.send_and_receive([request(12, [2.0]), request(11, [2.0])])
        assert absent.has_error()
        assert values(present) == [2.0]
        thaw.set()
        until(lambda: 12 in grid.get_node_ids())
        (reply,) = grid.send_and_receive([request(12, [3.0])])
    assert values(reply) == [3.0]
    assert "Node n12: its reply came late" in caplog.text


def test_an_oversized_reply_is_refused_and_the_node_is_invited_again():
    with serving(lambda w, node: np.zeros(int(w[0])), nodes=[11]) as grid:
        (reply,) = grid.send_and_receive([request(11, [5000.0])])
        assert "over the limit of 10,000 bytes" in reply.error.reason
        until(lambda: all(r.has_content() for r in grid.send_and_receive([request(11, [3.0])])))


def test_nodes_are_invited_though_flower_fails_for_a_while(caplog):
    flower = Flower(None, [11])
    failures = [ConnectionError("down")] * 2
    flower.get_nodes = Mock(
        side_effect=itertools.chain(failures, itertools.repeat(flower.get_nodes()))
    )
    with streamed(flower, 10_000) as grid, by_hand(flower.invitations.get(timeout=60)):
        until(grid.get_node_ids)
    assert caplog.text.count("Could not invite the nodes") == 2


def test_an_exceptions_text_stays_on_the_node():
    def compute(w, node):
        raise ValueError("patient 17 weighs 93 kg")

    with serving(compute, nodes=[11]) as grid:
        (reply,) = grid.send_and_receive([request(11)])
    assert reply.error.reason == "it raised ValueError"


def test_only_an_unused_invitation_opens_a_stream():
    flower = Flower(None, [11])
    with streamed(flower, 10_000) as grid:
        offer = flower.invitations.get(timeout=60)
        with by_hand(offer):
            until(grid.get_node_ids)
            for token in ("guess", "", offer["token"]):
                with (
                    by_hand(offer, token) as (incoming, _),
                    pytest.raises(grpc.RpcError) as refusal,
                ):
                    next(incoming)
                assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
            assert grid.get_node_ids() == [11]


def test_a_node_talks_only_to_the_server_whose_certificate_it_was_sent():
    flower = Flower(None, [11])
    other = stream.server_identity([frames.CERTIFIED_NAME]).public
    with streamed(flower, 10_000) as grid:
        offer = flower.invitations.get(timeout=60)
        with (
            by_hand(offer, certificate=other) as (incoming, _),
            pytest.raises(grpc.RpcError) as error,
        ):
            next(incoming)
        assert error.value.code() == grpc.StatusCode.UNAVAILABLE
        assert grid.get_node_ids() == []


def test_malformed_repeated_and_misattributed_replies(caplog):
    flower = Flower(None, [11])
    with streamed(flower, 10_000) as grid, by_hand(flower.invitations.get()) as (incoming, outbox):
        until(grid.get_node_ids)

        def exchange(number, answer):
            asked = flower.threads.submit(grid.send_and_receive, [request(11, [number])])
            for frame in answer(frames.decode(next(incoming))):
                outbox.put(frame)
            return asked.result(timeout=60)[0]

        def echo_twice_as_another(asked):
            asked.metadata.dst_node_id = 99
            return [frames.encode(Message(asked.content, reply_to=asked))] * 2

        assert "malformed" in exchange(1.0, lambda _: [b"\xff\x80pickle"]).error.reason
        for number in (2.0, 3.0):
            reply = exchange(number, echo_twice_as_another)
            assert (values(reply), reply.metadata.src_node_id) == ([number], 11)
    assert "Node n11: a repeated reply was dropped" in caplog.text


def test_a_broken_stream_fails_its_request_without_waiting():
    flower = Flower(None, [11])
    with streamed(flower, 10_000) as grid, by_hand(flower.invitations.get()) as (incoming, _):
        until(grid.get_node_ids)
        threading.Thread(target=lambda: (next(incoming), incoming.cancel())).start()
        (reply,) = grid.send_and_receive([request(11)])
        assert "stream broke" in reply.error.reason
        assert grid.get_node_ids() == []


def test_a_node_whose_app_died_without_a_word_is_invited_again_and_only_once():
    flower = Flower(None, [11])
    with streamed(flower, 10_000) as grid:
        for _ in range(3):
            with by_hand(flower.invitations.get(timeout=20)) as (incoming, _):
                until(grid.get_node_ids)
                time.sleep(0.1)
                assert flower.invitations.empty()
                incoming.cancel()
                until(lambda: not grid.get_node_ids())


def test_an_invitation_that_is_never_used_is_followed_by_another(monkeypatch):
    monkeypatch.setattr(invitations, "PATIENCE_SECONDS", 0.5)
    flower, start = Flower(None, [11]), time.monotonic()
    with streamed(flower, 10_000) as grid:
        first = flower.invitations.get(timeout=20)
        spare = flower.invitations.get(timeout=20)
        assert time.monotonic() - start > 0.5
        with by_hand(first):  # as a node does that was only slow to start
            until(grid.get_node_ids)
            with by_hand(spare) as (incoming, _), pytest.raises(grpc.RpcError) as refusal:
                next(incoming)
            assert refusal.value.code() == grpc.StatusCode.ALREADY_EXISTS
            assert grid.get_node_ids() == [11]


def test_an_answer_that_breaks_off_holds_up_no_invitation():
    flower, pulling, given_up = Flower(None, [11]), threading.Event(), threading.Event()
    flower.pull_messages = lambda ids: (pulling.set(), given_up.wait(60), [])[-1]
    with streamed(flower, 10_000):
        flower.invitations.get(timeout=20)
        assert pulling.wait(20)
        flower.nodes = [11, 12]
        flower.invitations.get(timeout=20)
        given_up.set()


def test_a_node_that_cannot_open_its_stream_says_why_and_is_invited_again(caplog):
    app = Mock(side_effect=lambda sent, _: Message(Error(2, "no route"), reply_to=sent))
    flower = Flower(app, [11])
    with flower.threads, streamed(flower, 10_000):
        for _ in range(3):
            flower.invitations.get(timeout=20)
    assert "Node n11: no route" in caplog.text


def test_with_flowers_messages_only_the_node_that_was_asked_can_answer():
    def answer(node, number):
        return Message(request(node, [number]).content, reply_to=request(node))

    pulls = [[answer(12, 9.0)], [answer(12, 9.0), answer(11, 1.0)]]
    flower = Mock(push_messages=Mock(return_value=["id"]), pull_messages=Mock(side_effect=pulls))
    (reply,) = MessageGrid(flower, 10_000).send_and_receive([request(11)], timeout=60)
    assert (values(reply), reply.metadata.src_node_id) == ([1.0], 11)


def test_two_runs_cannot_share_a_port():
    flower = Flower(None, [11])
    with streamed(flower, 10_000):
        port = flower.invitations.get(timeout=60)["port"]
        with pytest.raises(FedgdError, match="in use"), streamed(flower, 10_000, port=port):
            pass


def test_flowers_telemetry_can_be_stopped_after_its_import(monkeypatch):
    sent = Mock(side_effect=URLError("no network in tests"))
    monkeypatch.setattr("urllib.request.urlopen", sent)
    monkeypatch.setattr(telemetry, "_get_source_id", lambda: "source")
    monkeypatch.setattr(telemetry, "FLWR_TELEMETRY_ENABLED", "1")
    telemetry.event(telemetry.EventType.PING).result()
    assert sent.call_count == 1
    frames.stop_telemetry()
    telemetry.event(telemetry.EventType.PING).result()
    assert sent.call_count == 1

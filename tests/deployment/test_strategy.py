"""The server against nodes that answer badly."""

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, RecordDict

from fedgd.errors import FedgdError
from fedgd.randomness import Randomness
from fedgd.rounds import wire
from fedgd.rounds.descent import Descent
from fedgd.rounds.grid import SERVER, BasicGrid, context
from fedgd.rounds.server import NoisyDescent, server_app
from fedgd.rounds.stack import Stack
from fedgd.scenario.files import load_scenario
from fedgd.simulation import prepare

SIZE = 31
SCENARIO = {
    "rounds": 3,
    "repeats": 1,
    "data": {"source": "breast-cancer"},
    "clients": {"count": 3},
    "model": {"l2": 0.1},
    "server": {"step": 1.0, "radius": float("inf")},
    "deployment": {"wait": 0.01},
}


class Scripted(BasicGrid):
    """Node 10 + i hosts client i, and answers a round with the payloads `script(i, round)`."""

    def __init__(self, script, nodes=3, order=list):
        super().__init__()
        self.script, self.nodes, self.order = script, nodes, order

    def get_node_ids(self):
        return range(10, 10 + self.nodes)

    def send_and_receive(self, messages, *, timeout=None):
        replies = []
        for message in messages:
            client = message.metadata.dst_node_id - 10
            if message.metadata.message_type == "query":
                payloads = [wire.hosting_reply(range(client, client + 1))]
            else:
                payloads = self.script(client, wire.read_train_request(message)[0])
            replies += [Message(payload, reply_to=message) for payload in payloads]
        return self.order(replies)


def train(grid, **settings):
    plan, _ = prepare(load_scenario(SCENARIO, settings))
    strategy = NoisyDescent(Descent(Stack([plan]), Randomness(0)))
    server_app(strategy, lambda: True)(grid, context(SERVER))
    return strategy


def constant(round, value, shape=(1, SIZE)):
    return wire.train_reply(round, np.full(shape, value, np.float64))


def with_array(array):
    return RecordDict({"round 2": ArrayRecord({"sum": array})})


@pytest.mark.parametrize(
    ("payloads", "reason"),
    [
        ([], "no reply in time"),
        ([Error(2, "it raised\x1b[2J")], "no sum (it raised [2J)"),
        ([RecordDict()], "malformed"),
        ([RecordDict({"round 2": ArrayRecord()})], "malformed"),
        ([RecordDict({"round 2": ConfigRecord()})], "is not an"),
        ([RecordDict({"round two": constant(2, 1.0)["round 2"]})], "'two'"),
        ([with_array(Array("object", (1, SIZE), "raw", b"\x80\x04."))], "type raw object"),
        ([with_array(Array("float64", (1, SIZE), "raw", b"short"))], "buffer size"),
        ([constant(2, np.nan)], "not finite"),
        ([constant(2, np.inf)], "not finite"),
        ([constant(2, 1e200)], "not finite"),
        ([constant(2, 1.0, (1, 100 * SIZE))], "shape"),
        ([constant(1, 1.0)], "late"),
    ],
)
def test_a_bad_reply_is_left_out_its_node_is_named_and_the_run_goes_on(payloads, reason):
    def script(client, round, bad=payloads):
        return bad if (client, round) == (1, 2) else [constant(round, 1.0)]

    strategy = train(Scripted(script))
    (fault,) = strategy.faults
    assert (fault.round, fault.clients, fault.lost) == (2, range(1, 2), True)
    assert reason in fault.reason
    assert strategy.missed.tolist() == [0, 1, 0]
    # w ← 0.9 w − sum, for sums of 3, 2 and 3
    np.testing.assert_allclose(strategy.descent.w, -(0.81 * 3 + 0.9 * 2 + 3))


def test_a_repeated_reply_counts_once():
    strategy = train(Scripted(lambda client, round: [constant(round, 1.0)] * (1 + (client == 2))))
    np.testing.assert_allclose(strategy.descent.w, -3 * (0.81 + 0.9 + 1))
    assert [(f.clients, f.lost, f.rounds) for f in strategy.faults] == [(range(2, 3), False, 3)]


def test_the_sum_does_not_depend_on_the_order_of_arrival():
    def script(client, round):  # (1e9 + 1e-8) − 1e9 and (−1e9 + 1e9) + 1e-8 round differently
        return [constant(round, (1e9, -1e9, 1e-8)[client])]

    forward, backward = (train(Scripted(script, order=o)).descent.w for o in (list, reversed))
    np.testing.assert_allclose(forward, -1e-8 * (0.81 + 0.9 + 1))
    np.testing.assert_array_equal(forward, backward)


def test_a_silent_client_misses_only_the_rounds_that_it_was_sampled_for():
    grid = Scripted(lambda client, round: [constant(round, 0.0)] * (client != 0))
    strategy = train(grid, **{"rounds": 40, "clients.per_round": 1})
    asked = strategy.descent.rounds_taken(0)[0]
    assert 0 < asked < 40
    assert strategy.missed.tolist() == [asked, 0, 0]
    assert sum(fault.rounds for fault in strategy.faults) == asked


def test_a_run_does_not_start_while_a_client_has_no_node():
    with pytest.raises(FedgdError, match="nodes host 2 of 3 clients"):
        train(Scripted(None, nodes=2))

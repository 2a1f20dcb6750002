"""The mod and the Strategy inside an ordinary Flower app."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from support import assert_mean

from fedgd.flower import PrivacyMod, UnbiasedDescent
from fedgd.privacy.accounting import gaussian_tau
from fedgd.rounds.grid import SERVER, LocalGrid, context


def grid_of(app, nodes):
    """With the node_config that Flower's simulation gives."""

    def numbered(message, own):
        own.node_config["partition-id"] = own.node_id - SERVER - 1
        return app(message, own)

    return LocalGrid(numbered, nodes)


def moving(update, mods=()):
    app = ClientApp(mods=list(mods))

    @app.train()
    @app.evaluate()
    def train(message, own):
        w = message.content["arrays"]["w"].numpy() + update(own.node_config["partition-id"])
        arrays = ArrayRecord({"w": Array(w), "count": Array(np.array([77]))})
        metrics = MetricRecord({"num-examples": 77, "loss": 0.77})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    return app


def start(size):
    return ArrayRecord({"w": Array(np.zeros(size)), "count": Array(np.array([0]))})


def ask(grid, size, kind=MessageType.TRAIN):
    return grid.send_and_receive([Message(RecordDict({"arrays": start(size)}), SERVER + 1, kind)])[
        0
    ]


def test_the_example_learns_within_its_budget(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    app, own = runpy.run_path(Path(__file__).parents[1] / "examples/flower_app.py"), context(SERVER)
    app["server"](grid_of(app["client"], 100), own)
    assert own.state["model"]["weight"].numpy()[0] == pytest.approx([1, -2], abs=1.2)
    assert own.state["model"]["weight"].numpy()[0, 1] < -0.8


@pytest.mark.parametrize("length", [1e3, np.nan])
def test_the_mod_clips_adds_the_accounted_noise_and_releases_nothing_else(length, tmp_path):
    mod = PrivacyMod(epsilon=1000.0, rounds=4, clip=3.0, ledgers=tmp_path)
    reply = ask(grid_of(moving(lambda _: length, [mod]), 1), 40_000).content
    w, clipped = reply["arrays"]["w"].numpy(), 3 / 200 if length > 0 else 0
    assert_mean(w, clipped, errors=6)
    assert_mean((w - clipped) ** 2, (2 * 3 * 2 / gaussian_tau(1000, 1e-5)) ** 2, errors=6)
    assert reply["arrays"]["count"].numpy() == [0]
    assert set(reply["metrics"]) == {"num-examples", "epsilon"}
    assert reply["metrics"]["num-examples"] == 1


def test_the_budget_outlasts_a_restart_and_evaluation_is_refused(tmp_path):
    def restarted():
        return grid_of(
            moving(lambda _: 1, [PrivacyMod(epsilon=1.0, rounds=2, clip=1.0, ledgers=tmp_path)]), 1
        )

    spent = [ask(restarted(), 2).content["metrics"]["epsilon"] for _ in range(2)]
    assert spent[0] < 0.99 < spent[1] <= 1
    assert "spent" in ask(restarted(), 2).error.reason
    assert "private" in ask(restarted(), 2, MessageType.EVALUATE).error.reason


def test_the_mod_works_under_stock_fedavg(tmp_path):
    mod = PrivacyMod(epsilon=1e5, rounds=1, clip=1.0, ledgers=tmp_path)
    result = FedAvg(fraction_evaluate=0).start(grid_of(moving(lambda _: 5, [mod]), 2), start(1), 1)
    assert result.arrays["w"].numpy() == pytest.approx(1, abs=0.03)


def test_the_strategy_is_unbiased_under_sampling():
    rounds, strategy = 400, UnbiasedDescent(clients=4, rounds=400, per_round=1)
    result = strategy.start(grid_of(moving(lambda client: np.eye(4)[client]), 4), start(4), rounds)
    # Each client moves its own coordinate by 1 with chance 1/4, and an empty round moves nothing.
    assert result.arrays["w"].numpy() == pytest.approx(
        [rounds / 4] * 4, abs=6 * (rounds * 3 / 16) ** 0.5
    )
    assert 0 in [metrics["second_moment"] for metrics in result.train_metrics_clientapp.values()]


def test_a_client_that_fails_sends_noise_and_no_reason(tmp_path):
    def fail(client):
        raise ValueError("a private value")

    mod = PrivacyMod(epsilon=1.0, rounds=1, clip=1.0, ledgers=tmp_path)
    assert ask(grid_of(moving(fail, [mod]), 1), 3).content["arrays"]["w"].numpy().all()


def test_the_logged_epsilon_is_the_most_that_any_client_has_spent(tmp_path):
    mod = PrivacyMod(epsilon=8.0, rounds=12, clip=1.0, ledgers=tmp_path)
    strategy = UnbiasedDescent(clients=8, rounds=12, per_round=2)
    result = strategy.start(grid_of(moving(lambda _: 1, [mod]), 8), start(1), 12)
    spent = [metrics.get("epsilon", 0) for metrics in result.train_metrics_clientapp.values()]
    assert spent == sorted(spent)
    assert spent[-1] > 0

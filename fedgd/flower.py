"""fedgd's server step and local privacy, for a Flower app that already trains its own model."""

import hashlib
import math
import os
import time
from collections.abc import Iterable
from logging import INFO, WARNING
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Context,
    Error,
    Message,
    MessageType,
    MetricRecord,
    RecordDict,
)
from flwr.clientapp.typing import ClientAppCallable
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from fedgd import folder
from fedgd.data.federation import Facts
from fedgd.errors import InputError
from fedgd.gradient.cohorts import ABSENT
from fedgd.models import build_model
from fedgd.models.base import clip_factors
from fedgd.planning import Plan, make_plan
from fedgd.randomness import Floats, Randomness
from fedgd.rounds.descent import Descent
from fedgd.rounds.stack import Stack
from fedgd.rounds.wire import REFUSED
from fedgd.scenario.files import load_scenario


def _plan(size: int, clients: int, settings: dict[str, Any]) -> Plan:
    """For `size` parameters of which nothing is certified, and clients of equal weight."""
    scenario = load_scenario({"data": {"source": "flower"}, "repeats": 1}, settings)
    names, sizes = tuple(map(str, range(clients))), np.ones(clients, np.int64)
    facts = Facts((size,), None, math.inf, math.inf, names, sizes, intercept=False)
    return make_plan(scenario, facts, build_model(scenario, facts))


def _trained(arrays: ArrayRecord) -> list[str]:
    return [key for key, array in arrays.items() if np.dtype(array.dtype).kind == "f"]


def _flatten(arrays: ArrayRecord, like: ArrayRecord) -> Floats:
    """Raises KeyError or ValueError if the arrays are not shaped like the model."""
    parts = [arrays[key].numpy().reshape(like[key].shape).ravel() for key in _trained(like)]
    return np.concatenate(parts).astype(np.float64)


def _unflatten(w: Floats, like: ArrayRecord) -> ArrayRecord:
    """Whole-number arrays, such as a layer's count of batches, stay as they were sent."""
    arrays, first = dict(like.items()), 0
    for key in _trained(like):
        size = math.prod(like[key].shape)
        arrays[key] = Array(
            w[first : first + size].reshape(like[key].shape).astype(like[key].dtype)
        )
        first += size
    return ArrayRecord(arrays)


def _only_arrays(message: Message) -> tuple[str, ArrayRecord]:
    (only,) = message.content.array_records.items()
    return only


class PrivacyMod:
    """A client mod: it clips the update, adds Gaussian noise, and stops when ε is spent.

    It protects all of the client's data from the server, for one Flower run. Nothing else leaves:
    metrics are dropped, and messages other than training are refused.
    """

    def __init__(
        self, *, epsilon: float, rounds: int, clip: float, delta: float = 1e-5,
        ledgers: str | os.PathLike[str] = "~/.fedgd/ledgers",
    ) -> None:  # fmt: skip
        """`rounds` is how often this client may answer. `ledgers` must outlast its restarts."""
        terms = {"epsilon": epsilon, "delta": delta, "unit": "client", "clip": clip}
        plan = _plan(1, 1, {"rounds": rounds, "privacy": terms, "server.step": 1.0})
        assert plan.privacy is not None
        self._privacy, self._stage = plan.privacy, plan.estimator.stages[0]
        self._ledgers = Path(ledgers).expanduser()

    def __call__(self, message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        if message.metadata.message_type.partition(".")[0] != MessageType.TRAIN:
            reason = "this client is private, and answers only requests to train"
            return Message(Error(REFUSED, reason), reply_to=message)
        answered = self._charge(context)
        if answered > self._privacy.cap:
            reason = f"this client has spent its ε = {self._privacy.epsilon:.3g} for the run"
            return Message(Error(REFUSED, reason), reply_to=message)
        key, sent = _only_arrays(message)
        sent = ArrayRecord(dict(sent.items()))  # the app may change the message's own record
        start = _flatten(sent, sent)
        try:
            change = _flatten(_only_arrays(call_next(message, context))[1], sent) - start
        except Exception:
            # Why a client fails, and even that it does, may depend on its data.
            log(WARNING, "The client failed, so it sends noise alone", exc_info=True)
            change = np.zeros_like(start)
        update = torch.from_numpy(change)[None, None]
        factor = clip_factors(update.norm(), torch.tensor(self._privacy.clip, dtype=update.dtype))
        noisy = self._stage.perturbation.apply(
            (update * factor).nan_to_num(0, 0, 0),
            torch.from_numpy(self._stage.scales),
            Randomness(None).stream("noise"),
        )
        # Flower's strategies weigh by this key, and the true count is private.
        metrics = MetricRecord(
            {"num-examples": 1, "epsilon": self._privacy.account.spent(answered)}
        )
        arrays = _unflatten(start + noisy[0, 0].numpy(), sent)
        return Message(RecordDict({key: arrays, "metrics": metrics}), reply_to=message)

    def _charge(self, context: Context) -> int:
        """Count this request before answering it.

        A node's state is lost when it restarts, and a file when a simulated client moves to
        another machine, so the count is the larger of both.
        """
        owner = repr((context.run_id, sorted(context.node_config.items())))
        path = self._ledgers / hashlib.sha256(owner.encode()).hexdigest()[:24]
        self._ledgers.mkdir(parents=True, exist_ok=True)
        with FileLock(self._ledgers / folder.LOCK):
            remembered = context.state.config_records.get("fedgd", ConfigRecord({"answered": 0}))
            written = path.read_text() if path.exists() else "0"
            answered = 1 + max(int(str(remembered["answered"])), int(written))
            folder.write(path, str(answered))
        context.state["fedgd"] = ConfigRecord({"answered": answered})
        return answered


class UnbiasedDescent(FedAvg):
    """A Strategy that takes (sent − returned) as each client's gradient, and descends.

    Clients weigh alike, and the sum is divided by the number expected, never by the number that
    came, so sampling adds no bias. It samples, steps and projects as `fedgd run` does.
    """

    def __init__(
        self, *, clients: int, rounds: int, step: float = 1.0, per_round: int | None = None,
        radius: float = math.inf, schedule: str = "constant", optimizer: str = "gd",
        evaluate: bool = False,
    ) -> None:  # fmt: skip
        """`evaluate` also asks clients for their metrics each round, as FedAvg does."""
        super().__init__(fraction_evaluate=float(evaluate), min_available_nodes=clients)
        self._clients = clients
        self._settings = {
            "rounds": rounds,
            "clients": {"per_round": per_round},
            "server": {
                "step": step,
                "radius": radius,
                "schedule": schedule,
                "optimizer": optimizer,
            },
        }
        self._descent: Descent | None = None
        self._nodes: list[int] = []
        self._spent: list[float] = []
        """The ε that clients have reported."""
        _plan(1, clients, self._settings)  # a wrong setting is refused now, not in round 1

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        w = _flatten(arrays, arrays)
        if self._descent is None or server_round == 1:
            plan = _plan(len(w), self._clients, self._settings)
            self._descent, self._spent = Descent(Stack([plan]), Randomness(None)), []
        if self._descent.finished:
            raise InputError(f"this strategy was made for {self._descent.round} rounds")
        while len(nodes := sorted(grid.get_node_ids())) < self._clients and not self._nodes:
            log(INFO, "Waiting for nodes: %s of %s", len(nodes), self._clients)
            time.sleep(1)
        self._nodes = self._nodes or nodes[: self._clients]
        self._sent, self._descent.w = arrays, w[None]
        members = self._descent.choose_cohort()
        chosen = (
            self._nodes if members is None else [self._nodes[i] for i in members[members != ABSENT]]
        )
        self._asked = set(chosen)
        config["server-round"] = server_round
        content = RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: config})
        return [Message(content, node, MessageType.TRAIN) for node in chosen]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        descent = self._descent
        assert descent is not None
        total = np.zeros_like(descent.w)
        for reply in sorted(replies, key=lambda reply: reply.metadata.src_node_id):
            try:
                update = descent.w - _flatten(_only_arrays(reply)[1], self._sent)
            except KeyError, ValueError, TypeError, EOFError:  # the last two are Array.numpy's
                continue
            if reply.metadata.src_node_id in self._asked and np.isfinite(update).all():
                self._asked.remove(reply.metadata.src_node_id)
                total += update
                told = (m.get("epsilon") for m in reply.content.metric_records.values())
                self._spent += [epsilon for epsilon in told if isinstance(epsilon, float)]
        if self._asked:
            log(WARNING, "No usable reply from nodes %s: this round is biased", sorted(self._asked))
        descent.step(total * descent.stack.first.estimator.cohorts.weights[0])
        metrics = MetricRecord(
            {"second_moment": float(descent.second_moments[descent.round - 1, 0])}
        )
        if self._spent:
            self._spent = [max(self._spent)]
            metrics["epsilon"] = self._spent[0]
        return _unflatten(descent.w[0], self._sent), metrics

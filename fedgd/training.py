"""One plan's rounds on any Grid, from the folder's first file to its last."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from flwr.serverapp import Grid

from fedgd import checkpoint, folder
from fedgd.data import fingerprint
from fedgd.data.federation import Federation
from fedgd.errors import DivergenceError, FedgdError, InputError, Interrupted
from fedgd.observer.trace import Trace
from fedgd.outcome import Outcome
from fedgd.planning import Plan
from fedgd.randomness import Randomness
from fedgd.result import Result
from fedgd.rounds.descent import Descent
from fedgd.rounds.grid import SERVER, context
from fedgd.rounds.server import Fault, NoisyDescent, server_app
from fedgd.rounds.stack import Stack
from fedgd.scenario.files import to_toml

CHECKPOINT_SECONDS = 1.0
CHECKPOINT_SHARE = 0.05
"""The most of the time that checkpoints may take."""
WARM_UP = 3


@dataclass(frozen=True)
class Progress:
    """What `on_round` is told. Figures are means over the repeats."""

    round: int
    rounds: int
    second_moment: float
    """‖g‖²"""
    private: bool
    objective: float | None = None
    """The true f, in rounds when the observer looks. It is outside ε, as is the accuracy."""
    test_accuracy: float | None = None


Connect = Callable[[Stack], AbstractContextManager[Grid]]
"""Gives a Grid whose nodes host the clients."""
OnRound = Callable[[Progress], object]


class Training:
    """A deployment passes a federation with no training rows: then nothing is observed."""

    def __init__(
        self, plan: Plan, federation: Federation, path: Path | None, on_round: OnRound | None = None
    ) -> None:
        """`path` is a folder that the caller holds. If it has a checkpoint, the run goes on."""
        self.plan, self.federation, self.path, self.on_round = plan, federation, path, on_round
        self.descent = Descent(Stack([plan]), Randomness(plan.scenario.seed))
        self.strategy = NoisyDescent(self.descent)
        self.trace = Trace(plan, federation)
        self.seconds = np.full(plan.rounds, np.nan)
        self._simulated = len(federation.train) > 0
        self._fingerprint = fingerprint(federation) if path else ""
        self._code = checkpoint.code_hash(plan.scenario.model)
        self._interrupted = False
        self._clock = self._next_checkpoint = 0.0
        secret = plan.privacy is not None and (plan.scenario.seed is None or not self._simulated)
        self._ledger = checkpoint.Ledger(path, not self._simulated) if path and secret else None

    def run(self, connect: Connect) -> Result:
        self._begin()
        failure: BaseException | None = self._descend(connect)
        if failure is None and not self.descent.finished:
            failure = Interrupted(f"Stopped by Ctrl-C after round {self.descent.round}.")
        # A simulation can fail in the middle of a round; a deployment's Grid fails before the step.
        if isinstance(failure, Interrupted) or (failure and not self._simulated):
            if self.descent.released > self.descent.round:
                self.descent.abandon_round()
                self.trace.see(self.descent.round, self.descent.w)
            self._save()
        return self._finish(failure)

    def _descend(self, connect: Connect) -> FedgdError | None:
        """The Grid ends here, so its copy of the rows is gone before the observer makes one."""
        with contextlib.ExitStack() as stack:
            if self._ledger:
                self.descent.on_release = stack.enter_context(self._ledger.writing()).begin
            try:
                grid = stack.enter_context(connect(self.descent.stack))
                stack.enter_context(self._deferring_interrupts())
                self._clock = time.perf_counter()
                server_app(self.strategy, self._after_round)(grid, context(SERVER))
            except FedgdError as error:
                return error
        return None

    def _begin(self) -> None:
        path = self.path
        if path is None or not (path / folder.CHECKPOINT).exists():
            self.trace.see(0, self.descent.w)
            if path:
                folder.write(path / folder.SCENARIO, to_toml(self.plan.scenario))
                self._save()
            return
        parts, notes = checkpoint.load(path)
        if notes["data"] != self._fingerprint:
            source = self.plan.scenario.data.source
            named = f" in {source}" if isinstance(source, str) else ""
            raise InputError(f"cannot resume {path}: the data{named} have changed since it began")
        if notes["code"] != self._code:
            raise InputError(f"cannot resume {path}: the model's file has changed since it began")
        # An earlier stop's results would understate ε, were this run killed before its own.
        folder.remove(path, *folder.RESULTS)
        self.descent.restore(parts["descent"])
        self.trace.restore(parts["trace"])
        self.seconds = parts["training"]["seconds"]
        self.strategy.missed = parts["training"]["missed"]
        self.strategy.faults = [Fault(t, range(*span), *rest) for t, span, *rest in notes["faults"]]
        for members in self._ledger.after(self.descent.round) if self._ledger else ():
            self.descent.forfeit(members)
            self.trace.see(self.descent.round, self.descent.w)

    def _after_round(self) -> bool:
        descent, round = self.descent, self.descent.round
        if self._simulated:
            refuse_faults(self.strategy)
        seen = self.trace.see(round, descent.w)
        now = time.perf_counter()
        self.seconds[round - 1] = now - self._clock
        if now > self._next_checkpoint or descent.finished:
            self._save()
        if self.on_round:
            mean = float(descent.second_moments[round - 1].mean())
            self.on_round(Progress(round, self.plan.rounds, mean, bool(self.plan.privacy), **seen))
        self._clock = time.perf_counter()
        return not self._interrupted

    def _save(self) -> None:
        if self.path is None:
            return
        started = time.perf_counter()
        parts = {
            "descent": self.descent.state(),
            "trace": self.trace.state(),
            "training": {"seconds": self.seconds, "missed": self.strategy.missed},
        }
        faults = [
            (f.round, (f.clients.start, f.clients.stop), f.reason, f.lost, f.rounds)
            for f in self.strategy.faults
        ]
        checkpoint.save(
            self.path, parts, {"data": self._fingerprint, "code": self._code, "faults": faults}
        )
        # In a deployment a crash costs real budget for each round since the checkpoint.
        self._next_checkpoint = next_checkpoint(started, urgent=not self._simulated)

    @contextlib.contextmanager
    def _deferring_interrupts(self) -> Iterator[None]:
        """The first Ctrl-C ends the run after its round, and a second at once."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def note(*_: object) -> None:
            self._interrupted = True
            signal.signal(signal.SIGINT, previous)

        previous = signal.signal(signal.SIGINT, note) or signal.SIG_DFL  # None if it was set in C.
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)

    def _finish(self, failure: BaseException | None) -> Result:
        if self.path and isinstance(failure, InputError) and not self.descent.released:
            # Nothing happened, so the folder is left free for the corrected scenario.
            folder.remove(self.path, folder.CHECKPOINT, folder.LEDGER, folder.SCENARIO)
            raise failure
        outcome = Outcome(self.descent, 0, self.trace, self.strategy.faults, self.strategy.missed)
        summary = outcome.summary(probe=failure is None)
        summary["seconds_per_round"] = steady_seconds(self.seconds)
        summary["stopped"] = str(failure) if failure else None
        columns = outcome.history() | {"seconds": self.seconds[: self.descent.round]}
        model = self.plan.model.module(outcome.models[0])
        result = Result(
            summary, columns, model, self.federation.coding, self.plan.scenario, self.path
        )
        if self.path:
            result.save(self.path)
            # In a deployment, one node's false reply can be what made the run diverge.
            if failure is None or (self._simulated and isinstance(failure, DivergenceError)):
                folder.remove(self.path, folder.CHECKPOINT, folder.LEDGER)
        if failure:
            raise failure
        return result


def next_checkpoint(started: float, urgent: bool = False) -> float:
    """When the next one is due, if the one that has just been written was started then."""
    now = time.perf_counter()
    return now + max(0 if urgent else CHECKPOINT_SECONDS, (now - started) / CHECKPOINT_SHARE)


def refuse_faults(strategy: NoisyDescent) -> None:
    """No simulated client is meant to fail."""
    for fault in strategy.faults:
        if "not finite" in fault.reason:
            raise strategy.descent.divergence(fault.round)
        raise FedgdError(f"in round {fault.round} a simulated node gave {fault.reason}")


def steady_seconds(seconds: np.ndarray) -> float | None:
    """The median of five stretches' means: it counts the observer's looks, but not a hiccup."""
    timed = seconds[~np.isnan(seconds)]
    timed = timed[WARM_UP:] if len(timed) > WARM_UP else timed[-1:]
    if not len(timed):
        return None
    return float(np.median([part.mean() for part in np.array_split(timed, min(5, len(timed)))]))

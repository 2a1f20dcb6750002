"""Many plans on one federation, each group of like shapes as one Stack."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fedgd import checkpoint, folder
from fedgd.data.federation import Federation
from fedgd.errors import FedgdError
from fedgd.observer.trace import Trace
from fedgd.outcome import Outcome
from fedgd.planning import Plan
from fedgd.randomness import Randomness
from fedgd.rounds.descent import Descent
from fedgd.rounds.grid import SERVER, context
from fedgd.rounds.server import NoisyDescent, server_app
from fedgd.rounds.stack import Stack, stackable
from fedgd.simulation import local_grid
from fedgd.training import next_checkpoint, refuse_faults

Plans = Mapping[int, Plan]
"""By the number of their setting."""


def descend(descent: Descent, federation: Federation, after_round: Callable[[], object]) -> None:
    """The remaining rounds, through the ServerApp and ClientApp of any other run."""
    strategy = NoisyDescent(descent)

    def go_on() -> bool:
        refuse_faults(strategy)
        after_round()
        return True

    with local_grid(federation, descent.stack) as grid:
        server_app(strategy, go_on)(grid, context(SERVER))


@dataclass(frozen=True)
class Batcher:
    federation: Federation
    path: Path | None = None
    """A folder that the caller holds, for the checkpoint of the stack that is under way."""
    data: str = ""
    """The federation's fingerprint, which a checkpoint must match."""
    on_round: Callable[[float], object] = lambda settings: None
    """Told how many settings' worth of that stack is done."""

    def outcomes(self, plans: Plans) -> Iterator[dict[int, Outcome | FedgdError]]:
        """A stack at a time."""
        numbers = list(plans)
        for group in stackable(list(plans.values())):
            yield self._isolating({numbers[i]: plans[numbers[i]] for i in group})

    def _isolating(self, plans: Plans) -> dict[int, Outcome | FedgdError]:
        """A failure ends its whole stack, so each half runs again until the cause stands alone."""
        saved = self._saved
        try:
            return dict(self._run(plans, *saved))
        except (FedgdError, MemoryError, RuntimeError) as error:  # the last is torch's own
            if isinstance(error.__context__, OSError):  # the folder failed, and no setting did
                raise
            if len(plans) == 1:
                named = error if isinstance(error, FedgdError) else FedgdError(repr(error))
                return dict.fromkeys(plans, named)
        items, half = list(plans.items()), len(plans) // 2
        return self._isolating(dict(items[:half])) | self._isolating(dict(items[half:]))

    @cached_property
    def _saved(self) -> tuple[checkpoint.Parts, dict[str, Any]]:
        """What an earlier call left of the stack that it was running."""
        found = self.path and (self.path / folder.CHECKPOINT).exists()
        return checkpoint.load(self.path) if self.path and found else ({}, {})

    def _run(
        self, plans: Plans, saved: checkpoint.Parts, notes: dict[str, Any]
    ) -> dict[int, Outcome]:
        stack = Stack(list(plans.values()))
        descent = Descent(stack, Randomness(stack.first.scenario.seed))
        traces = [Trace(plan, self.federation) for plan in stack.plans]
        parts: dict[str, Descent | Trace] = {"descent": descent}
        parts |= {f"trace {number}": trace for number, trace in zip(plans, traces, strict=True)}
        due = next_checkpoint(time.perf_counter()) if self.path else math.inf

        def see() -> None:
            nonlocal due
            for index, trace in enumerate(traces):
                trace.see(descent.round, descent.w[stack.runs_of(index)])
            if self.path and (started := time.perf_counter()) > due:
                states = {name: part.state() for name, part in parts.items()}
                checkpoint.save(self.path, states, {"data": self.data})
                due = next_checkpoint(started)
            self.on_round(len(plans) * descent.round / stack.first.rounds)

        if saved.keys() == parts.keys() and notes["data"] == self.data:
            for name, part in parts.items():
                part.restore(saved[name])
        else:
            see()
        descend(descent, self.federation, see)
        return {n: Outcome(descent, index, traces[index]) for index, n in enumerate(plans)}

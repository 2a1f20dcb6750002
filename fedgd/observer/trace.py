"""The true loss along a run, and from it the quantities that the bounds speak of."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgd.data.federation import Federation, Rows
from fedgd.models.linear import Linear
from fedgd.observer import schedule
from fedgd.planning import Plan, pooled_objective
from fedgd.randomness import Floats, Ints, Randomness
from fedgd.theory.bounds import BOUNDS, Quantity
from fedgd.theory.objective import Objective, squares
from fedgd.theory.optimum import Optimum, find_optimum

NETWORK_ROWS = 1024
"""A look at a network reads this many training and test rows, the same ones each time."""
WAITING_BYTES = 1 << 25
ROUNDING = 1e-13
"""Of f, relative to f(w₀)."""
COLUMNS = ("objective", "gradient", "distance", "test_accuracy", "cosine", "smoothness")


def _thinned(rows: Rows, plan: Plan) -> tuple[Rows, slice]:
    stride = 1 if isinstance(plan.model, Linear) else max(1, len(rows) // NETWORK_ROWS)
    kept = slice(None, None, stride)
    return Rows(np.ascontiguousarray(rows.x[kept]), np.ascontiguousarray(rows.y[kept])), kept


class Trace:
    """For one plan's repeats. Without training rows, as in a deployment, it sees accuracy only."""

    def __init__(self, plan: Plan, federation: Federation) -> None:
        self.plan, self.federation = plan, federation
        self.pooled: Objective | None = None
        self._watched: Objective | None = None
        self._test, _ = _thinned(federation.test, plan)
        if len(federation.train):
            self.pooled = pooled_objective(plan.scenario, plan.facts, plan.model, federation.train)
            rows, kept = _thinned(federation.train, plan)
            weights = self.pooled.weights[kept]
            self._watched = replace(self.pooled, rows=rows, weights=weights / weights.sum())
        self.bounds = [b for b in BOUNDS if self.pooled and not b.obstacle(plan.problem)]
        """Those that apply and can be checked."""
        self._measures = {bound.quantity.measure for bound in self.bounds}
        self._repeats = 1 if plan.problem.exact and self.bounds else plan.repeats

        looked = schedule.looks(plan, len(self._watched.rows if self._watched else self._test))
        self._edges = schedule.stretches(plan, looked)
        self._lengths = np.diff(self._edges)
        self._stretch_of = np.repeat(np.arange(len(self._lengths)), self._lengths)
        self.is_look = np.isin(self._edges[:-1], looked)
        """For each stretch."""
        stream = Randomness(plan.scenario.seed).stream("observer")
        self.picks = self._edges[:-1, None] + stream.integers(self._lengths, self._repeats)
        """[stretches, repeats]: the round of the iterate that stands for each stretch."""
        self.table = {name: np.full(self.picks.shape, np.nan) for name in COLUMNS}
        self._start = plan.model.start()
        self._picked = self._last = np.tile(self._start, (self._repeats, 1))
        self._last_look = np.full((2, self._repeats, len(self._start)), np.nan)
        self._waiting: list[tuple[int, Floats]] = []
        self.round = 0

    @cached_property
    def optimum(self) -> Optimum | None:
        if self.plan.optimum or self.pooled is None:
            return self.plan.optimum
        return find_optimum(self.pooled, self.plan.problem.radius)

    def price_of_ball(self) -> float | None:
        """f* − inf f, where the ball holds the minimiser back and the free one can be certified."""
        held_back = self.pooled and self.optimum and self.optimum.on_boundary
        free = find_optimum(self.pooled, math.inf) if self.pooled and held_back else None
        return self.optimum.objective - free.objective if free and self.optimum else None

    def see(self, round: int, w: Floats) -> dict[str, float]:
        """Take the iterates after this round. At a look, returns their mean figures."""
        stretch, w, seen = self._stretch_of[round], w[: self._repeats], {}
        if self.is_look[stretch]:
            seen = self._look(stretch, w)
        elif self.bounds:
            self._picked = np.where((self.picks[stretch] == round)[:, None], w, self._picked)
            if round + 1 == self._edges[stretch + 1]:
                self._waiting.append((stretch, self._picked))
                if len(self._waiting) * w.nbytes > WAITING_BYTES:
                    self._catch_up()
        self.round, self._last = round, w
        return seen

    def _look(self, stretch: int, w: Floats) -> dict[str, float]:
        row = {name: column[stretch] for name, column in self.table.items()}
        if len(self._test) and self.plan.facts.labels:
            right = self.plan.model.predict(w, self._test.x) == self._test.y
            row["test_accuracy"][:] = right.mean(axis=1)
        if self._watched:
            row["objective"][:], gradient = self._watched.value_and_gradient(w)
            row["gradient"][:] = squares(gradient)
            if "distance" in self._measures and self.optimum:
                row["distance"][:] = squares(w - self.optimum.point)
            with np.errstate(all="ignore"):
                now = np.array([gradient, w])
                row["smoothness"][:] = np.sqrt(np.divide(*squares(now - self._last_look)))
                self._last_look = now
                if self.plan.problem.departure and stretch:
                    move, before = self._last - w, self._watched.value_and_gradient(self._last)[1]
                    row["cosine"][:] = (move * before).sum(1) / np.sqrt(
                        squares(move) * squares(before)
                    )
        means = {name: float(row[name].mean()) for name in ("objective", "test_accuracy")}
        return {name: mean for name, mean in means.items() if not math.isnan(mean)}

    def _catch_up(self) -> None:
        """Iterates between looks wait, so that they cost a run's rounds nothing."""
        if not self._waiting:
            return
        assert self._watched is not None
        stretches, iterates = zip(*self._waiting, strict=True)
        w, found = np.concatenate(iterates), {}
        if "distance" in self._measures and self.optimum:
            found["distance"] = squares(w - self.optimum.point)
        if "gradient" in self._measures:
            found["objective"], gradient = self._watched.value_and_gradient(w)
            found["gradient"] = squares(gradient)
        else:
            found["objective"] = self._watched.value(w)
        for name, values in found.items():
            self.table[name][list(stretches)] = values.reshape(len(stretches), -1)
        self._waiting = []

    def at_looks(self, name: str) -> tuple[Ints, Floats]:
        """The looks so far, and a column's values[looks, repeats]."""
        seen = self.is_look & (self._edges[:-1] <= self.round)
        return self._edges[:-1][seen], self._column(name)[seen]

    @property
    def rounding(self) -> float:
        return ROUNDING * float(self.table["objective"][0, 0])

    def _column(self, name: str) -> Floats:
        objective = self.table["objective"]
        if name == "gap":
            return np.asarray(
                np.maximum(objective - (self.optimum.lower_bound if self.optimum else np.nan), 0)
            )
        if name not in ("gradient sum", "descent"):
            return self.table[name]
        gradient = self.table["gradient"][:-1]
        if name == "gradient sum":
            after = gradient.cumsum(axis=0)
        else:
            drop = np.maximum(objective[:-1] - objective[1:] + self.rounding, 1e-300)
            after = np.maximum.accumulate(gradient / drop)
        return np.vstack([np.zeros_like(after[:1]), after])

    def starting(self, quantity: Quantity) -> float:
        """What an untrained model scores."""
        return float(self._column(quantity.measure)[0, 0])

    def curve(self, quantity: Quantity) -> tuple[Ints, Floats]:
        """The rounds t ≥ 1 at which the quantity is known, and its values[rounds, repeats]."""
        self._catch_up()
        problem, values, rounds = (
            self.plan.problem,
            self._column(quantity.measure),
            self._edges[:-1],
        )
        known = np.flatnonzero(
            (self.is_look | problem.exact) & (rounds > 0) & (rounds <= self.round)
        )
        if quantity.weights is None:
            return rounds[known], values[known]
        weights = quantity.weights(problem, self.picks) * (self.picks >= quantity.shift)
        sums = (values * weights * self._lengths[:, None]).cumsum(axis=0)[
            known - 1 + quantity.shift
        ]
        totals = quantity.weights(problem, np.arange(problem.rounds) + quantity.shift).cumsum()
        return rounds[known], sums / totals[rounds[known] - 1, None]

    def allowing(self, quantity: Quantity, bound: Floats) -> Floats:
        """The bound, plus what rounding and the certificate of f* may add to the measurement."""
        slack, error = (self.optimum.slack, self.optimum.error) if self.optimum else (0.0, 0.0)
        if quantity.measure == "distance":
            drift = ROUNDING * self.plan.rounds * math.sqrt(self.starting(quantity))
            return (np.sqrt(bound) + error + drift) ** 2 * (1 + 1e-9)
        return bound * (1 + 1e-9) + self.rounding + (slack if quantity.measure == "gap" else 0)

    def state(self) -> dict[str, NDArray[Any]]:
        # What waits is saved as it is: its rounding must not depend on when a checkpoint came.
        kept = {f"waiting {stretch}": w for stretch, w in self._waiting}
        kept |= {"picked": self._picked, "last": self._last, "last_look": self._last_look}
        return {"round": np.array([self.round]), "picks": self.picks, **kept, **self.table}

    def restore(self, state: dict[str, NDArray[Any]]) -> None:
        self.round, self.picks = int(state["round"][0]), state["picks"]
        self._picked, self._last = state["picked"], state["last"]
        self._last_look = state["last_look"]
        self.table = {name: state[name] for name in COLUMNS}
        stretches = sorted(int(key.split()[1]) for key in state if key.startswith("waiting"))
        self._waiting = [(stretch, state[f"waiting {stretch}"]) for stretch in stretches]

"""A node's own account of what it has released, over all runs and restarts."""

import json
import sqlite3
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path

import numpy as np

from fedgd.deployment.folders import Terms
from fedgd.errors import BudgetError
from fedgd.privacy.accounting import Release, composed_epsilon
from fedgd.randomness import Ints

Uses = Mapping[Release, Ints]
"""How often each of the node's clients has used each kind of release."""

UNPROTECTED = "nothing"
"""What a run with no noise hides. It is not held to the budget, but it ends the account."""
ROUNDING = 1 + 1e-9
SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
CREATE TABLE IF NOT EXISTS releases (
    run TEXT, release TEXT,
    neighbours TEXT,  -- the change in the data that the release hides
    round INTEGER,  -- the latest that was answered
    counts BLOB,  -- for each of the node's clients, as little-endian int64
    PRIMARY KEY (run, release)
);
"""


class Ledger:
    """Opened for one run, which plans some uses.

    The run is refused, now or at any later charge, unless the terms pay for all that it plans
    together with all that other runs have spent. So a run that cannot finish spends nothing.
    """

    def __init__(self, path: Path, terms: Terms, run: str, neighbours: str, planned: Uses) -> None:
        self.terms, self.run, self.neighbours, self.planned = terms, run, neighbours, planned
        self.used: Uses = {}
        self._round, self._most_planned = 0, max(int(n.max()) for n in planned.values())
        self._db = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
        self._db.executescript(SCHEMA)
        self._read()
        self._check()

    def charge(self, round: int, uses: Uses | None) -> None:
        """The uses are on disk when this returns.

        None pays for the whole run at once, which covers each of its rounds one time.
        """
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            if self._version != self._data_version():
                self._read()
            if uses is None and not self._round < round <= self._most_planned:
                raise BudgetError(f"round {round} is answered already, or is beyond the run's plan")
            used = self.planned if uses is None else {r: n + uses[r] for r, n in self.used.items()}
            if not self._checked or any((used[r] > self.planned[r]).any() for r in used):
                self._check(used)
            rows = [
                (self.run, _text(release), self.neighbours, round, counts.astype("<i8").tobytes())
                for release, counts in used.items()
            ]
            self._db.executemany("INSERT OR REPLACE INTO releases VALUES (?, ?, ?, ?, ?)", rows)
        self.used, self._round = used, round

    def _data_version(self) -> object:
        """It changes when another process writes."""
        return self._db.execute("PRAGMA data_version").fetchone()

    def _read(self) -> None:
        self._version, self._checked = self._data_version(), False
        used = {release: np.zeros_like(counts) for release, counts in self.planned.items()}
        self._elsewhere: list[tuple[Release, Ints]] = []
        self._other_neighbours: set[str] = set()
        for run, text, neighbours, round, blob in self._db.execute("SELECT * FROM releases"):
            release, counts = Release(**json.loads(text)), np.frombuffer(blob, "<i8")
            if run != self.run and self.terms.budget_per_run:
                continue
            self._other_neighbours |= {neighbours} - {self.neighbours}
            if run == self.run and release in used:
                used[release], self._round = counts, round
            else:
                self._elsewhere.append((release, counts))
        self.used = used

    def _check(self, used: Uses | None = None) -> None:
        if self.neighbours == UNPROTECTED:
            return
        for other in self._other_neighbours:
            raise BudgetError(
                f"its ledger has a run that hides {other}, and this one hides {self.neighbours}. "
                "No ε covers both. Its owner can move the ledger away, and so give up that account"
            )
        own = [(r, np.maximum(n, self.planned[r])) for r, n in (used or self.used).items()]
        delta, budget = self.terms.delta, self.terms.epsilon or 0.0
        needed = largest_epsilon([*self._elsewhere, *own], delta)
        if needed > budget * ROUNDING:
            spent = largest_epsilon([*self._elsewhere, *self.used.items()], delta)
            raise BudgetError(
                f"its budget is ε = {budget:g} at δ = {delta:g}, its ledger shows {spent:.4g} "
                f"spent, and this run would bring that to {needed:.4g}. Ask for a smaller "
                "privacy.epsilon, or have the node's owner raise terms.epsilon in its node.toml"
            )
        self._checked = True


def largest_epsilon(entries: list[tuple[Release, Ints]], delta: float) -> float:
    """Of any client. Those who have used the same releases count as the busiest among them."""
    table, largest = np.array([counts for _, counts in entries]), 0.0
    kinds, kind_of = np.unique(table > 0, axis=1, return_inverse=True)
    for kind in range(kinds.shape[1]):
        uses = Counter[Release]()
        for (release, _), counts in zip(entries, table, strict=True):
            uses[release] += int(counts[kind_of == kind].max())
        largest = max(largest, _epsilon(tuple(uses.items()), delta))
    return largest


_epsilon = lru_cache(maxsize=64)(composed_epsilon)


@lru_cache(maxsize=64)
def _text(release: Release) -> str:
    return json.dumps(asdict(release))

"""A least-squares problem with known answers: f(w) = ½(w − w*)ᵀH(w − w*), H diagonal."""

import numpy as np

from fedgd.data.federation import Facts, Federation, Rows
from fedgd.data.memory import check_memory
from fedgd.data.partition import DEFAULT_CLIENTS, client_names
from fedgd.errors import InputError
from fedgd.scenario import Scenario


def quadratic(scenario: Scenario) -> Federation:
    """Every client holds the d rows x_j = √(d·h_j)·e_j, y_j = x_jᵀw*, whose mean x xᵀ is H."""
    data, count = scenario.data, scenario.clients.count or DEFAULT_CLIENTS
    d = data.dimension
    check_memory(8 * count * d * d, f"{count:,} copies of a quadratic of dimension {d:,}")
    if data.condition < 1:
        raise InputError("data.condition is the largest eigenvalue over the smallest: at least 1")
    if isinstance(data.start, tuple) and len(data.start) != d:
        raise InputError(
            f"data.start has {len(data.start)} numbers, but data.dimension is {d}; they must agree"
        )
    error = np.array(data.start) if isinstance(data.start, tuple) else data.start / np.sqrt(d)
    lengths = np.sqrt(d * np.geomspace(1, 1 / data.condition, d))
    y = -lengths * error
    facts = Facts(
        shape=(d,),
        labels=None,
        row_norm=float(lengths.max()),
        target_bound=float(np.abs(y).max()),
        clients=client_names(count),
        sizes=np.full(count, d, np.int64),
        intercept=False,
        public=True,
    )
    train = Rows(np.tile(np.diag(lengths), (count, 1)), np.tile(y, count))
    return Federation(facts, train, Rows(np.empty((0, d)), np.empty(0)))

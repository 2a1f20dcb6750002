"""Loading where no one holds all the rows: a node reads its own, and a server its test rows.

Both take the coding from the scenario alone, so they agree on it without exchanging anything.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedgd.data.choosing import public_coding
from fedgd.data.coding import Coding
from fedgd.data.federation import Federation, Rows
from fedgd.data.loading import facts_of, federate, labelled
from fedgd.data.notes import PUBLIC_NOTES
from fedgd.data.readers import read_tables
from fedgd.data.sources import Source, assemble, read_source
from fedgd.data.table import Table, Words
from fedgd.errors import InputError
from fedgd.scenario import Clients, Data, Scenario


def load_node(
    scenario: Scenario, name: str, path: str | Path, coding: Mapping[str, Any] | None = None
) -> Federation:
    """One client's file. It trains on every row that the file itself does not mark as test.

    `coding` is a Federation's; left out, it is the scenario's public one.
    """
    whole = {"source": str(path), "test": None, "test_fraction": 0.0}
    data = scenario.data.model_copy(update=whole)
    scenario = scenario.model_copy(update={"data": data, "clients": Clients()})
    source = read_source(data, private=True)
    source = replace(source, owners=Words.repeated(name, len(source.table)))
    agreed = public_coding(scenario, source) if coding is None else Coding.model_validate(coding)
    return federate(scenario, source, agreed)


def load_server(scenario: Scenario, sizes: Mapping[str, int]) -> Federation:
    """The facts of clients with these names and training rows, and the rows of data.test."""
    data = scenario.data
    if data.test is None:
        source = _declared_source(data)
    else:
        tables = read_tables(data.test, data, "data.test")
        tables = [table for table in tables if table.is_test] or tables
        source = assemble([replace(table, is_test=True) for table in tables], data)
    coding = public_coding(scenario, source)
    none = Rows(np.empty((0, *coding.shape)), np.empty(0, np.int64 if coding.labels else float))
    test = none
    if data.test is not None:
        table = labelled(scenario, source)[0].table
        test = Rows(coding.x(table), coding.y(table, np.ones(len(table), np.bool_)))
    facts = facts_of(coding, tuple(sizes), np.array([*sizes.values()], np.int64))
    return Federation(facts, none, test, None, coding.model_dump(mode="json"), PUBLIC_NOTES)


def _declared_source(data: Data) -> Source:
    """A table with no rows, and the columns that the scenario declares."""
    names = [name for name in (*(data.columns or ()), *data.features) if name not in data.roles]
    if not names or ("*" in data.ranges and data.columns is None):
        raise InputError(
            "with no rows to read, the scenario must name every feature in data.ranges or"
            " data.categories, or give a data.test file that shows their names and shapes"
        )
    return Source(Table("the scenario", dict.fromkeys(names, np.empty(0))), data)

"""The steps from a source to a federation: read, split, code, deal."""

from dataclasses import replace

import numpy as np

from fedgd.data.bundled import CREDITS, bundled
from fedgd.data.cells import listed_level, listing, natural
from fedgd.data.choosing import fitted_coding, public_coding
from fedgd.data.coding import Coding
from fedgd.data.federation import Facts, Federation, Rows
from fedgd.data.notes import PUBLIC_NOTES, coding_notes
from fedgd.data.partition import client_names, deal, hold_out
from fedgd.data.quadratic import quadratic
from fedgd.data.sources import Source, read_source
from fedgd.data.table import Indices, Mask, Words
from fedgd.errors import InputError, count
from fedgd.scenario import Scenario
from fedgd.scenario.built_in import built_in_name

DEFAULT_TEST_FRACTION = 0.2


def load_federation(scenario: Scenario) -> Federation:
    """Read, split, code and deal the scenario's rows."""
    name = built_in_name(scenario.data.source)
    if name == "quadratic":
        return quadratic(scenario)
    if name is None:
        return federate(scenario, read_source(scenario.data, scenario.privacy is not None))
    ours = federate(scenario, bundled(name, scenario.data))
    notes = ours.notes if scenario.data.named else ()
    return replace(ours, facts=replace(ours.facts, public=True), notes=notes, credit=CREDITS[name])


def federate(scenario: Scenario, source: Source, coding: Coding | None = None) -> Federation:
    """Split, code and deal the rows. A `coding` that is given counts as public."""
    data, is_private = scenario.data, scenario.privacy is not None
    if coding is None and is_private:
        coding = public_coding(scenario, source)
    source, notes = labelled(scenario, source)
    table, rows = source.table, len(source.table)

    test = source.test
    if test is None:
        fraction = DEFAULT_TEST_FRACTION if data.test_fraction is None else data.test_fraction
        holders = None if source.owners is None else _clients(source.owners, slice(None))[1]
        test = hold_out(rows, fraction, data.seed, holders)
    if test.all():
        raise InputError(f"{table.name} has no training rows")
    train, tested = np.flatnonzero(~test), np.flatnonzero(test)

    is_fitted = coding is None
    if coding is None:
        coding, guesses = fitted_coding(scenario, source, ~test)
        notes += guesses
    y = coding.y(table, test)

    test_clients = None
    if source.owners is None:
        classes = None if coding.labels is None else len(coding.labels)
        owners = deal(y[train], classes, scenario.clients, data.seed)
        clients = client_names(int(owners.max()) + 1)
    else:
        clients, holders = _clients(source.owners, ~test)
        _check_named_clients(scenario, clients)
        owners = holders[train]
        if (holders[tested] >= 0).all():
            test_clients = holders[tested]
    order = np.concatenate([train[np.argsort(owners, kind="stable")], tested])
    places = np.empty(rows, np.int64)
    places[order] = np.arange(rows)
    x, y, cut = coding.x(table, places), y[order], len(train)
    training, testing = Rows(x[:cut], y[:cut]), Rows(x[cut:], y[cut:])

    facts = facts_of(coding, clients, np.bincount(owners))
    if is_fitted:
        facts = _measured(facts, training, coding)
        notes = [*table.notes, *notes, *coding_notes(scenario, source, coding, training, testing)]
    else:
        notes = list(PUBLIC_NOTES if data.ranges or data.categories else ())
    saved = coding.model_dump(mode="json")
    return Federation(facts, training, testing, test_clients, saved, tuple(notes))


def facts_of(coding: Coding, clients: tuple[str, ...], sizes: Indices) -> Facts:
    return Facts(coding.shape, coding.labels, coding.row_norm, coding.target_bound, clients, sizes)


def labelled(scenario: Scenario, source: Source) -> tuple[Source, list[str]]:
    """Without the rows that have no target, if the scenario lets them go."""
    table, name, data = source.table, source.target, scenario.data
    column = table.column(name)
    if isinstance(column, Words):
        listed = {*map(listed_level, (*data.categories.get(name, ()), *(data.positive or ())))}
        unlisted = np.array([level not in listed for level in column.levels()])
        missing = (np.isnan(column.values) & unlisted)[column.codes]
    else:
        missing = np.isnan(table.numbers(name))
    if not missing.any():
        return source, []
    first = int(missing.argmax())
    if missing.all():
        raise InputError(f"{table.name}: the target {name!r} has no values")
    # Dropping a row changes a client's size, which a private run publishes.
    if (data.unlabelled or ("drop" if scenario.privacy is None else "refuse")) == "refuse":
        remedy = 'Fill it in, or drop such rows with data.unlabelled = "drop"'
        raise table.error(first, name, f"the target is missing. {remedy}")
    note = f"Dropped {count(missing.sum(), 'row')} with no {name!r}"
    return source.take(np.flatnonzero(~missing)), [f"{note}; the first: {table.place(first)}."]


def _clients(owners: Words, train: Mask | slice) -> tuple[tuple[str, ...], Indices]:
    """The clients that have training rows, by name, and each row's index among them, or −1."""
    present = {word for word, n in zip(owners.words, owners.counts(train), strict=True) if n}
    index = {name: i for i, name in enumerate(sorted(sorted(present), key=natural))}
    return tuple(index), np.array([index.get(word, -1) for word in owners.words])[owners.codes]


def _check_named_clients(scenario: Scenario, clients: tuple[str, ...]) -> None:
    named = f"the data name {count(len(clients), 'client')} with training rows ({listing(clients)})"
    if scenario.clients.count not in (None, len(clients)):
        raise InputError(f"clients.count is {scenario.clients.count:,}, but {named}; leave it out")
    if scenario.clients.partition != "iid":
        raise InputError(f"clients.partition has no rows to deal, since {named}; leave it out")


def _measured(facts: Facts, train: Rows, coding: Coding) -> Facts:
    """With the training rows' own extremes in place of the coding's bounds."""
    if facts.labels is None:
        facts = replace(facts, target_bound=float(np.abs(train.y).max()))
    elif train.y.min() == train.y.max():
        raise InputError(
            f"every training row has the same class, {facts.labels[train.y[0]]!r}: nothing to learn"
        )
    if coding.unit_rows:
        return facts
    x = train.x.reshape(len(train), -1)
    squares = np.einsum("ij,ij->i", x, x, dtype=np.float64)
    return replace(facts, row_norm=float(np.sqrt(squares.max())))

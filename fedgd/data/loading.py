"""The steps from a source to a federation."""

import numpy as np

from fedgd.data.bundled import bundled
from fedgd.data.catalogue import BUILT_IN, built_in_name
from fedgd.data.federation import Facts, Federation, Rows
from fedgd.data.partition import client_names, deal, hold_out
from fedgd.data.quadratic import quadratic
from fedgd.errors import InputError
from fedgd.scenario import Scenario


def load(scenario: Scenario) -> Federation:
    data, name = scenario.data, built_in_name(scenario.data.source)
    if name is None:
        raise InputError(f"data.source must be one of {', '.join(BUILT_IN)}")
    if name == "quadratic":
        return quadratic(scenario)
    source = bundled(name)
    table = source.table
    ranges = data.ranges if data.scale == "none" else {**source.ranges, **data.ranges}
    labels = source.categories.get(source.target)
    names = [column for column in table.columns if not (labels and column == source.target)]
    low, high = np.array([ranges.get(column, (-np.inf, np.inf)) for column in names]).T
    values = np.column_stack([table.numbers(column) for column in names]).clip(low, high)
    if data.scale != "none":
        values, low, high = 2 * (values - low) / (high - low) - 1, low * 0 - 1, high * 0 + 1
    bounds = np.maximum(-low, high)
    d = len(table.columns) - 1
    x = values[:, :d]
    y = table.words(source.target).codes.astype(np.int64) if labels else values[:, d]
    row_norm, target_bound = float(np.linalg.norm(bounds[:d])), 1.0 if labels else bounds[d]
    if data.scale == "unit-rows":
        x, row_norm = x / np.linalg.norm(x, axis=1, keepdims=True), 1.0
    fraction = 0.2 if data.test_fraction is None else data.test_fraction
    test = hold_out(len(y), fraction, data.seed, None)
    owners = deal(y[~test], len(labels) if labels else None, scenario.clients, data.seed)
    train = np.flatnonzero(~test)[np.argsort(owners, kind="stable")]
    if scenario.privacy is None:
        row_norm = float(np.linalg.norm(x[train], axis=1).max())
        target_bound = 1.0 if labels else np.abs(y[train]).max()
    sizes = np.bincount(owners)
    clients = client_names(len(sizes))
    facts = Facts((d,), labels, row_norm, float(target_bound), clients, sizes, public=True)
    return Federation(facts, Rows(x[train], y[train]), Rows(x[test], y[test]), credit=source.credit)

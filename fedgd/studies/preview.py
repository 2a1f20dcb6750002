"""The verb `plan`: what a run promises, and where the rows may be read, what it should reach."""

from collections.abc import Mapping
from typing import Any

from fedgd.data.federation import Rows
from fedgd.planning import Plan
from fedgd.promise import promise
from fedgd.reporting.findings import Summary
from fedgd.scenario.files import Source, load_scenario
from fedgd.simulation import prepare
from fedgd.studies.forecast import NoForecast, final_gap

WITHHELD = "it would read the private rows, and nothing else here does; --forecast asks for it"


def plan(
    scenario: Source = None, set: Mapping[str, Any] | None = None, *, forecast: bool | None = None
) -> Summary:
    """What a run would add, spend and guarantee: its summary, without what it would measure.

    The `forecast` of the final gap is the observer's estimate. It reads the rows, so a private
    scenario on one's own data has it only when asked.
    """
    loaded = load_scenario(scenario, set)
    if loaded.deployment.nodes:
        from fedgd.deployment.writing import plan_deployment

        made, federation = plan_deployment(loaded)
    else:
        made, federation = prepare(loaded)
    return promise(made, federation) | {"forecast": _forecast(made, federation.train, forecast)}


def _forecast(made: Plan, rows: Rows, asked: bool | None) -> Summary:
    unread: Summary = {"gap": None, "observed": False}
    if not len(rows):
        return unread | {"reason": "the rows are on the nodes"}
    if asked is None and made.privacy and not made.facts.public:
        return unread | {"reason": WITHHELD}
    if asked is False:
        return unread | {"reason": "it was not asked for"}
    try:
        return {"gap": final_gap(made, rows), "observed": True, "reason": None}
    except NoForecast as obstacle:
        return {"gap": None, "observed": True, "reason": str(obstacle)}

"""The verb `plan`: what a run promises, and where the rows may be read, what it should reach."""

from collections.abc import Mapping
from typing import Any

from fedgd.promise import Summary, promise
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
    made, federation = prepare(load_scenario(scenario, set))
    gap, reason = None, None
    if forecast is None and made.privacy and not made.facts.public:
        reason = WITHHELD
    elif forecast is False:
        reason = "it was not asked for"
    else:
        try:
            gap = final_gap(made, federation.train)
        except NoForecast as obstacle:
            reason = str(obstacle)
    observed = forecast is not False and reason != WITHHELD
    entry = {"gap": gap, "reason": reason, "observed": observed}
    return promise(made, federation) | {"forecast": entry}

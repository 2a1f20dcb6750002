from typing import Annotated

import typer

import fedgd
from fedgd import folder, terminal
from fedgd.commands import JsonOption, ScenarioArgument, SetOption

ForecastOption = Annotated[
    bool | None,
    typer.Option(
        "--forecast/--no-forecast",
        help="Predict the final gap, which reads the rows. Left out: unless they are private.",
        show_default=False,
    ),
]


def command(
    scenario: ScenarioArgument = None,
    set: SetOption = None,
    forecast: ForecastOption = None,
    json: JsonOption = False,
) -> None:
    """Say what a run would add, spend and guarantee, without training.

    SCENARIO is a TOML file, or a name from `fedgd list`. Left out: "default".
    """
    from fedgd.scenario.files import load_scenario, parse_settings

    loaded = load_scenario(scenario, parse_settings(set or []))
    summary = fedgd.plan(loaded, forecast=forecast)
    if json:
        print(folder.to_json(summary), end="")
    else:
        terminal.show(summary, with_settings=True)

import fedgd
from fedgd import folder, terminal
from fedgd.commands import JsonOption, ScenarioArgument, SetOption


def command(
    scenario: ScenarioArgument = None, set: SetOption = None, json: JsonOption = False
) -> None:
    """Say what a run would add, spend and guarantee, without training."""
    from fedgd.scenario.files import load_scenario, parse_settings

    loaded = load_scenario(scenario, parse_settings(set or []))
    summary = fedgd.plan(loaded)
    if json:
        print(folder.to_json(summary), end="")
    else:
        terminal.show(summary, with_settings=True)

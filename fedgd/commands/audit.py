import typer

import fedgd
from fedgd import folder, terminal
from fedgd.commands import JsonOption, ScenarioArgument, SetOption


def command(
    scenario: ScenarioArgument = None, set: SetOption = None, json: JsonOption = False
) -> None:
    """Attack a private scenario's mechanism with canaries, and bound its ε from below.

    SCENARIO is a TOML file, or a name from `fedgd list`. Left out: "default".
    """
    from fedgd.reporting.findings import number, upward
    from fedgd.scenario.files import load_scenario, parse_settings

    loaded = load_scenario(scenario, parse_settings(set or []))
    found = fedgd.audit(loaded)
    if json:
        print(folder.to_json(found), end="")
    else:
        title = (
            f"The audit {'passed' if found['passed'] else 'FAILED'}: "
            f"ε ≥ {number(found['epsilon_lower_bound'])} with 95% confidence, against a claim of "
            f"{upward(found['epsilon'])} "
            f"(δ = {found['delta']:g}, {found['unit']}, {found['trust']})"
        )
        rows = [
            (
                "ok" if check["passed"] else "FAILED",
                f"{check['name']}: at least {number(max(check['found'], 0))}, "
                f"claimed at most {number(check['claimed'])}",
            )
            for check in found["checks"]
        ]
        terminal.table(title, rows)
        print(f"{found['runs']:,} runs in each world. An audit can expose a fault, not prove ε.")
    if not found["passed"]:
        raise typer.Exit(1)

from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import fedgd
from fedgd import folder, terminal
from fedgd.commands import JsonOption, ScenarioArgument, SetOption
from fedgd.errors import FedgdError, Interrupted


def command(
    scenario: ScenarioArgument = None,
    set: SetOption = None,
    out: Annotated[Path | None, typer.Option(help="The run folder. Left out: under runs/.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --out.")] = False,
    engine: Annotated[str, typer.Option(help="local, or ray for a cluster.")] = "local",
    json: JsonOption = False,
) -> None:
    """Train, check the guarantee, and write a run folder with a report.

    SCENARIO is a TOML file, or a name from `fedgd list`. Left out: "default".
    """
    from fedgd.reporting.findings import verdict
    from fedgd.scenario.files import load_scenario, parse_settings, scenario_name

    overrides = parse_settings(set or [])
    if not resume:
        load_scenario(scenario, overrides)  # a typing slip should not wait for torch
        out = out or folder.unused(f"{scenario_name(scenario)}-{datetime.now():%Y%m%d-%H%M%S}")
    try:
        with terminal.bar() as update:
            on_round = partial(terminal.show_round, update) if update else None
            result = fedgd.run(
                scenario, overrides, out=out, resume=resume, engine=engine, on_round=on_round
            )
    except Interrupted as stop:
        raise FedgdError(
            f"{stop} Its report is in {out}; add --resume --out {out} to go on."
        ) from None
    summary = result.summary
    if json:
        print(folder.to_json(summary), end="")
    else:
        terminal.show(summary, report=out / folder.REPORT if out else None)
    if verdict(summary) == "violated":
        raise typer.Exit(1)

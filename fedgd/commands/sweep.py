from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from fedgd import folder, terminal
from fedgd.commands import ScenarioArgument, SetOption
from fedgd.errors import FedgdError

OverOption = Annotated[
    list[str] | None,
    typer.Option("--over", metavar="KEY=V1,V2,...", help="Vary a key. Several: each combination."),
]


def command(
    scenario: ScenarioArgument = None,
    over: OverOption = None,
    set: SetOption = None,
    out: Annotated[Path | None, typer.Option(help="The folder. Left out: under runs/.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the one in --out.")] = False,
) -> None:
    """Vary scenario keys, with repeats, and draw what each setting costs.

    SCENARIO is a TOML file, or a name from `fedgd list`. Left out: "default".
    """
    from fedgd.scenario.files import parse_settings, scenario_name
    from fedgd.studies.settings import expand, parse_over

    varied, fixed = parse_over(over or []), parse_settings(set or [])
    if not resume:
        expand(scenario, varied, fixed)  # a typing slip should not wait for torch
        stamp = f"{datetime.now():%Y%m%d-%H%M%S}"
        out = out or folder.unused(f"{scenario_name(scenario)}-sweep-{stamp}")

    from fedgd.studies import conclusions
    from fedgd.studies.study import describe
    from fedgd.studies.sweeping import conduct

    try:
        with terminal.bar() as update:
            on_progress = partial(terminal.show_settings, update) if update else None
            study, _ = conduct(scenario, varied, fixed, out, resume, on_progress)
    except KeyboardInterrupt:
        raise FedgdError(f"Stopped by Ctrl-C; add --resume --out {out} to go on.") from None

    violated = [record for record in study.done if record.facts["verdict"] == "violated"]
    print(conclusions.headline(study))
    terminal.columns(conclusions.table(study))
    terminal.table(
        "",
        [
            *(("Finding", sentence) for sentence in conclusions.findings(study)),
            *(("Note", note) for note in conclusions.notes(study)),
            *(("Violated", describe(record)) for record in violated),
            *(("Failed", f"{describe(record)}: {record.error}") for record in study.failed),
        ],
    )
    print(f"Report: {(out or Path()) / folder.REPORT}")
    if violated or study.failed:
        raise typer.Exit(1)

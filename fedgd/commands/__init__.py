"""One module for each verb, and the arguments that they share."""

from typing import Annotated

import typer

ScenarioArgument = Annotated[
    str | None,
    typer.Argument(help="A TOML file, or a name from `fedgd list`.", show_default=False),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, such as privacy.epsilon=1."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print only the summary, as JSON.")]

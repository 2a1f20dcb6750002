"""One module for each verb, and the arguments that they share."""

from typing import Annotated

import typer

# An argument's own help does not reach the screen with the typer that Flower asks for, so each
# command's docstring describes its arguments.
ScenarioArgument = Annotated[str | None, typer.Argument(hidden=True)]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, such as privacy.epsilon=1."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print only the summary, as JSON.")]

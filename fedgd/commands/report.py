from pathlib import Path
from typing import Annotated

import typer

import fedgd


def command(folders: Annotated[list[Path], typer.Argument(help="A run folder.")]) -> None:
    """Write a run's report again, from its summary and history."""
    print(fedgd.report(*folders))

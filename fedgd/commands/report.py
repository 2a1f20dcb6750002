from pathlib import Path
from typing import Annotated

import typer

import fedgd


def command(
    folders: Annotated[list[Path], typer.Argument(hidden=True)],
    out: Annotated[
        Path | None, typer.Option(help="A new folder for the comparison. Left out: under runs/.")
    ] = None,
) -> None:
    """Write a folder's report again, or compare several runs in one.

    FOLDERS are a run's or a sweep's, or those of several runs.
    """
    print(fedgd.report(*folders, out=out))

from pathlib import Path
from typing import Annotated

import typer

from fedgd.commands import SetOption
from fedgd.errors import InputError


def command(
    folder: Annotated[Path, typer.Argument(hidden=True)],
    data: Annotated[list[str], typer.Argument(hidden=True)],
    out: Annotated[Path | None, typer.Option(help="A new CSV file. Left out: print.")] = None,
    set: SetOption = None,
) -> None:
    """Apply a run's model to new rows, and write its answers as CSV.

    FOLDER is a run's. DATA are files of new rows, which need no target.
    """
    import sys

    from fedgd.prediction import predictions
    from fedgd.scenario.files import parse_settings

    if out is not None and out.exists():
        raise InputError(f"{out} exists already; choose another name with --out")
    found = predictions(folder, data[0] if len(data) == 1 else data, parse_settings(set or []))
    for note in found.notes:
        print(f"Note: {note}", file=sys.stderr)
    if out is None:
        found.write(sys.stdout)
        return
    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("x", encoding="utf-8", newline="") as file:
        found.write(file)
    print(f"Wrote {len(found.values):,} predictions to {out}", file=sys.stderr)

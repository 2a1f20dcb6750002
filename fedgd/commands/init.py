from pathlib import Path
from typing import Annotated

import typer

from fedgd.commands import SetOption


def _listed(text: str | None) -> list[str] | None:
    return None if text is None else [part.strip() for part in text.split(",")]


def command(
    data: Annotated[list[str], typer.Argument(hidden=True)],
    target: Annotated[str | None, typer.Option(help="The column to predict.")] = None,
    out: Annotated[Path | None, typer.Option(help="Left out: DATA's name with .toml.")] = None,
    columns: Annotated[str | None, typer.Option(help="A,B,...: if there is no header.")] = None,
    positive: Annotated[str | None, typer.Option(help="A,B,...: labels that mean yes.")] = None,
    ignore: Annotated[str | None, typer.Option(help="A,B,...: columns to leave out.")] = None,
    client_column: Annotated[str | None, typer.Option(help="Who holds each row.")] = None,
    test: Annotated[str | None, typer.Option(help="A file of test rows.")] = None,
    set: SetOption = None,
) -> None:
    """Write a commented scenario for your own data, and say what it assumes.

    DATA is a file, or one file for each client.
    """
    import glob
    import shlex

    from fedgd.data.template import write_draft
    from fedgd.scenario.files import parse_settings

    if out is None:
        is_one = len(data) == 1 and not glob.has_magic(data[0])
        stem = Path(Path(data[0]).name.removesuffix(".gz")).stem if is_one else ""
        out = Path(f"{stem or 'scenario'}.toml")
    keys = {
        "source": data[0] if len(data) == 1 else data,
        "target": target,
        "columns": _listed(columns),
        "positive": _listed(positive),
        "ignore": _listed(ignore),
        "client_column": client_column,
        "test": test,
    }
    overrides = parse_settings(set or [])
    drafted = write_draft(keys, overrides, out)
    print(f"Wrote {out}, which assumes:")
    for note in drafted.notes:
        print(f"  - {note}")
    if any(key.startswith("privacy") for key in overrides):
        print("Replace its ranges and categories with public ones, and set drafted = false.")
    print(f"Check it, then: fedgd run {shlex.quote(str(out))}")

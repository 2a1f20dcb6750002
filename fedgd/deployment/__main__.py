"""The programs of a deployment: `python -m fedgd.deployment server|node|run FOLDER`."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from fedgd.deployment import jobs, services
from fedgd.deployment.folders import NodeFolder, ServerFolder
from fedgd.errors import FedgdError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
Folder = Annotated[Path, typer.Argument(exists=True, file_okay=False, resolve_path=True)]
LocalPort = Annotated[int, typer.Option(help="A loopback port for Flower's own use.")]


@app.command()
def server(
    folder: Folder,
    listen: Annotated[str, typer.Option(help="The address that nodes come in on.")] = "0.0.0.0",
    local_port: LocalPort = 8000,
) -> None:
    """Admit the nodes, and carry out the runs that are asked for."""
    services.serve(ServerFolder(folder), listen, local_port)


@app.command()
def node(folder: Folder, local_port: LocalPort = 9094) -> None:
    """Serve one node's data, on its own terms."""
    services.serve_node(NodeFolder(folder), local_port)


@app.command()
def run(
    folder: Folder,
    new: Annotated[bool, typer.Option("--new", help="Do not resume a run that stopped.")] = False,
) -> None:
    """Ask the server for a run, and exit with that run's status."""
    job = jobs.ask_for_run(ServerFolder(folder), new)
    print(job.message, file=sys.stderr if job.status else sys.stdout)
    if job.resumable:
        print(f"The next `run` resumes {job.run}; `run --new` starts afresh.", file=sys.stderr)
    raise typer.Exit(job.status or 0)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("fedgd").setLevel(logging.INFO)
    try:
        app()
    except FedgdError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)

import shlex
from pathlib import Path
from typing import Annotated

import typer

from fedgd.commands import ScenarioArgument, SetOption

OWNER_HELP = "The uid:gid that the containers run as. Left out: yours, or 1000:1000 for root."


def command(
    out: Annotated[Path, typer.Option(help="The new project's folder.")],
    scenario: ScenarioArgument = None,
    set: SetOption = None,
    nodes: Annotated[int | None, typer.Option(help="Deal the clients to this many nodes.")] = None,
    owner: Annotated[str | None, typer.Option(help=OWNER_HELP)] = None,
) -> None:
    """Write a docker-compose project, with a folder for the server and for each node."""
    from fedgd.deployment.folders import ServerFolder
    from fedgd.deployment.stored import read_rows
    from fedgd.deployment.writing import deploy
    from fedgd.scenario.files import parse_settings

    written = deploy(scenario, out, parse_settings(set or []), nodes=nodes, owner=owner)
    names = ", ".join([*written][:8]) + ", …" * (len(written) > 8)
    print(f"Wrote {out / 'server'}, and in {out / 'nodes'}: {names}.")
    if tested := len(read_rows(ServerFolder(out / "server").rows)):
        print(f"The server's folder has {tested:,} test rows, as they are.")
    print("Each node's node.toml has its privacy terms. To run it all on this machine:")
    print(f"    cd {shlex.quote(str(out))} && docker compose run --build --rm run")

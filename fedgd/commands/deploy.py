import shlex
from pathlib import Path
from typing import Annotated

import typer

from fedgd.commands import ScenarioArgument, SetOption


def command(
    out: Annotated[Path, typer.Option(help="The new project's folder.")],
    scenario: ScenarioArgument = None,
    set: SetOption = None,
    nodes: Annotated[int | None, typer.Option(help="Deal the clients to this many nodes.")] = None,
) -> None:
    """Write a docker-compose project, with a folder for the server and for each node."""
    from fedgd.deployment.folders import NodeFolder, ServerFolder
    from fedgd.deployment.stored import read_rows
    from fedgd.deployment.writing import deploy
    from fedgd.scenario.files import parse_settings

    written = deploy(scenario, out, parse_settings(set or []), nodes=nodes)
    names = ", ".join([*written][:8]) + ", …" * (len(written) > 8)
    print(f"Wrote {out / 'server'}, and in {out / 'nodes'}: {names}.")
    if tested := len(read_rows(ServerFolder(out / "server").rows)):
        print(f"The server's folder has {tested:,} test rows, as they are.")
    else:
        print("The server has no test rows, so its report will give no accuracy (see data.test).")
    for folder in written.values():
        own = NodeFolder(folder).settings().data
        if own and not Path(str(own.source)).is_absolute():
            print(f"{folder.name} expects its table at {folder / str(own.source)}.")
    print("Each node's node.toml has its privacy terms. To run it all on this machine:")
    print(f"    cd {shlex.quote(str(out))} && docker compose run --build --rm run")

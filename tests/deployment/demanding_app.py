"""In place of server/app.py: it tries each scenario in its folder's tries/ on the same nodes.

They share one Flower run and one stream, since a launch takes seconds.
"""

import json
import os
import shutil
from pathlib import Path

from flwr.serverapp import ServerApp

from fedgd.deployment.folders import ServerFolder
from fedgd.deployment.jobs import Job
from fedgd.deployment.server_app import serve_run
from fedgd.deployment.stream import streamed
from fedgd.errors import BudgetError

app = ServerApp()


@app.main()
def main(grid, context):
    server, refusals, heard = ServerFolder(Path(os.environ["FEDGD_SERVER"])), {}, set()

    def listening(messages, timeout=None):
        replies = ask(messages, timeout=timeout)
        for reply in replies:
            records = reply.content.values() if reply.has_content() else ()
            heard.update(key for record in records for key in record)
        return replies

    with streamed(grid, 10_000) as stream:
        ask, stream.send_and_receive = stream.send_and_receive, listening
        for scenario in sorted(server.path.glob("tries/*.toml")):
            shutil.copy(scenario, server.scenario)
            if scenario.stem.startswith("open-"):  # the node's owner has changed their mind
                terms = server.path.parent / "nodes/node-1/node.toml"
                terms.write_text(
                    terms.read_text().replace("no_privacy = false", "no_privacy = true")
                )
            try:
                serve_run(stream, server, server.runs / scenario.stem, "127.0.0.1")
            except BudgetError as refusal:
                refusals[scenario.stem] = str(refusal)
    Job(context.run_config["out"], 0, json.dumps([refusals, sorted(heard)])).save(server.runs)

"""The ServerApp as Flower's runtime loads it: for a server's folder, or for a simulation."""

import contextlib
import io
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

from flwr.app import ConfigRecord, Context
from flwr.serverapp import Grid, ServerApp

from fedgd import checkpoint, folder, simulation, terminal, wire
from fedgd.data.federation import Federation, Rows
from fedgd.deployment.folders import ServerFolder
from fedgd.deployment.guard import deployed_plan, landmarks
from fedgd.deployment.jobs import Job, new_run_name
from fedgd.deployment.partitions import simulated_scenario
from fedgd.deployment.roster import RosterGrid
from fedgd.deployment.stored import read_facts, read_rows
from fedgd.deployment.stream import streamed
from fedgd.errors import FedgdError
from fedgd.result import Result
from fedgd.scenario.files import load_scenario, to_toml
from fedgd.stack import Stack
from fedgd.training import OnRound, Progress, Training

log = logging.getLogger(__name__)


def deployed_server_app() -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        # Flower starts a process for each run, so this is the program's own logging to set up.
        logging.getLogger("fedgd").addHandler(logging.StreamHandler())
        logging.getLogger("fedgd").setLevel(logging.INFO)
        logging.getLogger("flwr").addFilter(_is_unexplained)
        name = str(context.run_config["out"]) or new_run_name()
        try:
            if "FEDGD_SERVER" in os.environ:
                _carry_out(grid, ServerFolder(Path(os.environ["FEDGD_SERVER"])), name)
            else:
                _simulate(grid, context, Path.cwd() / "runs" / name)
        except FedgdError as error:
            log.error("%s", error)
            raise

    return app


def _is_unexplained(record: logging.LogRecord) -> bool:
    """fedgd's own errors say what is wrong, and need no traceback."""
    return not (record.exc_info and isinstance(record.exc_info[1], FedgdError))


def _simulate(grid: Grid, context: Context, out: Path) -> None:
    scenario = simulated_scenario(str(context.run_config["scenario"]), context.run_id)
    folder.refuse_if_used(out)
    plan, federation = simulation.prepare(scenario)
    with folder.held(out, resume=False):
        training = Training(plan, federation, out, _progress())
        result = training.run(lambda stack, done: contextlib.nullcontext(grid))
    terminal.show(result.summary, report=out / folder.REPORT)


def _carry_out(grid: Grid, server: ServerFolder, name: str) -> None:
    """Leave the outcome where `run` waits for it, and let Flower know of a failure too."""
    out, status = server.runs / name, 0
    try:
        summary = serve_run(grid, server, out, os.environ.get("FEDGD_LISTEN", "0.0.0.0")).summary
        with contextlib.redirect_stdout(io.StringIO()) as text:
            terminal.show(summary)
        message = f"{text.getvalue()}Report: runs/{name}/{folder.REPORT}, in the server's folder"
        status = int(summary["second_moment"]["verdict"] == "violated")
    except FedgdError as error:
        status, message = error.exit_status, str(error)
    # A run that was refused before its first round has nothing worth going on with.
    begun = (out / folder.LEDGER).exists() and (out / folder.LEDGER).stat().st_size
    resumable = (out / folder.CHECKPOINT).exists() and bool(status != 2 or begun)
    if Job.latest(server.runs) == Job(name):
        Job(name, status, message, resumable).save(server.runs)
    elif not status:
        log.info("%s", message)  # someone used `flwr run` directly
    if status:
        raise FedgdError(message)


def serve_run(grid: Grid, server: ServerFolder, out: Path, listen: str) -> Result:
    """Run the server's scenario on the nodes of `grid`, or go on with the run in `out`."""
    facts, coding, credit = read_facts(server.facts)
    test, members = read_rows(server.rows), server.members()
    federation = Federation(facts, Rows(test.x[:0], test.y[:0]), test, coding=coding, credit=credit)
    plan = deployed_plan(load_scenario(server.scenario), facts)
    settings = plan.scenario.deployment
    unlisted = plan.scenario.model_copy(update={"deployment": type(settings)()})
    description = ConfigRecord(
        {
            "name": out.name,
            "scenario": to_toml(unlisted),
            "landmarks": " ".join(map(repr, landmarks(plan))),
        }
    )

    @contextlib.contextmanager
    def connect(stack: Stack, rounds_done: int) -> Iterator[Grid]:
        log.info("Run %s, from round %d: waiting for the nodes", out.name, rounds_done + 1)
        limit = wire.reply_bytes(plan.model.size)
        with (
            streamed(grid, limit, listen, settings.stream_port)
            if settings.transport == "stream"
            else contextlib.nullcontext(grid)
        ) as transport:
            yield RosterGrid(transport, members, settings, description)

    with folder.held(out, resume=True):
        if (out / folder.SCENARIO).exists():
            checkpoint.check_unchanged(out, plan.scenario)
            if (out / folder.SUMMARY).exists() and not (out / folder.CHECKPOINT).exists():
                return simulation.finished(out, plan, federation)
        return Training(plan, federation, out, _progress()).run(connect)


def _progress() -> OnRound:
    """A line every few seconds."""
    due = 0.0

    def on_round(now: Progress) -> None:
        nonlocal due
        if time.monotonic() >= due or now.round == now.rounds:
            due = time.monotonic() + 3
            log.info("Round %d of %d", now.round, now.rounds)

    return on_round

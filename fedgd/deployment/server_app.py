"""The ServerApp as Flower's runtime loads it: for a server's folder, or for a simulation."""

import contextlib
import io
import logging
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

from flwr.app import ConfigRecord, Context
from flwr.serverapp import Grid, ServerApp

from fedgd import checkpoint, folder, simulation, terminal
from fedgd.data.federation import Federation, Rows
from fedgd.deployment.folders import ServerFolder
from fedgd.deployment.guard import deployed_plan, landmarks
from fedgd.deployment.jobs import Job, new_run_name
from fedgd.deployment.messages import MessageGrid
from fedgd.deployment.partitions import simulated_scenario
from fedgd.deployment.roster import RosterGrid
from fedgd.deployment.stored import read_facts, read_rows, shared_digest
from fedgd.deployment.stream import streamed
from fedgd.errors import DivergenceError, FedgdError
from fedgd.planning import Plan
from fedgd.result import Result
from fedgd.rounds import wire
from fedgd.rounds.stack import Stack
from fedgd.scenario import Deployment
from fedgd.scenario.files import load_scenario, to_toml
from fedgd.training import OnRound, Progress, Training

log = logging.getLogger(__name__)

RUN_ID = "run-id"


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
        result = training.run(lambda stack: contextlib.nullcontext(grid))
    terminal.show(result.summary, report=out / folder.REPORT)


def _carry_out(grid: Grid, server: ServerFolder, name: str) -> None:
    """Leave the outcome where `run` waits for it, and let Flower know of a failure too."""
    out, status = server.runs / name, 0
    server.log(name).parent.mkdir(parents=True, exist_ok=True)
    lines = logging.FileHandler(server.log(name), encoding="utf-8")
    logging.getLogger("fedgd").addHandler(lines)
    try:
        summary = serve_run(grid, server, out, os.environ.get("FEDGD_LISTEN", "0.0.0.0")).summary
        with contextlib.redirect_stdout(io.StringIO()) as text:
            terminal.show(summary)
        message = f"{text.getvalue()}Report: runs/{name}/{folder.REPORT}, in the server's folder"
        status = int(summary["second_moment"]["verdict"] == "violated")
    except DivergenceError as error:
        status, message = error.exit_status, f"{error} Or else a node sent a false reply."
    except FedgdError as error:
        status, message = error.exit_status, str(error)
    logging.getLogger("fedgd").removeHandler(lines)
    # A run that was refused before its first round has nothing worth going on with.
    resumable = (out / folder.CHECKPOINT).exists() and bool(status != 2 or _has_begun(out))
    if Job.latest(server.runs) == Job(name):
        Job(name, status, message, resumable).save(server.runs)
    elif not status:
        log.info("%s", message)  # someone used `flwr run` directly
    if status:
        raise FedgdError(message)


def serve_run(grid: Grid, server: ServerFolder, out: Path, listen: str) -> Result:
    """Run the server's scenario on the nodes of `grid`, or go on with the run in `out`."""
    scenario = load_scenario(server.scenario)
    facts, coding, credit = read_facts(server.facts, scenario)
    test, members = read_rows(server.rows), server.members()
    exposed = bool(scenario.privacy and len(test) and not facts.public)
    notes = (f"The server holds the {len(test):,} test rows, which ε does not protect.",) * exposed
    federation = Federation(facts, Rows(test.x[:0], test.y[:0]), test, None, coding, notes, credit)
    plan, settings = deployed_plan(scenario, facts), scenario.deployment

    @contextlib.contextmanager
    def connect(stack: Stack) -> Iterator[Grid]:
        first = training.descent.round + 1
        log.info("Run %s, from round %d: waiting for the nodes", out.name, first)
        with _transport(grid, server, plan, listen) as transport:
            yield RosterGrid(transport, members, settings, _describe(plan, server, out))

    names, progress, told = {member.hosted: member.name for member in members}, _progress(), 0

    def on_round(now: Progress) -> None:
        nonlocal told
        # A lost reply shows who was asked in its round, so a secret cohort's are not logged.
        faults = [] if plan.privacy and plan.privacy.hides_cohort else training.strategy.faults
        for fault in faults[told:]:
            if fault.round == now.round:
                log.warning("Round %d, node %s: %s", now.round, names[fault.clients], fault.reason)
        told = len(faults)
        progress(now)

    with folder.held(out, resume=True):
        if (out / folder.SCENARIO).exists():
            checkpoint.check_unchanged(out, plan.scenario)
            if folder.is_finished(out):
                return simulation.finished(out, plan, federation)
        training = Training(plan, federation, out, on_round)
        return training.run(connect)


def _transport(
    grid: Grid, server: ServerFolder, plan: Plan, listen: str
) -> contextlib.AbstractContextManager[Grid]:
    settings, limit = plan.scenario.deployment, wire.reply_bytes(plan.model.size)
    if settings.transport == "stream":
        return streamed(grid, limit, listen, settings.stream_port)
    limit *= 2  # room for the envelopes that Flower puts around each part
    folder.write(server.reply_limit, str(limit))
    return contextlib.nullcontext(MessageGrid(grid, limit))


def _describe(plan: Plan, server: ServerFolder, out: Path) -> ConfigRecord:
    """What each node needs to plan the run for itself."""
    # Ledgers know a run by this and not by its folder's name, which a later run could have too.
    if not (out / RUN_ID).exists():
        folder.write(out / RUN_ID, f"{out.name} {secrets.token_hex(16)}")
    return ConfigRecord(
        {
            "id": (out / RUN_ID).read_text(encoding="utf-8"),
            "scenario": to_toml(plan.scenario.model_copy(update={"deployment": Deployment()})),
            "digest": shared_digest(server.facts, plan.scenario),
            "landmarks": " ".join(map(repr, landmarks(plan))),
        }
    )


def _has_begun(out: Path) -> bool:
    try:
        return bool(checkpoint.load(out)[0]["descent"]["round"][0])
    except FedgdError:
        return False


def _progress() -> OnRound:
    """A line every few seconds."""
    due = 0.0

    def on_round(now: Progress) -> None:
        nonlocal due
        if time.monotonic() >= due or now.round == now.rounds:
            due = time.monotonic() + 3
            log.info("Round %d of %d", now.round, now.rounds)

    return on_round

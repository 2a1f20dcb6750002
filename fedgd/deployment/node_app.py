"""The ClientApp as Flower's runtime loads it: for a node's folder, or for a simulated node."""

import logging
import sqlite3
import tomllib
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from fedgd.data.federation import Facts, Rows
from fedgd.data.nodes import load_node
from fedgd.deployment import partitions
from fedgd.deployment.folders import NodeFolder, NodeSettings
from fedgd.deployment.guard import GuardedBlock, deployed_plan, landmarks
from fedgd.deployment.roster import RUN
from fedgd.deployment.stored import moved_model, read_facts, read_rows, shared_digest
from fedgd.deployment.stream_node import accept_streams
from fedgd.errors import FedgdError, InputError
from fedgd.node.client import Host, client_app
from fedgd.rounds.wire import FAILED, REFUSED, printable
from fedgd.scenario import Scenario
from fedgd.scenario.files import load_scenario

log = logging.getLogger(__name__)


def deployed_client_app() -> ClientApp:
    admitted: dict[tuple[str, ...], GuardedBlock] = {}

    def host(context: Context) -> Host:
        if "folder" not in context.node_config:
            return partitions.simulated_host(context)
        if RUN not in context.state:
            raise InputError("it holds real data, and the run is a simulation")
        run = context.state.config_records[RUN]
        request = tuple(str(run[key]) for key in ("id", "scenario", "digest", "landmarks"))
        if request not in admitted:
            admitted.clear()
            admitted[request] = _admit(
                NodeFolder(Path(str(context.node_config["folder"]))), *request
            )
        return admitted[request]

    return accept_streams(client_app(host, _discreetly))


def _discreetly(request: Message, context: Context, handle: ClientAppCallable) -> Message:
    """A mod that hands the run's description on, and keeps unforeseen errors' texts at home."""
    try:
        if RUN in request.content:
            context.state[RUN] = request.content[RUN]
        return handle(request, context)
    except FedgdError as refusal:
        log.warning("Refused: %s", refusal)
        return Message(Error(REFUSED, printable(str(refusal))), reply_to=request)
    except Exception as error:
        log.exception("No answer")
        return Message(Error(FAILED, f"it raised {type(error).__name__}"), reply_to=request)


def _admit(folder: NodeFolder, run: str, text: str, digest: str, expected: str) -> GuardedBlock:
    settings = folder.settings()
    scenario = moved_model(load_scenario(tomllib.loads(text)), folder.path)
    facts, coding, _ = read_facts(folder.facts, scenario)
    if shared_digest(folder.facts, scenario) != digest:
        raise InputError("its facts.json, model file or version of fedgd differs from the server's")
    plan = deployed_plan(scenario, facts)
    if not np.allclose(landmarks(plan), np.array(expected.split(), float), rtol=1e-6, atol=0):
        raise InputError("its plan differs from the server's. Give both the same libraries")
    try:
        return GuardedBlock(folder, run, plan, _own_rows(folder, settings, facts, coding))
    except sqlite3.Error as error:
        raise InputError(f"its ledger cannot be used: {error}") from None


def _own_rows(
    folder: NodeFolder, settings: NodeSettings, facts: Facts, coding: dict[str, Any]
) -> Rows:
    """Which file is read, and how, is for the node's settings alone to say."""
    try:
        if settings.data is None:
            rows = read_rows(folder.rows)
        else:
            own = Scenario(data=settings.data.anchored(folder.path))
            rows = load_node(own, settings.name, str(own.data.source), coding).train
        listed = facts.sizes[settings.hosted.start : settings.hosted.stop].sum()
        if len(rows) != listed:
            raise InputError(f"It has {len(rows)} training rows, and the scenario lists {listed}.")
    except (InputError, OSError) as error:
        # Such a message quotes cells, so only the node's own log has it.
        log.error("Cannot use this node's data. %s", error)
        raise InputError("its data cannot be used; its own log says why") from None
    return rows

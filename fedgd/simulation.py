"""A federation whose rows are all on this machine: its plan, and one node to host it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import safetensors.torch
from flwr.serverapp import Grid

from fedgd import folder
from fedgd.data import load_federation
from fedgd.data.federation import Federation
from fedgd.errors import InputError
from fedgd.loops import skipping_zeros
from fedgd.models import build_model
from fedgd.node.block import Block
from fedgd.node.client import client_app
from fedgd.planning import Plan, make_plan
from fedgd.privacy.mechanism import check_combination
from fedgd.randomness import Randomness
from fedgd.result import Result
from fedgd.rounds.grid import LocalGrid
from fedgd.rounds.stack import Stack
from fedgd.scenario import Scenario


def prepare(scenario: Scenario) -> tuple[Plan, Federation]:
    if scenario.deployment.nodes:
        raise InputError("deployment.nodes keeps the rows on the nodes; use `fedgd deploy`")
    check_combination(scenario)
    federation = load_federation(scenario)
    model = build_model(scenario, federation.facts)
    return make_plan(scenario, federation.facts, model, federation.train), federation


@contextlib.contextmanager
def local_grid(federation: Federation, stack: Stack) -> Iterator[Grid]:
    """One node, which hosts every client."""
    everyone = range(len(federation.facts.sizes))
    block = Block(stack, federation.train, everyone, Randomness(stack.first.scenario.seed))
    with skipping_zeros():
        yield LocalGrid(client_app(lambda context: block))


def finished(path: Path, made: Plan, federation: Federation) -> Result:
    summary, model = folder.read_summary(path), made.model.module(made.model.start())
    if summary["stopped"]:
        raise InputError(f"{path} cannot go on. {summary['stopped']}")
    model.load_state_dict(safetensors.torch.load_file(path / folder.MODEL))
    return Result(summary, folder.read_history(path), model, federation.coding, made.scenario, path)

"""The verb `run`: a scenario whose clients all live on this machine."""

import contextlib
import os
import secrets
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
from flwr.serverapp import Grid

from fedgd import checkpoint, folder
from fedgd.block import Block
from fedgd.client import client_app
from fedgd.data import load_federation
from fedgd.data.federation import Federation
from fedgd.errors import InputError, nearest
from fedgd.grid import LocalGrid
from fedgd.models import build_model
from fedgd.planning import Plan, make_plan
from fedgd.privacy.mechanism import check_combination
from fedgd.randomness import Randomness
from fedgd.result import Result
from fedgd.scenario import Scenario
from fedgd.scenario.files import Source, load_scenario
from fedgd.stack import Stack
from fedgd.training import OnRound, Training


def prepare(scenario: Scenario) -> tuple[Plan, Federation]:
    if scenario.deployment.nodes:
        raise InputError("deployment.nodes keeps the rows on the nodes; use `fedgd deploy`")
    check_combination(scenario)
    federation = load_federation(scenario)
    model = build_model(scenario, federation.facts)
    return make_plan(scenario, federation.facts, model, federation.train), federation


@contextlib.contextmanager
def local_grid(federation: Federation, stack: Stack, rounds_done: int) -> Iterator[Grid]:
    """One node, which hosts every client."""
    everyone = range(len(federation.facts.sizes))
    block = Block(stack, federation.train, everyone, Randomness(stack.first.scenario.seed))
    yield LocalGrid(client_app(lambda context: block))


def ray_grid(
    federation: Federation, stack: Stack, rounds_done: int
) -> contextlib.AbstractContextManager[Grid]:
    from fedgd.deployment import ray_engine

    return ray_engine.ray_grid(federation, stack)


ENGINES = {"local": local_grid, "ray": ray_grid}


def run(
    scenario: Source = None,
    set: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    engine: str = "local",
    on_round: OnRound | None = None,
) -> Result:
    """Run a scenario: a TOML file, a shipped name, or a dict. `set` overrides dotted keys.

    With `out` it writes a run folder there, and with `resume` it goes on with the one there.
    """
    path = None if out is None else Path(out)
    if engine not in ENGINES:
        raise InputError(
            f'there is no engine "{engine}"; did you mean "{nearest(engine, ENGINES)}"?'
        )
    if resume and path is None:
        raise InputError("--resume needs --out, the folder of the run")
    if resume and path and scenario is None:
        scenario = checkpoint.stored_scenario(path)
    loaded = load_scenario(scenario, set)
    begun = path if resume and path and (path / folder.SCENARIO).exists() else None
    if loaded.seed is None and loaded.privacy is None:
        # Nothing here is secret, so the entropy is kept and scenario.toml can repeat the run.
        seed = checkpoint.stored_scenario(begun).get("seed") if begun else secrets.randbits(48)
        loaded = loaded.model_copy(update={"seed": seed})
    if begun:
        checkpoint.check_unchanged(begun, loaded)
    elif path:
        folder.refuse_if_used(path)
    made, federation = prepare(loaded)
    with folder.held(path, resume) if path else contextlib.nullcontext():
        if begun and (begun / folder.SUMMARY).exists() and not (begun / folder.CHECKPOINT).exists():
            return finished(begun, made, federation)
        return Training(made, federation, path, on_round).run(partial(ENGINES[engine], federation))


def finished(path: Path, made: Plan, federation: Federation) -> Result:
    summary, model = folder.read_summary(path), made.model.module(made.model.start())
    if summary["stopped"]:
        raise InputError(f"{path} cannot go on. {summary['stopped']}")
    model.load_state_dict(safetensors.torch.load_file(path / folder.MODEL))
    return Result(summary, folder.read_history(path), model, federation.coding, made.scenario, path)

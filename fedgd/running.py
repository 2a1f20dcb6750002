"""The verb `run`: a scenario taken through its rounds, on one of the engines."""

import contextlib
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from fedgd import checkpoint, folder
from fedgd.data.federation import Federation
from fedgd.errors import InputError, nearest
from fedgd.result import Result
from fedgd.rounds.stack import Stack
from fedgd.scenario.files import Source, load_scenario
from fedgd.simulation import finished, local_grid, prepare
from fedgd.training import OnRound, Training


def ray_grid(federation: Federation, stack: Stack) -> contextlib.AbstractContextManager[Grid]:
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
    begun = checkpoint.begun(path, resume)
    if resume and path and scenario is None:
        scenario = checkpoint.stored_scenario(path)
    loaded = load_scenario(scenario, set)
    if loaded.seed is None and loaded.privacy is None:
        loaded = loaded.model_copy(update={"seed": checkpoint.kept_seed(begun)})
    if begun:
        checkpoint.check_unchanged(begun, loaded)
    elif path:
        folder.refuse_if_used(path)
    made, federation = prepare(loaded)
    with folder.held(path, resume) if path else contextlib.nullcontext():
        if begun and folder.is_finished(begun):
            return finished(begun, made, federation)
        return Training(made, federation, path, on_round).run(partial(ENGINES[engine], federation))

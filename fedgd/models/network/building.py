"""From a scenario's [model] table to a Network."""

import inspect
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedgd.data.federation import Facts
from fedgd.errors import InputError
from fedgd.models.base import find_device
from fedgd.models.network import architectures
from fedgd.models.network.dropout import seeded
from fedgd.models.network.losses import named_loss
from fedgd.models.network.model import Network
from fedgd.models.precision import full_precision
from fedgd.randomness import Randomness
from fedgd.scenario import Scenario
from fedgd.scenario.data import InMemory
from fedgd.scenario.training import NETWORKS

MAX_PARAMETERS = 250_000_000


def build_network(scenario: Scenario, facts: Facts) -> Network:
    table, device = scenario.model, find_device(scenario.device)
    for key, value in (("name", table.name), ("loss", table.loss)):
        if isinstance(value, str) and value.startswith(InMemory.PREFIX):
            raise InputError(
                f"model.{key} was an object given from Python, which a file cannot hold. Pass it "
                f'again from Python, or name it as "my_file.py:name".'
            )
    if torch.is_inference_mode_enabled():
        raise InputError("A network cannot be trained inside torch.inference_mode().")
    outputs = len(facts.labels) if facts.labels else 1
    with seeded(Randomness(scenario.data.seed).stream("start").seed(), device):
        name, module = _module(scenario, facts.shape, outputs)
        loss = named_loss(table.loss) if isinstance(table.loss, str) else table.loss
        module, private = module.to(device, torch.float32), scenario.privacy is not None
        try:
            if any(nn.parameter.is_lazy(p) for p in module.parameters()):
                module(torch.zeros(2, *facts.shape, device=device))
            with full_precision(device):
                return Network(name, module, loss, facts, private)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"The model cannot be trained: {architectures.describe(error)}"
            ) from error


def _module(scenario: Scenario, shape: tuple[int, ...], outputs: int) -> tuple[str, nn.Module]:
    source: Any = scenario.model.name
    if not isinstance(source, str):
        name = getattr(source, "__name__", type(source).__name__)
        return name, architectures.own_module(source, shape, outputs)
    if source not in NETWORKS:
        found = architectures.load(source, "model.name")
        return Path(source).name, architectures.own_module(found, shape, outputs)
    build = getattr(architectures, source)
    options = {key: value for key, value in scenario.model if value is not None}
    options = {key: options[key] for key in inspect.signature(build).parameters if key in options}
    with torch.device("meta"):
        size = sum(p.numel() for p in build(shape, outputs, **options).parameters())
    if size > MAX_PARAMETERS:
        raise InputError(
            f"this {source} would have {size:,} parameters, and the limit is {MAX_PARAMETERS:,}. "
            f"Lower model.hidden."
        )
    return source, build(shape, outputs, **options)

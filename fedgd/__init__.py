"""Federated noisy gradient descent that states its privacy and its guarantee, then checks them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedgd.errors import BudgetError, DivergenceError, FedgdError, InputError

if TYPE_CHECKING:
    from fedgd.auditing import audit as audit
    from fedgd.catalogue import list as list
    from fedgd.data.template import init as init
    from fedgd.deployment.writing import deploy as deploy
    from fedgd.prediction import predict as predict
    from fedgd.result import Result as Result
    from fedgd.running import run as run
    from fedgd.scenario import Scenario as Scenario
    from fedgd.scenario.files import load_scenario as load_scenario
    from fedgd.studies.preview import plan as plan
    from fedgd.studies.reports import report as report
    from fedgd.studies.sweeping import sweep as sweep

__all__ = ["BudgetError", "DivergenceError", "FedgdError", "InputError"]

# Imported on first use, because torch takes seconds. No module may share a name with these.
_HOMES = {
    "Result": "result",
    "Scenario": "scenario",
    "audit": "auditing",
    "deploy": "deployment.writing",
    "init": "data.template",
    "list": "catalogue",
    "load_scenario": "scenario.files",
    "plan": "studies.preview",
    "predict": "prediction",
    "report": "studies.reports",
    "run": "running",
    "sweep": "studies.sweeping",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("fedgd")
    if name not in _HOMES:
        raise AttributeError(f"module 'fedgd' has no attribute {name!r}")
    return getattr(import_module(f"fedgd.{_HOMES[name]}"), name)


def __dir__() -> Any:
    return sorted([*__all__, *_HOMES])

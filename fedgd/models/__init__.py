"""The model that a scenario names, and what computes its gradients."""

from fedgd.data.federation import Facts
from fedgd.errors import InputError, nearest
from fedgd.losses import LOSSES
from fedgd.models.base import Backend, Model
from fedgd.models.linear import Linear
from fedgd.scenario import Scenario
from fedgd.scenario.training import NETWORKS


def build_model(scenario: Scenario, facts: Facts) -> Model:
    model: Model
    if scenario.model.is_network:
        from fedgd.models.network.building import build_network

        model = build_network(scenario, facts)
    else:
        model = _linear(scenario, facts)
    if _uses_opacus(scenario):
        from fedgd.models.opacus_backend import check_opacus

        check_opacus(model)
        model.method = "Opacus"
    return model


def gradient_backend(scenario: Scenario, model: Model) -> Backend:
    if not _uses_opacus(scenario):
        return model
    from fedgd.models.opacus_backend import OpacusBackend

    return OpacusBackend(model)


def _uses_opacus(scenario: Scenario) -> bool:
    return scenario.privacy is not None and scenario.privacy.backend == "opacus"


def _linear(scenario: Scenario, facts: Facts) -> Linear:
    classes = len(facts.labels or ())
    usual = {0: "least-squares", 2: "logistic"}.get(classes, "softmax")
    name = str(scenario.model.name or usual)
    if name not in LOSSES:
        known = [*LOSSES, *NETWORKS]
        raise InputError(
            f'model.name = "{name}" is not known; did you mean "{nearest(name, known)}"? '
            f'The models are {", ".join(known)} and "my_file.py:build".'
        )
    loss = LOSSES[name](scenario.model)
    if not {"regression": classes == 0, "binary": classes == 2, "classes": classes > 1}[loss.task]:
        target = f"has {classes} classes" if classes else "is a number"
        raise InputError(
            f'model.name = "{name}" does not fit a target that {target}; try "{usual}"'
        )
    intercept = facts.intercept if scenario.model.intercept is None else scenario.model.intercept
    return Linear(name, loss, facts, intercept)

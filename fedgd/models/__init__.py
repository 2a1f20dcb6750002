"""The model that a scenario names."""

from fedgd.data.federation import Facts
from fedgd.errors import InputError, nearest
from fedgd.models.base import Model
from fedgd.models.linear import Linear
from fedgd.models.losses import LOSSES
from fedgd.scenario import Scenario


def build_model(scenario: Scenario, facts: Facts) -> Model:
    classes = len(facts.labels or ())
    usual = {0: "least-squares", 2: "logistic"}.get(classes, "softmax")
    name = scenario.model.name or usual
    if name not in LOSSES:
        raise InputError(
            f'model.name = "{name}" is not known; did you mean "{nearest(name, LOSSES)}"? '
            f"The models are {', '.join(LOSSES)}."
        )
    loss = LOSSES[name](scenario.model)
    if not {"regression": classes == 0, "binary": classes == 2, "classes": classes > 1}[loss.task]:
        target = f"has {classes} classes" if classes else "is a number"
        raise InputError(
            f'model.name = "{name}" does not fit a target that {target}; try "{usual}"'
        )
    intercept = facts.intercept if scenario.model.intercept is None else scenario.model.intercept
    return Linear(name, loss, facts, intercept)

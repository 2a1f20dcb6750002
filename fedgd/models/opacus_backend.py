"""privacy.backend = "opacus": Opacus computes each record's gradient, and clips it.

Sampling, division, noise and accounting stay with the plan. Opacus's own would sample at
1/len(loader) and divide by a rounded batch size, which are not what the plan accounts for.
"""

import warnings
from collections.abc import Callable
from contextlib import nullcontext

import torch
from opacus.grad_sample import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import Tensor, nn

from fedgd.errors import InputError
from fedgd.models.base import Backend, Batch, Gradients, Model
from fedgd.models.linear import Linear
from fedgd.models.network.architectures import describe
from fedgd.models.network.model import Network
from fedgd.models.network.state import copied, forgetting
from fedgd.models.vectors import Vectors

# Opacus clips by c/(‖a‖ + 1e-6), which would shorten a gradient of length c and so bias a run
# that is promised to be unbiased. In these units the 1e-6 is lost in rounding.
_UNITS = 2.0**20


class _Clipper:
    """Opacus's optimizer, over all the parameters as one."""

    def __init__(self, like: Tensor) -> None:
        self._flat = nn.Parameter(torch.empty_like(like))
        self._optimizer = DPOptimizer(
            torch.optim.SGD([self._flat]),
            noise_multiplier=0,
            max_grad_norm=1,
            expected_batch_size=None,
            loss_reduction="sum",
        )

    def clipped_sum(self, records: Tensor, bound: float) -> Tensor:
        """Of records[count, size]."""
        records = records * _UNITS
        # Opacus would let a gradient through that is not finite.
        records[~torch.linalg.vector_norm(records, dim=1).isfinite()] = 0
        vars(self._flat).update(grad_sample=records, summed_grad=None)
        self._optimizer.max_grad_norm = bound * _UNITS
        self._optimizer.clip_and_accumulate()
        total: Tensor = vars(self._flat)["summed_grad"]
        return total / _UNITS


class OpacusGradients(Gradients):
    def __init__(self, records: Tensor, bounds: list[float] | None = None) -> None:
        self.records = records
        """[runs, units, rows, size]"""
        self.bounds = bounds

    def record_norms(self) -> Tensor:
        norms: Tensor = torch.linalg.vector_norm(self.records, dim=3)
        return norms

    def rescale(self, factors: Tensor) -> None:
        self.records = (self.records * factors[..., None]).nan_to_num_(0, 0, 0)

    def clip_records(self, bound: Tensor) -> None:
        self.bounds = bound.flatten().expand(len(self.records)).tolist()

    def messages(self, weights: Tensor) -> Vectors:
        weights = weights.to(self.records).expand(self.records.shape[:3])
        if self.bounds is None:
            return Vectors.of((weights[:, :, None] @ self.records)[:, :, 0])
        messages = self.records.new_zeros(*weights.shape[:2], self.records.shape[3])
        clipper = _Clipper(messages[0, 0])
        for run, bound in enumerate(self.bounds):
            for unit, (records, own) in enumerate(
                zip(self.records[run], weights[run], strict=True)
            ):
                # Opacus gives plain sums, so it gets the rows of one weight at a time.
                for weight in own[own != 0].unique():
                    total = clipper.clipped_sum(records[own == weight], bound)
                    messages[run, unit] += weight * total
        return Vectors.of(messages)

    def add_to(self, target: Tensor, weights: Tensor) -> None:
        """As one unit, so that Opacus is called once for each weight and not for each client."""
        pooled = OpacusGradients(self.records.flatten(1, 2)[:, None], self.bounds)
        pooled.messages(weights.flatten(1)[:, None]).add_to(target, None)


def _is_custom(module: nn.Module) -> bool:
    """A user's code could mix the rows of a batch, so Opacus then gets one record at a time."""
    return not all(type(layer).__module__.startswith("torch.nn.") for layer in module.modules())


class OpacusBackend(Backend):
    """Stands in for a model's own `gradients`."""

    def __init__(self, model: Model) -> None:
        self.model, self.size = model, model.size
        self.floats_per_row = model.floats_per_row + 3 * model.size
        self._loss: Callable[[Tensor, Tensor], Tensor]
        module: nn.Module
        if isinstance(model, Linear):
            # Its batches end in the intercept's 1.
            module = nn.Linear(model.width, model.outputs, bias=False, device="meta")
            module.to_empty(device="cpu")
            self._loss = lambda scores, y: model.loss.value(scores.T, y[None])
        else:
            assert isinstance(model, Network)
            module, self._loss = copied(model.survey.training.module), model.loss
        for layer in module.modules():
            if getattr(layer, "inplace", False):  # Opacus's hooks forbid it.
                vars(layer)["inplace"] = False
        self._singly = _is_custom(module)
        self._parameters = [p for p in module.parameters() if p.requires_grad]
        self._module = GradSampleModule(module, loss_reduction="sum", strict=False)

    def gradients(self, w: Tensor, batch: Batch, seeds: Tensor | None = None) -> Gradients:
        xs, ys = (part.expand(len(w), *part.shape[1:]).flatten(1, 2) for part in (batch.x, batch.y))
        seed = 0 if seeds is None else int(seeds[0, 0, 0])
        with self.model.running(seed) if isinstance(self.model, Network) else nullcontext():
            records = torch.stack([self._records(*run) for run in zip(w, xs, ys, strict=True)])
        return OpacusGradients(records.unflatten(1, batch.y.shape[1:]))

    @torch.enable_grad()
    def _records(self, w: Tensor, x: Tensor, y: Tensor) -> Tensor:
        nn.utils.vector_to_parameters(w.clone(), self._parameters)
        step = 1 if self._singly else len(x)
        return torch.cat(
            [self._of(*rows) for rows in zip(x.split(step), y.split(step), strict=True)]
        )

    def _of(self, x: Tensor, y: Tensor) -> Tensor:
        self._module.zero_grad(set_to_none=True)
        with warnings.catch_warnings(), forgetting(self._module):
            warnings.filterwarnings("ignore", "Full backward hook")
            self._loss(self._module(x.clone()), y).sum().backward()
        return torch.cat([vars(p)["grad_sample"].reshape(len(x), -1) for p in self._parameters], 1)


def check_opacus(model: Model) -> None:
    """Opacus assumes that each layer's first axis is the rows. Where not, it clips wrong things."""
    if not isinstance(model, Network):
        return
    w, x, y = model.survey.trial
    module = copied(model.survey.training.module)
    parameters = [p for p in module.parameters() if p.requires_grad]
    nn.utils.vector_to_parameters(w, parameters)
    with model.running(0):
        step = 1 if _is_custom(module) else len(x)
        losses = model.loss(torch.cat([module(rows.clone()) for rows in x.split(step)]), y)
        rows = [
            torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
            for loss in losses
        ]
    want = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])
    try:
        batch = Batch(x[None, :, None], y[None, :, None])
        got = OpacusBackend(model).gradients(w[None], batch).messages(w.new_ones(batch.y.shape))
        right = (got.dense()[0] - want).norm() <= 1e-3 * want.norm()
        problem = "" if right else "they come out wrong"
    except Exception as error:
        problem = describe(error.__cause__ or error)
    if problem:
        raise InputError(
            f"Opacus cannot give this model's gradients for each record: {problem}. Use "
            'privacy.backend = "native".'
        )

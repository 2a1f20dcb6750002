"""Any of torch's losses, or a user's function, as a loss for each record."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from fedgd.errors import InputError, nearest
from fedgd.models.network.architectures import load


def named_loss(name: str) -> Any:
    """A class of torch.nn, such as "L1Loss", or "my_file.py:function"."""
    if ":" in name:
        return load(name, "model.loss")
    known = [known for known in dir(nn) if known.endswith("Loss")]
    if name not in known:
        raise InputError(
            f"model.loss = {name!r} is neither a loss of torch.nn, such as "
            f'"{nearest(name, known)}", nor "my_file.py:function"'
        )
    return getattr(nn, name)


def usual_loss(classes: int | None, outputs: int) -> Any:
    if classes is None:
        return nn.MSELoss
    return nn.BCEWithLogitsLoss if (classes, outputs) == (2, 1) else nn.CrossEntropyLoss


def _threshold(loss: Any, dtype: torch.dtype) -> float:
    """½ if the loss reads a single output as a probability, and 0 if as a score."""

    def at(output: float, target: float) -> float:
        try:
            return float(loss(*torch.tensor([[output], [target]], dtype=dtype)))
        except Exception:
            return math.nan

    if not math.isfinite(at(0.5, 1)):
        return 0.0
    # A loss on probabilities fails below 0, or clamps there, or is fair to both classes at ½.
    grows = math.isfinite(at(-2, 1)) and at(-2, 1) > at(-1, 1)
    return 0.0 if grows and not math.isclose(at(0.5, 0), at(0.5, 1)) else 0.5


class RecordLoss:
    """Calls `loss(outputs, targets)` so that each record's value depends on that record alone.

    A module with one output for a record is given flat outputs and targets of their type, as
    torch's binary and regression losses expect.
    """

    def __init__(self, loss: Any, device: torch.device, dtype: torch.dtype) -> None:
        loss = loss() if isinstance(loss, type) else loss
        if not callable(loss):
            raise InputError(f"model.loss is a {type(loss).__name__}, not a function or a module")
        if isinstance(loss, nn.Module):
            loss = copy.deepcopy(loss).to("cpu", dtype).requires_grad_(False)
        self.of_torch = type(loss) is getattr(nn, type(loss).__name__, None)
        # Not the mean over a batch of one, in which a class's weight would cancel.
        if self.of_torch:
            loss.reduction = "none"
        elif isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss):
            loss.reduction = "sum"
        self.threshold = _threshold(loss, dtype)
        """Above it a single output means the second of two classes."""
        self.loss = loss.to(device) if isinstance(loss, nn.Module) else loss
        self.batched = True
        """Whether vmap can run the loss."""

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if outputs.numel() == len(outputs):
            outputs = outputs.flatten()
        if outputs.ndim == 1 or targets.is_floating_point():
            targets = targets.to(outputs.dtype)
        if self.of_torch:
            losses = self.loss(outputs, targets)
        elif self.batched:
            losses = torch.vmap(self.loss)(outputs[:, None], targets[:, None])
        else:
            pairs = zip(outputs.split(1), targets.split(1), strict=True)
            losses = torch.stack([self.loss(*pair) for pair in pairs])
        result: Tensor = losses.reshape(len(outputs))
        return result

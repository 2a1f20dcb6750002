"""Two ways to take rows through a module and back: all at once, or in a loop.

`Batched` runs the module's own `forward` under `torch.vmap`, so each record is a batch of one and
no code in the module can let one record touch another's gradient. Calls that have a fast rule are
handed to it on the way; any other parameter gets a copy for each owner, which autograd fills.
"""

import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode, redispatch_function

from fedgd.models.forms import Dense, Form, merge
from fedgd.models.internals import for_all
from fedgd.models.network.dropout import DROPOUTS
from fedgd.models.network.kernels import kernel
from fedgd.models.network.layers import RULES
from fedgd.models.network.losses import RecordLoss
from fedgd.models.network.parameters import Layout
from fedgd.models.network.recurrent import RECURRENT
from fedgd.models.network.uses import Uses, Work


@dataclass(frozen=True)
class Pass(ABC):
    module: torch.nn.Module
    layout: Layout
    loss: RecordLoss

    @abstractmethod
    def describe(self) -> str:
        """Which layers take which way, in words."""

    @abstractmethod
    def outputs(self, work: Work) -> Tensor:
        """[runs, records, ...]"""

    @abstractmethod
    def gradients(
        self, work: Work, y: Tensor, weights: Tensor, owners: int
    ) -> tuple[Tensor, dict[str, Form]]:
        """Each record's loss, and each parameter's gradient of each owner's weighted losses.

        `y`, `weights` and the losses are [runs, records]. An owner is an equal stretch of records.
        """


def _plainly(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func is F.group_norm:  # On channels last it loses a small variance beside a large mean.
        args = (args[0].contiguous(), *args[1:])
    return func(*args, **kwargs)


class ChannelsLastMode(TorchFunctionMode):
    """Lets a module that was written for contiguous images run on channels-last ones."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            return Tensor.reshape(*args)
        return self.call(func, args, kwargs or {})

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        faster = kernel(func, args, kwargs)
        return faster(args[0]) if faster else _plainly(func, args, kwargs)


class LayerMode(ChannelsLastMode):
    """Sees each torch function that a module calls, and those inside attention and recurrence."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.multi_head_attention_forward:
            with self:
                return redispatch_function(func, types, args, kwargs)
        if func in RECURRENT and isinstance(args[3], bool):  # Not a packed sequence.
            with self:
                return RECURRENT[func](*args)
        return super().__torch_function__(func, types, args, kwargs)


class _Dispatch(LayerMode):
    """Hands the calls that have a rule to it."""

    def __init__(self, uses: Uses, ruled: tuple[str, ...], outer: tuple[int, ...]) -> None:
        super().__init__()
        self.uses, self.work, self.ruled, self.outer = uses, uses.work, ruled, outer

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in RULES:
            layer = RULES[func](*args, **kwargs)
            if layer is not None and self.uses.layout.name_of(layer.weight) in self.ruled:
                apply, site = layer.apply, self.uses.site(layer)
                return self._for_all(layer.x, lambda x: apply(x, site))
        elif func in DROPOUTS and self.work.seeds is not None:
            return self._dropout(DROPOUTS[func], *args, **kwargs)
        elif faster := kernel(func, args, kwargs, self.work.x.shape[:2].numel()):
            return self._for_all(args[0], faster)
        elif func is F.scaled_dot_product_attention:
            with sdpa_kernel(SDPBackend.MATH):  # vmap would loop over the fused kernels.
                return func(*args, **kwargs)
        return _plainly(func, args, kwargs)

    def _for_all(self, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply a function of [runs, records, ...] to what looks like one record here."""

        def regrouped(whole: Tensor) -> Tensor:
            inner = whole.shape[len(self.outer) :]
            result = function(whole.reshape(*self.work.x.shape[:2], *inner))
            return result.reshape(*self.outer, *result.shape[2:])

        return for_all(x, self.outer, regrouped)

    def _dropout(
        self,
        axes: int | None,
        input: Tensor,
        p: float = 0.5,
        training: bool = True,
        inplace: bool = False,
    ) -> Tensor:
        if not training or p == 0:
            return input
        drawn = tuple(input.shape[:axes])
        shape = drawn + (1,) * (input.ndim - len(drawn))
        mask = self._for_all(input, lambda x: self.uses.mask(shape, p, x.dtype))
        return input.mul_(mask) if inplace else input * mask


def _listed(names: list[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


@dataclass(frozen=True)
class Batched(Pass):
    ruled: tuple[str, ...]
    """The parameters whose every use has a fast rule."""
    matrices: tuple[str, ...] = ()
    """Those of them that only linear layers use, as their weight."""

    def describe(self) -> str:
        ways: dict[str, dict[str, None]] = defaultdict(dict)
        for name in self.layout.slices:
            kind = type(self.module.get_submodule(name.rpartition(".")[0])).__name__
            if name in self.ruled:
                ways["fast rules for"][kind.removeprefix("NonDynamicallyQuantizable")] = None
            else:
                ways["torch.func for"][f"{name} ({kind})"] = None
        return "; ".join(f"{way} {_listed(list(ways[way]))}" for way in sorted(ways))

    def _forward(self, work: Work, owners: int) -> tuple[Tensor, Uses, dict[str, Tensor]]:
        runs, records = work.x.shape[:2]
        copies = {
            name: self.layout.shaped(
                name, work.dense(name)[:, None].clone().expand(-1, owners, -1).flatten(0, 1)
            ).requires_grad_()
            for name in self.layout.slices
            if name not in self.ruled
        }
        # The records of one owner share its copy, which takes a second vmap inside the first.
        nested = copies and owners < records
        outer = (runs * owners, records // owners) if nested else (runs * records,)
        uses = Uses(self.layout, work, owners)
        dispatch = _Dispatch(uses, self.ruled, outer)

        def one_record(parameters: dict[str, Tensor], x: Tensor) -> Any:
            with dispatch:
                return self.layout.call(self.module, parameters, x)

        mapped = one_record
        if nested:
            mapped = torch.vmap(mapped, (None, 0), randomness="different")
        x = work.x.reshape(*outer, 1, *work.x.shape[2:])
        with warnings.catch_warnings():
            # vmap loops over an operator that it has no rule for, and asks for a bug report.
            warnings.filterwarnings("ignore", "There is a performance drop")
            outputs = torch.vmap(mapped, randomness="different")(copies, x)
        return outputs.reshape(runs, records, *outputs.shape[len(outer) + 1 :]), uses, copies

    @torch.no_grad()
    def outputs(self, work: Work) -> Tensor:
        return self._forward(work, 1)[0]

    @torch.enable_grad()
    def gradients(
        self, work: Work, y: Tensor, weights: Tensor, owners: int
    ) -> tuple[Tensor, dict[str, Form]]:
        outputs, uses, copies = self._forward(work, owners)
        losses = self.loss(outputs.flatten(0, 1), y.flatten()).view(y.shape)
        leaves = [uses.anchor, *copies.values()]
        found = torch.autograd.grad(losses, leaves, weights, allow_unused=True)
        forms = {name: merge(kept, owners) for name, kept in uses.kept.items()}
        for name, gradient in zip(copies, found[1:], strict=True):
            if gradient is not None:
                forms[name] = Dense(gradient.reshape(len(y), owners, -1))
        return losses.detach(), forms


@dataclass(frozen=True)
class Looped(Pass):
    """Plain autograd on one owner's rows at a time, if vmap cannot run them or is slower."""

    reason: str = ""
    channels_last: bool = False
    least_rows: int = 1
    """A batch with fewer has no gradient: one row gives BatchNorm1d no statistics."""

    def describe(self) -> str:
        return f"plain autograd in a loop, because {self.reason}"

    def _call(self, parameters: dict[str, Tensor], x: Tensor) -> Tensor:
        # Copies of the buffers, so that nothing of one owner's rows reaches the next.
        buffers = {name: buffer.clone() for name, buffer in self.module.named_buffers()}
        if not self.channels_last:
            return self.layout.call(self.module, parameters | buffers, x)
        filters = {
            name: value.to(memory_format=torch.channels_last)
            for name, value in parameters.items()
            if value.ndim == 4
        }
        with ChannelsLastMode():
            return self.layout.call(self.module, parameters | filters | buffers, x)

    def _values(self, work: Work, run: int) -> dict[str, Tensor]:
        return {name: self.layout.shaped(name, work.dense(name)[run]) for name in work.parts}

    @torch.no_grad()
    def outputs(self, work: Work) -> Tensor:
        return torch.stack(
            [self._call(self._values(work, run), x.clone()) for run, x in enumerate(work.x)]
        )

    @torch.enable_grad()
    def gradients(
        self, work: Work, y: Tensor, weights: Tensor, owners: int
    ) -> tuple[Tensor, dict[str, Form]]:
        runs, records = y.shape
        losses = weights.new_zeros(runs, records)
        found = self.layout.split(weights.new_zeros(runs, owners, self.layout.size))
        for run in range(runs):
            leaves = {k: v.requires_grad_() for k, v in self._values(work, run).items()}
            for owner, rows in enumerate(torch.arange(records, device=y.device).view(owners, -1)):
                # Padding is left out, as it would change a BatchNorm's statistics.
                rows = rows[weights[run, rows] != 0]
                if len(rows) < self.least_rows:
                    continue
                loss = self.loss(self._call(leaves, work.x[run, rows]), y[run, rows])
                losses[run, rows] = loss.detach()
                gradients = torch.autograd.grad(
                    loss, list(leaves.values()), weights[run, rows], materialize_grads=True
                )
                for name, gradient in zip(leaves, gradients, strict=True):
                    found[name][run, owner] = gradient
        return losses, {k: Dense(v.reshape(runs, owners, -1)) for k, v in found.items()}

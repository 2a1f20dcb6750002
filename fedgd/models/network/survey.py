"""Trying a module out before the run, on made-up rows: may it be private, and how can it run fast?

No record is used, so nothing that is decided here depends on private data.
"""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedgd import loops
from fedgd.errors import InputError
from fedgd.models.forms import grams_are_cheaper
from fedgd.models.internals import was_written
from fedgd.models.network.architectures import describe
from fedgd.models.network.chain import Chained
from fedgd.models.network.dropout import WithoutDropout
from fedgd.models.network.layers import RULES
from fedgd.models.network.losses import RecordLoss, usual_loss
from fedgd.models.network.parameters import Layout
from fedgd.models.network.passes import Batched, LayerMode, Looped, Pass
from fedgd.models.network.state import copied
from fedgd.models.network.statistics import refuse_mixing
from fedgd.models.network.uses import Work
from fedgd.models.vectors import Vectors

_ROWS = 4


@dataclass(frozen=True)
class Survey:
    training: Pass
    evaluation: Pass
    """The same module in eval mode."""
    loss: RecordLoss
    trial: tuple[Tensor, Tensor, Tensor]
    """The made-up w[size], x[rows, *shape] and y[rows]."""
    takes: torch.dtype
    """Of the rows that the module is given: its own, or integers for an embedding."""
    changes_input: bool
    mixes_rows: bool
    random: bool
    floats_per_row: int
    floats_per_record: int
    """What a record needs beyond that, if its own gradient is wanted."""
    factored: bool
    """Whether to keep each record's gradient takes no more than the backward pass."""
    flops_per_row: int
    reads_rows: bool
    """Whether a linear layer is applied to the rows as they come."""


def _tensors(*values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(*value)
    return found


def _among(tensor: Tensor, *values: Any) -> bool:
    """Whether the tensor starts where one of the values does, and so takes no new memory."""
    return any(tensor.data_ptr() == other.data_ptr() for other in _tensors(*values))


class _Census(LayerMode):
    """Notes how each parameter is used in a plain forward pass, and what the pass costs."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout
        self.layers: list[set[str]] = []
        self.stray: set[str] = set()
        self.multiplied: set[int] = set()
        """Where the inputs of trained linear layers lie."""
        self.not_matrices: set[str] = set()
        """The parameters that a rule uses as anything but a linear layer's weight."""
        self.tables: set[str] = set()
        self.not_tables: set[str] = set()
        """The weights of embeddings, and of other layers. One that is both is written out."""

    def take(self, module: nn.Module, x: Tensor) -> None:
        """The costs are those of the latest pass."""
        self.floats = self.flops = self.patches = self.for_norms = 0
        with self:
            self.layout.call(module, {}, x)

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        given, made = _tensors(*args, *kwargs.values()), _tensors(result)
        layer = RULES[func](*args, **kwargs) if func in RULES else None
        if layer is not None:
            places = made[0].numel() // len(layer.weight)
            if func is not torch.nn.functional.embedding:
                self.flops += 6 * places * layer.weight.numel()
            convolves = func in (torch.conv1d, torch.conv2d, torch.conv3d)
            if convolves or func is torch.nn.functional.linear:
                inputs, each = layer.weight[0].numel(), places // _ROWS
                patches = places * inputs if convolves else 0
                self.patches += patches
                by_grams = grams_are_cheaper(each, inputs, len(layer.weight))
                floats = patches // _ROWS + 2 * each**2 if by_grams else layer.weight.numel()
                self.for_norms += floats if self.layout.name_of(layer.weight) else 0
            bias = layer.bias
            own_bias = bias is None or isinstance(bias, nn.Parameter)
            if self.layout.name_of(layer.weight) and own_bias:
                self.layers.append(self._names(layer.weight, bias))
                given = [layer.x]
                linear = func is torch.nn.functional.linear
                self.not_matrices |= self._names(bias, None if linear else layer.weight)
                if func is torch.nn.functional.embedding:
                    self.tables |= self._names(layer.weight)
                else:
                    self.not_tables |= self._names(layer.weight)
                if linear:
                    self.multiplied.add(layer.x.data_ptr())
        if made:  # Asking a parameter for its shape is no use of it.
            self.stray |= self._names(*given)
            self.floats += sum(t.numel() for t in made if not _among(t, *args))
        return result

    def _names(self, *tensors: Tensor | None) -> set[str]:
        return {name for tensor in tensors if (name := self.layout.name_of(tensor))}

    def ruled(self) -> tuple[str, ...]:
        """The parameters that only fast rules use. A weight and its bias stand or fall together."""
        stray = set(self.stray)
        while spread := [names for names in self.layers if names & stray and names - stray]:
            stray.update(*spread)
        used = set().union(*self.layers)
        return tuple(name for name in self.layout.slices if name in used - stray)


def _made_up_rows(module: nn.Module, shape: tuple[int, ...], w: Tensor) -> tuple[Tensor, int]:
    """Rows that the module accepts, and its outputs for each. As indices, they are 0 and 1."""
    x = 2 * torch.rand(_ROWS, *shape, dtype=w.dtype, device=w.device)
    errors = []
    for rows in (x, x.long()):
        try:
            outputs = copied(module)(rows.clone())
        except Exception as error:
            errors.append(error)
            continue
        if not isinstance(outputs, Tensor) or outputs.shape[:1] != (_ROWS,):
            got = list(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
            raise InputError(
                f"The model must return one tensor whose first axis is the rows, but for "
                f"{_ROWS} rows it returned {got}"
            )
        return rows, outputs[0].numel()
    raise InputError(
        f"The model cannot take the data's rows, each of shape {list(shape)}: {describe(errors[0])}"
    ) from errors[0]


def _same_draws(device: torch.device) -> contextlib.AbstractContextManager[None]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda")


def _refuse_state(module: nn.Module, x: Tensor) -> None:
    tried = copied(module)
    outputs = []
    for rows in (x, 100 * x if x.is_floating_point() else 1 - x, x):
        with _same_draws(x.device), contextlib.suppress(*[Exception] * (rows is not x)):
            outputs.append(tried(rows.clone()))
    before = dict(itertools.chain(module.named_parameters(), module.named_buffers()))
    for name, value in itertools.chain(tried.named_parameters(), tried.named_buffers()):
        if name not in before or not torch.equal(value.nan_to_num(), before[name].nan_to_num()):
            raise InputError(
                f"The model changes {name!r} as it runs. No message carries such state and no "
                f"noise protects it: make it a constant or a trained parameter, or put its layer "
                f"in .eval() mode."
            )
    if not _close(outputs[-1], outputs[0], 1e-5):
        raise InputError(
            "The model remembers earlier rows: it gave two answers for the same ones. No message "
            "carries such state and no noise protects it, so make it a constant."
        )


def _mixes_rows(module: nn.Module, layout: Layout, w: Tensor, x: Tensor) -> bool:
    """Whether a row's output changes with the other rows, under the same random draws."""
    for row in (0, -1):
        others = (1 - x.flip(0)).abs()
        others[row] = x[row]
        outputs = []
        for rows in (x.clone(), others):
            with _same_draws(x.device):
                outputs.append(layout.call(module, layout.split(w), rows)[row])
        if not _close(outputs[0], outputs[1], 1e-5):
            return True
    return False


def _close(got: Tensor, want: Tensor, tolerance: float) -> bool:
    got, want = got.nan_to_num(0, 0, 0), want.nan_to_num(0, 0, 0)
    return bool((got - want).norm() <= tolerance * want.norm())


def _total(route: Pass, work: Work, y: Tensor, owners: int) -> Tensor:
    weights = torch.ones_like(y, dtype=work.dense(next(iter(work.parts))).dtype)
    forms = route.gradients(replace(work, rows=work.x.clone()), y, weights, owners)[1]
    return Vectors(forms, route.layout.slices, weights.new_zeros(1, owners)).sums(None, 1)


def _truth(plain: Pass, work: Work, y: Tensor) -> Tensor | None:
    """Plain autograd's gradient without dropout, unless something else is random too."""
    state = _generator_state(y.device)
    with WithoutDropout():
        first, again = (_total(plain, work, y, 1) for _ in range(2))
    # Two passes through a block that training skips at random may agree by chance.
    drew = plain.module.training and not torch.equal(state, _generator_state(y.device))
    return first if not drew and _close(again, first, 1e-4) else None


def _agrees(route: Pass, work: Work, y: Tensor, truth: Tensor | None, whole: bool) -> bool:
    """Whether a pass runs and, without dropout, gives the true gradient.

    It is tried with the rows as one owner and, unless they must stay `whole`, as one owner each.
    """
    try:
        for owners in (1,) if whole else (1, _ROWS):
            state = _generator_state(y.device)
            got = _total(route, work, y, owners)
            if truth is not None and not torch.equal(state, _generator_state(y.device)):
                with WithoutDropout():
                    got = _total(route, work, y, owners)
            if truth is not None and not _close(got, truth, 1e-2):
                return False
    except Exception:
        return False
    return True


def _generator_state(device: torch.device) -> Tensor:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return torch.cat([torch.get_rng_state(), *on_gpu])


def _refuse_strangers(module: nn.Module, layout: Layout, w: Tensor, x: Tensor) -> None:
    """A parameter that the module reaches by a side door would silently never be trained."""
    given = {name: value.requires_grad_() for name, value in layout.split(w).items()}
    known, seen = {id(value) for value in given.values()}, set()
    pending = [layout.call(module, given, x.clone()).grad_fn]
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        pending += [earlier for earlier, _ in node.next_functions]
        if (leaf := getattr(node, "variable", None)) is not None and id(leaf) not in known:
            raise InputError(
                f"The model reaches a parameter of shape {list(leaf.shape)} through a lambda or a "
                f"plain list, where it would not be trained. Use a method or an nn.ModuleList."
            )


def _one_row_fails(route: Pass, work: Work, y: Tensor) -> str:
    try:
        _total(route, replace(work, rows=work.x[:, :1]), y[:, :1], 1)
    except Exception as error:
        return describe(error)
    return ""


def survey(
    module: nn.Module,
    layout: Layout,
    criterion: Any,
    shape: tuple[int, ...],
    classes: int | None,
    private: bool,
) -> Survey:
    """Choose the fastest pass that gives plain autograd's gradient. Uses torch's generator."""
    start = layout.flatten(module)
    # Away from the start, where a layer of zeros would hide all that comes before it.
    w = start + 0.1 * start.std(correction=0).clamp(min=0.1) * torch.randn_like(start)
    x, outputs = _made_up_rows(module, shape, w)
    loss = RecordLoss(
        usual_loss(classes, outputs) if criterion is None else criterion, w.device, w.dtype
    )
    y = torch.arange(_ROWS, device=w.device).expand(1, -1)
    y = (y / _ROWS).to(w.dtype) if classes is None else (classes - 1 - y) % classes
    _refuse_state(module, x)
    _refuse_strangers(module, layout, w, x)
    mixes_rows = _mixes_rows(module, layout, w, x)
    if mixes_rows and private:
        raise refuse_mixing("a layer's output for one row depends on the other rows")

    state = _generator_state(w.device)
    frozen = copied(module, sharing=True).eval()
    census, given, other = _Census(layout), x.clone(), x.clone()
    census.take(frozen, other)
    census.take(module, given)

    work = Work(layout.cut(w[None]), x[None])
    plain = (Looped(module, layout, loss), Looped(frozen, layout, loss))
    loss.batched = all(_agrees(route, work, y, None, whole=True) for route in plain)
    try:
        _total(plain[0], work, y, 1)
        truths = [_truth(route, work, y) for route in plain]
    except Exception as error:
        wanted = "a number" if classes is None else f"one of {classes} classes"
        raise InputError(
            f"The model and its loss give no gradient for a target that is {wanted}: "
            f"{describe(error)}"
        ) from error

    alone = _one_row_fails(plain[0], work, y)
    if alone and not mixes_rows:
        raise InputError(
            f"The model fails on a batch of one row: {alone}. Use flatten(1) for squeeze()."
        )
    random = not torch.equal(state, _generator_state(w.device))

    def first_right(*candidates: Callable[[nn.Module], Pass]) -> list[Pass] | None:
        for make in candidates:
            pair = [make(module), make(frozen)]
            tried = zip(pair, truths, strict=True)
            if all(_agrees(route, work, y, truth, mixes_rows) for route, truth in tried):
                return pair
        return None

    fallback, ruled = partial(Batched, layout=layout, loss=loss, ruled=()), census.ruled()
    matrices = tuple(name for name in ruled if name not in census.not_matrices)
    fast = partial(Batched, layout=layout, loss=loss, ruled=ruled, matrices=matrices)
    batched = [] if mixes_rows else [fast, fallback]
    reason = "the model mixes a batch's rows" if mixes_rows else "torch.func cannot batch the model"
    looped = partial(Looped, layout=layout, loss=loss, reason=reason, least_rows=1 + bool(alone))
    on_images = [partial(looped, channels_last=True)] if census.patches else []
    routes = first_right(*batched, *on_images) or [looped(module), looped(frozen)]
    if routes[0] == fast(module):

        def chained(module: nn.Module) -> Chained:
            return Chained(module, layout, loss, ruled, matrices, row=x[:1])

        routes = (chained(module).trace() and first_right(chained)) or routes
    ruled = routes[0].ruled if isinstance(routes[0], Batched) else ()
    factored = set(ruled) - (census.tables & census.not_tables)
    dense = layout.size - sum(layout.shapes[name].numel() for name in factored)
    written = 0 if set(ruled) == set(layout.slices) and loops.can_take(w) else census.patches
    return Survey(
        training=routes[0],
        evaluation=routes[1],
        loss=loss,
        trial=(w, x, y[0]),
        takes=x.dtype,
        changes_input=was_written(given) or was_written(other),
        mixes_rows=mixes_rows,
        random=random,
        floats_per_row=(2 * census.floats + 3 * written // 2) // _ROWS,
        floats_per_record=2 * dense + census.for_norms,
        factored=not dense and not census.patches,
        reads_rows=given.data_ptr() in census.multiplied,
        flops_per_row=max(census.flops // _ROWS, 6 * layout.size),
    )

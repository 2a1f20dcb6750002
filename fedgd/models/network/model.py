"""Any torch module with any loss, as a Model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedgd.data.federation import Facts, Rows
from fedgd.errors import InputError
from fedgd.models.base import Batch, Evaluation, Gradients, Model
from fedgd.models.copies import Parts
from fedgd.models.dense import worth_reading_in_place
from fedgd.models.forms import Form, Outer, squares
from fedgd.models.internals import was_written
from fedgd.models.network.architectures import describe
from fedgd.models.network.chain import Chained
from fedgd.models.network.dropout import seeded
from fedgd.models.network.gradients import NetworkGradients
from fedgd.models.network.parameters import Layout
from fedgd.models.network.passes import Batched
from fedgd.models.network.state import copied
from fedgd.models.network.statistics import drop_running_statistics, keep_running_statistics
from fedgd.models.network.survey import survey
from fedgd.models.network.uses import Work
from fedgd.models.picked import Inputs, Picked
from fedgd.models.precision import full_precision
from fedgd.models.vectors import Places, Vectors

SAMPLE_BATCHES, SAMPLE_ROWS = 4, 128


def _are(a: Inputs, rows: Inputs) -> bool:
    if isinstance(a, Picked) or isinstance(rows, Picked):
        return isinstance(a, Picked)
    same = a.data_ptr() == rows.data_ptr() and a.numel() == rows.numel()
    return same and a.is_contiguous() and rows.is_contiguous() and not was_written(rows)


def _with_gram(form: Form, batch: Batch, rows: Inputs) -> Form:
    """A layer whose inputs are the rows themselves may have their products ready."""
    if not isinstance(form, Outer) or not _are(form.a, rows):
        return form
    units, length = batch.y.shape[1:]
    if batch.gram is not None and not batch.stretches and form.a.shape[1:3] == (units, length):
        return replace(form, gram=batch.gram)
    if batch.norms is not None and form.a.shape[1:3] == (units * length, 1):
        return replace(form, gram=batch.norms.square().view(len(batch.y), -1, 1, 1))
    return form


class Network(Model):
    """Takes `module` over, so give it a copy. Draws from torch's generator while it is built."""

    chunk_floats = 64 << 20
    flops_per_call = 250_000_000

    def __init__(
        self, name: str, module: nn.Module, loss: Any, facts: Facts, private: bool
    ) -> None:
        self.name, self._module, self._private = name, module, private
        self._classes = None if facts.labels is None else len(facts.labels)
        self._norms = drop_running_statistics(module, private)
        self._sample: list[Tensor] | None = None
        """Batches of training rows, which give those layers their statistics."""
        self._statistics: dict[str, Tensor] = {}
        """Or the statistics themselves, of a saved model."""
        self.layout = Layout(module)
        if self.layout.size == 0:
            raise InputError("The model has no parameter to train: none requires a gradient.")
        self._start = self.layout.flatten(module)
        self.size = self.layout.size
        self.survey = survey(module, self.layout, loss, facts.shape, self._classes, private)
        self.loss, self.mixes_rows = self.survey.loss, self.survey.mixes_rows
        self.reads_grams = self.survey.reads_rows and not self.survey.changes_input
        self._in_place = self.reads_grams and isinstance(self.survey.training, Chained)
        self.floats_per_record = self.survey.floats_per_record
        self.takes_stretches = self.survey.factored
        self.method = self.survey.training.describe()
        self.random = self.survey.random
        self.floats_per_row = self.survey.floats_per_row
        self.flops_per_row = self.survey.flops_per_row

    def start(self) -> NDArray[np.float64]:
        return self._start.double().cpu().numpy()

    def calibrate(self, rows: Rows) -> None:
        if self._norms:
            count = max(1, len(rows) // SAMPLE_ROWS)
            batches = (rows.x[first::count] for first in range(min(count, SAMPLE_BATCHES)))
            self._sample = [self._coded(torch.from_numpy(x.copy())).cpu() for x in batches]

    def batch(self, x: Tensor, y: Tensor) -> Batch:
        x = self._coded(x)
        norms = squares(x.flatten(3)).sqrt_() if self.reads_grams else None
        return Batch(x, y, norms)

    def _coded(self, x: Tensor) -> Tensor:
        coded = x.to(self._start.device, self.survey.takes)
        if not coded.is_floating_point() and not torch.equal(coded.to(x), x):
            raise InputError(
                'The model takes indices, but the rows hold fractions. Set data.scale = "none".'
            )
        return coded

    def _work(self, parts: Parts, x: Tensor, seeds: Tensor | None = None) -> Work:
        x = x.expand(len(next(iter(parts.values()))), *x.shape[1:])
        return Work(parts, x.clone() if self.survey.changes_input else x, seeds)

    def _batch_work(self, parts: Parts, batch: Batch, seeds: Tensor | None) -> Work:
        rows, keys = batch.rows, None if seeds is None else seeds.flatten(1)
        plain = all(isinstance(part, Tensor) for part in parts.values())
        if self._in_place and plain and isinstance(rows, Picked) and worth_reading_in_place(rows):
            index = rows.index.flatten(1).expand(len(next(iter(parts.values()))), -1)
            return Work(parts, Picked(rows.table, index), keys)
        return self._work(parts, batch.x.flatten(1, 2), keys)

    @contextmanager
    def running(self, seed: int) -> Iterator[None]:
        """Around the user's code: it draws from this seed, and its failures are explained."""
        device = self._start.device
        try:
            with full_precision(device), seeded(seed, device) if self.random else nullcontext():
                yield
        except Exception as error:
            # An error's text may quote a record, and a deployed node would pass it on.
            cause = type(error).__name__ if self._private else describe(error)
            hint = " Without [privacy] its text is shown too." if self._private else ""
            raise InputError(f"The model failed on the data's rows: {cause}.{hint}") from error

    def places(self) -> Places:
        return self.layout.slices

    def matrices(self) -> Mapping[str, torch.Size]:
        route = self.survey.training
        names = route.matrices if isinstance(route, Batched) else ()
        return {name: self.layout.shapes[name] for name in names}

    def gradients(self, w: Tensor, batch: Batch, seeds: Tensor | None = None) -> Gradients:
        return self.gradients_at(self.layout.cut(w.to(self._start)), batch, seeds)

    def gradients_at(self, parts: Parts, batch: Batch, seeds: Tensor | None = None) -> Gradients:
        def backward(weights: Tensor, owners: int) -> Vectors:
            work = self._batch_work(parts, batch, seeds)
            y = batch.y.flatten(1).expand_as(weights)
            with self.running(0 if seeds is None else int(seeds[0, 0, 0])):
                forms = self.survey.training.gradients(work, y, weights, owners)[1]
            forms = {name: _with_gram(form, batch, work.rows) for name, form in forms.items()}
            return Vectors(forms, self.layout.slices, weights.new_zeros(len(weights), owners))

        runs = len(next(iter(parts.values())))
        return NetworkGradients(backward, self._start, runs, batch, self.mixes_rows)

    def _chunks(self, w: NDArray[np.float64], x: NDArray[Any]) -> Iterator[tuple[int, slice, Work]]:
        """A run, some of the rows, and the work that they make."""
        count = -(-len(x) // max(64, self.chunk_floats // self.floats_per_row))
        for run, one in enumerate(torch.from_numpy(w).to(self._start).split(1)):
            for chunk in range(count):
                rows = slice(chunk * len(x) // count, (chunk + 1) * len(x) // count)
                if self.mixes_rows:  # Rows may be sorted, and statistics need a fair sample.
                    rows = slice(chunk, None, count)
                given = self._coded(torch.from_numpy(x[rows]))[None]
                yield run, rows, self._work(self.layout.cut(one), given)

    def evaluate(
        self, w: NDArray[np.float64], rows: Rows, weights: NDArray[np.float64], gradient: bool
    ) -> Evaluation:
        loss, total = np.zeros(len(w)), np.zeros(w.shape) if gradient else None
        route = self.survey.evaluation
        for run, part, work in self._chunks(w, rows.x):
            y = torch.from_numpy(rows.y[part]).to(self._start.device)
            with self.running(0):
                if total is None:
                    losses = self.loss(route.outputs(work)[0], y)
                else:
                    weight = torch.from_numpy(weights[part]).to(self._start)
                    losses, forms = route.gradients(work, y[None], weight[None], 1)
                    for name, form in forms.items():
                        total[run, self.layout.slices[name]] += (
                            form.sums(None, 1).cpu().numpy()[0, 0]
                        )
            loss[run] += np.sum(losses.cpu().numpy() * weights[part])
        return Evaluation(loss, total)

    def _outputs(
        self, w: NDArray[np.float64], x: NDArray[Any]
    ) -> Iterator[tuple[int, slice, Tensor]]:
        settled, route = self._sample is not None, self.survey.evaluation
        module = lru_cache(1)(lambda run: self.module(w[run]).to(self._start.device))
        for run, part, work in self._chunks(w, x):
            with self.running(0), torch.no_grad():
                outputs = module(run)(work.x[0]) if settled else route.outputs(work)[0]
            yield run, part, outputs.reshape(len(outputs), -1)

    def predict(self, w: NDArray[np.float64], x: NDArray[Any]) -> NDArray[Any]:
        found = np.empty((len(w), len(x)), np.float64 if self._classes is None else np.int64)
        for run, part, outputs in self._outputs(w, x):
            if self._classes is None:
                decided = outputs[:, 0]
            elif outputs.shape[1] == 1:
                decided = outputs[:, 0] > self.loss.threshold
            else:
                decided = outputs[:, : self._classes].argmax(1)
            found[run, part] = decided.cpu().numpy()
        return found

    def module(self, w: NDArray[np.float64]) -> nn.Module:
        module = copied(self._module).cpu().eval()
        with torch.no_grad():
            for name, value in self.layout.split(torch.from_numpy(w)).items():
                module.get_parameter(name).copy_(value)
        if self._sample is not None:
            with self.running(0):
                keep_running_statistics(module, self._norms, self._sample)
            module.load_state_dict(self._statistics, strict=False)
        return module

    def restore(self, state: dict[str, Tensor]) -> NDArray[np.float64]:
        own = self._module.state_dict()
        self._statistics = {
            key: value
            for key, value in state.items()
            if key not in own and key.rpartition(".")[0] in self._norms
        }
        self._sample = [] if self._statistics else None
        self._module.load_state_dict({k: v for k, v in state.items() if k not in self._statistics})
        return self.layout.flatten(self._module).double().cpu().numpy()

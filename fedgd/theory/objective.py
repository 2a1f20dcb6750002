"""The true objective f(w) = Σ p_i f_i(w) + (λ/2)‖w‖². It needs everyone's rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from fedgd.data.federation import Rows
from fedgd.models.base import Model
from fedgd.models.linear import Linear
from fedgd.randomness import Floats, Ints

MAX_GRAM_WIDTH = 3000
# Past 10,000 numbers OpenBLAS wakes its threads, which then spin and slow torch's.
_LONGEST_DOT = 1 << 13


def squares(w: Floats) -> Floats:
    """‖w‖² along the last axis."""
    if w.shape[-1] <= _LONGEST_DOT:
        found: Floats = np.vecdot(w, w)
    else:
        blocks, rest = divmod(w.shape[-1], _LONGEST_DOT)
        whole = w[..., rest:].reshape(*w.shape[:-1], blocks, _LONGEST_DOT)
        found = squares(whole).sum(-1) + squares(w[..., :rest])
    return found


@dataclass(frozen=True, eq=False)
class Objective:
    model: Model
    rows: Rows
    weights: Floats
    """γ_j = p_i/n_i for each row."""
    l2: float

    def value(self, w: Floats) -> Floats:
        """[runs], for w[runs, size]"""
        return self.model.evaluate(w, self.rows, self.weights, False).loss + self._penalty(w)

    def value_and_gradient(self, w: Floats) -> tuple[Floats, Floats]:
        found = self.model.evaluate(w, self.rows, self.weights, True)
        assert found.gradient is not None
        return found.loss + self._penalty(w), found.gradient + self.l2 * w

    def _penalty(self, w: Floats) -> Floats:
        return self.l2 / 2 * squares(w)

    @cached_property
    def gram(self) -> torch.Tensor | None:
        """Σ γ_j x_j x_jᵀ, for a linear model."""
        model = self.model
        if not isinstance(model, Linear) or model.width > MAX_GRAM_WIDTH:
            return None
        gram = torch.zeros(model.width, model.width, dtype=torch.float64)
        for part, x, _ in model.scores(model.start()[None], self.rows.x):
            x = model.batch(x[None, None], x[None, None, :, 0]).x[0, 0]
            gram.addmm_(x.T * torch.from_numpy(self.weights[part]), x)
        return gram

    @cached_property
    def curvature(self) -> tuple[float, float] | None:
        """Λ_min and Λ. A smallest eigenvalue that is lost in rounding counts as 0."""
        if self.gram is None:
            return None
        least, most = torch.linalg.eigvalsh(self.gram)[[0, -1]].clamp(min=0).tolist()
        return (least if least > 1e-12 * most else 0.0), most

    def client_moments(self, w: Floats, sizes: Ints) -> tuple[Floats, Floats]:
        """Each client's ‖mean loss gradient‖² and mean of ‖record gradient‖², at w[size]."""
        model = self.model
        assert isinstance(model, Linear)
        owners = torch.from_numpy(np.repeat(np.arange(len(sizes)), sizes))
        sums = torch.zeros(model.outputs, len(sizes), model.width, dtype=torch.float64)
        records = sums.new_zeros(len(sizes))
        for part, x, scores in model.scores(w[None], self.rows.x):
            batch = model.batch(x[None, None], torch.from_numpy(self.rows.y[part])[None, None])
            slopes = model.loss.slope(scores, batch.y)[0]
            lengths = batch.x[0, 0].square().sum(1)
            records.index_add_(0, owners[part], slopes.square().sum(0) * lengths)
            for total, slope in zip(sums, slopes, strict=True):
                total.index_add_(0, owners[part], slope[:, None] * batch.x[0, 0])
        return sums.square().sum((0, 2)).numpy() / sizes**2, records.numpy() / sizes

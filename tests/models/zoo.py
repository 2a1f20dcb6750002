"""Modules that users write, and plain autograd to judge their gradients by."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from fedgd.data.federation import Facts
from fedgd.models.network.dropout import seeded
from fedgd.models.network.model import Network
from fedgd.models.network.state import copied
from fedgd.node.hosted import Clip
from fedgd.node.summing import Sum

CPU = torch.device("cpu")
DEVICES = [CPU, torch.device("cuda")] if torch.cuda.is_available() else [CPU]
CLASSES = 3


def facts(shape, classes=CLASSES):
    labels = classes and tuple(map(str, range(classes)))
    return Facts(tuple(shape), labels, np.inf, np.inf, ("a",), np.array([1]))


def network(
    build, shape, loss=nn.CrossEntropyLoss, classes=CLASSES, private=True, dtype=torch.float64,
    device=CPU,
):  # fmt: skip
    """The model, and a copy of its module for plain autograd on the CPU."""
    with seeded(0, device):
        module = build().to(dtype)
        own = copied(module).to(device)
        return Network("test", own, loss, facts(shape, classes), private), module


def plain_gradients(module, w, x, y, loss=F.cross_entropy):
    """[runs, units, rows, size], one record at a time."""
    trained = [p for p in module.parameters() if p.requires_grad]
    found = []
    for one, xs, ys in zip(
        w, x.expand(len(w), *x.shape[1:]), y.expand(len(w), -1, -1), strict=True
    ):
        nn.utils.vector_to_parameters(one, trained)
        for row, target in zip(xs.flatten(0, 1), ys.flatten(), strict=True):
            value = loss(module(row[None].clone()), target[None])
            parts = torch.autograd.grad(value, trained, materialize_grads=True)
            found.append(torch.cat([part.flatten() for part in parts]))
    return torch.stack(found).view(len(w), *y.shape[1:], -1)


def sample(model, shape, runs=2, sizes=(3, 1, 2), shared=False, seed=0, tokens=None):
    """w, x, y and weights for clients of these sizes, padded with rows of weight 0."""
    rng = np.random.default_rng(seed)
    layout = (1 if shared else runs, len(sizes), max(sizes))
    w = model.start() + 0.2 * rng.standard_normal((runs, model.size))
    x = rng.integers(tokens, size=layout + shape) if tokens else rng.standard_normal(layout + shape)
    weights = rng.uniform(0.5, 1, layout) * (np.arange(layout[2]) < np.array(sizes)[:, None])
    return map(torch.from_numpy, (w, x, rng.integers(CLASSES, size=layout), weights))


def total(gradients, weights, like):
    found = torch.zeros_like(like)
    gradients.add_to(found, weights)
    return found


def clipped_total(gradients, weights, bound, shares, like):
    into = Sum(torch.zeros_like(like), shares, Clip(bound), ())
    into.add(gradients.messages(weights), slice(None))
    return into.total


def clipped(vectors, bound):
    return vectors * (bound / vectors.norm(dim=-1, keepdim=True)).clamp(max=1)


def assert_matches_autograd(model, module, shape, loss=F.cross_entropy, **layout):
    """In float32, which takes the compiled loops, the truth is still computed in float64."""
    w, x, y, weights = sample(model, shape, **layout)
    rounding = 1e-7 if next(module.parameters()).dtype == torch.float64 else 1e-4
    records = plain_gradients(module.double(), w, x, y, loss)
    w, y, weights, records = (t.to(model.survey.trial[0].device) for t in (w, y, weights, records))
    batch = model.batch(x, y)
    messages = (records * weights[..., None]).sum(2)

    def check(got, want):
        atol = rounding * float(records.abs().max())
        torch.testing.assert_close(got.double(), want, rtol=rounding / 10, atol=atol)

    check(model.gradients(w, batch).record_norms(), records.norm(dim=3))
    check(model.gradients(w, batch).messages(weights).dense(), messages)
    like = w.to(model.survey.trial[0])
    check(total(model.gradients(w, batch), weights, like), messages.sum(1))

    bound = records.norm(dim=3).median().clamp(min=1e-3)
    gradients = model.gradients(w, batch)
    gradients.clip_records(bound.view(1, 1, 1).to(like))
    want = (clipped(records, bound) * weights[..., None]).sum(2)
    check(gradients.messages(weights).dense(), want)
    check(total(gradients, weights, like), want.sum(1))

    bound = messages.norm(dim=2).median().clamp(min=1e-3)
    shares = torch.linspace(1, 2, y.shape[1], dtype=w.dtype)[None]
    terms = bound.view(1, 1).to(like), shares.to(like), like
    got = clipped_total(model.gradients(w, batch), weights, *terms)
    check(got, (clipped(messages, bound) * shares[..., None]).sum(1))


class Custom(nn.Module):
    """A module from a function of itself and its input, and its named parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def head(*layers, shape):
    """The layers, then a linear one to the classes."""
    body = nn.Sequential(*layers, nn.Flatten())
    return body.append(nn.Linear(body(torch.zeros(2, *shape)).shape[1], CLASSES))

"""Which modules run as a chain, and that a chain gives what the module itself would."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from zoo import Custom, assert_matches_autograd, head, network, plain_gradients, sample

from fedgd import loops
from fedgd.models.network.architectures import cnn, mlp
from fedgd.models.network.chain import Chained
from fedgd.models.network.passes import Batched
from fedgd.models.network.uses import Work

IMAGE, ROW = (2, 6, 6), (4,)


def dense(function, inputs=4):
    return lambda: Custom(function, a=nn.Linear(inputs, 4), out=nn.Linear(4, 3))


def image(*layers):
    return lambda: head(nn.Conv2d(2, 4, 2), *deepcopy(layers), shape=IMAGE), IMAGE


def hooked(hook):
    module = mlp(ROW, 3, (5,))
    module[1].register_forward_hook(hook)
    return module


def pooled_and_kept(m, x):
    h = m.a(x).relu()
    return m.out(torch.cat([F.max_pool2d(h, 2).flatten(1), h.mean((2, 3))], 1))


class Reversed(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.view_as(x))
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda _, g: -g)


CHAINS = {
    "mlp": (lambda: mlp(IMAGE, 3, (5, 4), "gelu"), IMAGE),
    "cnn": (lambda: cnn((1, 28, 28), 3, (4,), "tanh", (4, 4)), (1, 28, 28)),
    "by hand": (
        dense(lambda m, x: m.out(m.a(x.view(x.size(0), -1) / 2).relu()).log_softmax(1), 72),
        IMAGE,
    ),
    "along the last axis": (lambda: head(nn.Linear(6, 2), nn.Softmax(-1), shape=IMAGE), IMAGE),
    "norms": (lambda: head(nn.Linear(4, 5), nn.LayerNorm(5), nn.RMSNorm(5), shape=ROW), ROW),
    "used twice": (dense(lambda m, x: m.out(m.a(m.a(x).tanh()))), ROW),
    "frozen first": (
        lambda: head(nn.Linear(4, 5).requires_grad_(False), nn.SiLU(), shape=ROW),
        ROW,
    ),
    "writes into a copy": (dense(lambda m, x: m.out(m.a(x.to(copy=True).relu_()))), ROW),
    "a hook that scales": (lambda: hooked(lambda _, __, result: result * 2), ROW),
    "relu, then maxima": image(nn.GroupNorm(2, 4), nn.ReLU(True), nn.MaxPool2d(2)),
    "norm, then maxima twice": image(nn.GroupNorm(1, 4), nn.MaxPool2d(2, 1), nn.MaxPool2d(2)),
    "norm, then padded maxima": image(nn.GroupNorm(2, 4), nn.MaxPool2d(2, ceil_mode=True)),
    "norm, then means": image(nn.GroupNorm(2, 4), nn.AvgPool2d(2)),
    "norm along a row": image(nn.Flatten(2), nn.GroupNorm(2, 4), nn.Tanh(), nn.MaxPool1d(3, 2)),
    "norm, reshaped for the maxima": image(nn.GroupNorm(2, 4), nn.Flatten(2), nn.MaxPool1d(4)),
    "norm of a volume": (
        lambda: head(nn.GroupNorm(2, 4), nn.MaxPool3d((1, 2, 3)), shape=(4, 2, 4, 7)),
        (4, 2, 4, 7),
    ),
    "sigmoid, then padded maxima": image(nn.Sigmoid(), nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2)),
    "gelu, which falls, then maxima": image(nn.GELU(), nn.MaxPool2d(2)),
    "in place after the maxima": image(nn.ReLU(), nn.MaxPool2d(2), nn.LeakyReLU(0.3, True)),
    "relu, then means": image(nn.ReLU(), nn.AvgPool2d(2)),
    "relu, then maxima along a row": image(nn.ReLU(), nn.Flatten(2), nn.MaxPool1d(4)),
}
OTHERS = {
    "skip": (dense(lambda m, x: m.out(x + m.a(x))), ROW),
    "result dropped": (dense(lambda m, x: m.out([h := m.a(x), h.relu()][0])), ROW),
    "detached": (dense(lambda m, x: m.out(m.a(x).detach())), ROW),
    "own derivative": (dense(lambda m, x: m.out(Reversed.apply(m.a(x)))), ROW),
    "transposed": (lambda: Custom(lambda m, x: m.a(x.mT.flatten(1)), a=nn.Linear(72, 3)), IMAGE),
    "softmax over channels": image(nn.Softmax(1)),
    "pooled and kept": (
        lambda: Custom(pooled_and_kept, a=nn.Conv2d(2, 4, 3), out=nn.Linear(20, 3)),
        IMAGE,
    ),
    "branch on the data": (dense(lambda m, x: m.out(m.a(x if x.max() < 2.5 else -x))), ROW),
}


@pytest.mark.parametrize("name", CHAINS | OTHERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shared", [False, True])
def test_only_a_chain_is_run_as_one_and_all_match_autograd(name, dtype, shared):
    build, shape = (CHAINS | OTHERS)[name]
    model, module = network(build, shape, dtype=dtype)
    assert isinstance(model.survey.training, Chained) == (name in CHAINS)
    assert_matches_autograd(model, module, shape, shared=shared)
    if name in CHAINS:
        assert model.survey.training.trace()


@pytest.mark.skipif(not loops.can_run(), reason="needs the compiled loops")
@pytest.mark.parametrize(("dtype", "poolings"), [(torch.float32, 0), (torch.float64, 1)])
def test_a_compiled_group_norm_takes_its_own_maxima(dtype, poolings):
    model, _ = network(*CHAINS["relu, then maxima"], dtype=dtype)
    links = model.survey.training.trace().links
    assert sum(getattr(link, "func", None) is F.max_pool2d for link in links) == poolings


def test_a_forward_that_changes_its_mind_is_followed():
    chosen = [torch.relu]
    model, module = network(dense(lambda m, x: m.out(chosen[0](m.a(x)))), ROW)
    for activation, is_chain in ((torch.tanh, True), (lambda h: h * h, False), (torch.relu, False)):
        chosen[0] = activation
        assert_matches_autograd(model, module, ROW)
        assert bool(model.survey.training.trace()) == is_chain


@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_a_loss_may_read_what_a_hook_put_aside():
    seen = {}

    def loss(outputs, targets):
        return F.cross_entropy(outputs, targets) + 1e-3 * seen["hidden"].abs().mean()

    model, module = network(lambda: hooked(lambda _, __, h: seen.update(hidden=h)), ROW, loss)
    assert_matches_autograd(model, module, ROW, loss)


def test_a_write_by_torchscript_is_not_left_out():
    floor = torch.jit.CompilationUnit("def floor(x): return x.clamp_(min=-0.5)\n").floor
    model, module = network(dense(lambda m, x: m.out(m.a(floor(x * 1)))), ROW)
    assert_matches_autograd(model, module, ROW)


def test_a_write_that_the_survey_did_not_see_leaves_the_rows_alone():
    chosen = [torch.relu]
    model, module = network(dense(lambda m, x: m.out(m.a(chosen[0](x)))), ROW)
    chosen[0] = torch.relu_
    w, x, y, _ = sample(model, ROW)
    before = x.clone()
    norms = model.gradients(w, model.batch(x, y)).record_norms()
    assert torch.equal(x, before)
    torch.testing.assert_close(norms, plain_gradients(module, w, x, y).norm(dim=3))


def test_dropout_drops_what_it_would_under_vmap():
    build, shape = image(nn.Dropout(0.3, inplace=True), nn.Tanh(), nn.MaxPool2d(2), nn.Dropout())
    model, _ = network(build, shape)
    chain = model.survey.training
    mapped = Batched(chain.module, chain.layout, chain.loss, chain.ruled)
    w, x, _, _ = sample(model, shape)
    work = Work(model.layout.cut(w), x.flatten(1, 2), torch.arange(18).view(2, 9))
    assert isinstance(chain, Chained)
    torch.testing.assert_close(chain.outputs(work), mapped.outputs(work))
    assert not torch.allclose(chain.outputs(work), model.survey.evaluation.outputs(work))

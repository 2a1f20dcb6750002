"""Modules as users write them: the right gradients by the fastest way, or a clear refusal."""

import cloudpickle
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from zoo import (
    DEVICES,
    Custom,
    assert_matches_autograd,
    clipped_total,
    head,
    network,
    plain_gradients,
    sample,
    total,
)

from fedgd.data.federation import Rows
from fedgd.errors import InputError
from fedgd.models.network.architectures import cnn, mlp
from fedgd.models.network.dropout import masks
from fedgd.models.network.losses import RecordLoss

IMAGE, TEXT, ROW = (2, 6, 6), (5,), (4,)


def frozen(module, *names):
    for name in names:
        module.get_parameter(name).requires_grad_(False)
    return module


def tied():
    table, out = nn.Embedding(3, 4), nn.Linear(4, 3, bias=False)
    out.weight = table.weight
    return Custom(lambda m, x: m.out(m.table(x).tanh().mean(1)), table=table, out=out)


def residual(m, x):
    h = m.a(x)
    h += m.b(h.tanh())
    return m.out(h.relu_().flatten(1))


def without_gradient(m, x):
    with torch.no_grad():
        x = m.a(x)
    return m.out(x)


def keeping(m, x):
    m.features = m.a(x)
    return m.out(m.features)


def remembering(m, x):
    m.top = max(m.top, float(x.detach().abs().max()))
    return x / m.top


def transformer(m, x):
    h = m.table(x) + m.places(torch.arange(x.shape[1], device=x.device))
    return m.out(m.layer(h.transpose(0, 1)).mean(0))


def dense(function):
    return lambda: Custom(function, a=nn.Linear(4, 4), out=nn.Linear(4, 3))


FAST, MIXED, LOOP = "fast rules", "torch.func for", "in a loop"
MODULES = {
    "mlp": (lambda: mlp(IMAGE, 3, (5, 4)), IMAGE, FAST),
    "cnn": (lambda: cnn((1, 28, 28), 3, (4,), "tanh", (2, 3, 2)), (1, 28, 28), FAST),
    "cnn on small images": (lambda: cnn(IMAGE, 3, (4,), "relu", (2, 3)), IMAGE, FAST),
    "in place": (lambda: head(nn.Linear(4, 6), nn.ReLU(True), shape=ROW), ROW, FAST),
    "in place on the input": (dense(lambda m, x: m.out(m.a(x.mul_(2)))), ROW, FAST),
    "residual in place": (
        lambda: Custom(
            residual, a=nn.Conv2d(2, 2, 3), b=nn.Conv2d(2, 2, 3, padding=1), out=nn.Linear(32, 3)
        ),
        IMAGE,
        FAST,
    ),
    "flattened by view": (
        lambda: Custom(
            lambda m, x: m.out(F.max_pool2d(m.a(x), 2).relu_().view(x.size(0), -1)),
            a=nn.Conv2d(2, 3, 3),
            out=nn.Linear(12, 3),
        ),
        IMAGE,
        FAST,
    ),
    "keeps an activation": (dense(keeping), ROW, FAST),
    "old weight norm": (lambda: head(nn.utils.weight_norm(nn.Linear(4, 5)), shape=ROW), ROW, MIXED),
    "layer used twice": (dense(lambda m, x: m.out(m.a(m.a(x).tanh()))), ROW, FAST),
    "convolution used twice": (
        lambda: head(*[nn.Conv2d(2, 2, 2), nn.Tanh()] * 2, shape=IMAGE),
        IMAGE,
        FAST,
    ),
    "tied embedding": (tied, TEXT, FAST),
    "frozen layer": (lambda: frozen(mlp(ROW, 3, (5,)), "1.weight", "1.bias"), ROW, FAST),
    "frozen bias": (lambda: frozen(mlp(ROW, 3, (5,)), "1.bias"), ROW, FAST),
    "frozen weight": (lambda: frozen(mlp(ROW, 3, (5,)), "1.weight"), ROW, MIXED),
    "frozen BatchNorm": (
        lambda: head(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2).eval(), shape=IMAGE),
        IMAGE,
        MIXED,
    ),
    "no_grad inside": (dense(without_gradient), ROW, FAST),
    "unused layer": (dense(lambda m, x: m.out(x)), ROW, MIXED),
    "rows reshaped": (
        lambda: Custom(
            lambda m, x: m.a(x.view(-1, 6)).view(len(x), -1, 3).sum(1), a=nn.Linear(6, 3)
        ),
        IMAGE,
        FAST,
    ),
    "weight also used directly": (dense(lambda m, x: m.out(m.a(x) @ m.a.weight)), ROW, MIXED),
    "weight also used detached": (
        dense(lambda m, x: m.out(m.a(x) @ m.a.weight.detach())),
        ROW,
        MIXED,
    ),
    "one bias for all outputs": (
        lambda: Custom(
            lambda m, x: F.linear(x, m.a.weight, m.shift),
            a=nn.Linear(4, 3, bias=False),
            shift=nn.Parameter(torch.ones(1), requires_grad=False),
        ),
        ROW,
        MIXED,
    ),
    "PReLU": (lambda: head(nn.Linear(4, 6), nn.PReLU(), shape=ROW), ROW, MIXED),
    "grouped convolution": (lambda: head(nn.Conv2d(2, 4, 3, groups=2), shape=IMAGE), IMAGE, MIXED),
    "weight norm": (
        lambda: head(nn.utils.parametrizations.weight_norm(nn.Linear(4, 5)), shape=ROW),
        ROW,
        MIXED,
    ),
    "transformer": (
        lambda: Custom(
            transformer,
            table=nn.Embedding(3, 4),
            places=nn.Embedding(5, 4),
            layer=nn.TransformerEncoderLayer(4, 2, 6, dropout=0),
            out=nn.Linear(4, 3),
        ),
        TEXT,
        FAST,
    ),
    "branch on the data": (
        dense(lambda m, x: m.out(torch.stack([m.a(r) if r[0] > 0 else r for r in x]))),
        ROW,
        LOOP,
    ),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm` is deprecated")
@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("device", DEVICES, ids=str)
def test_gradients_match_plain_autograd(name, dtype, device, monkeypatch):
    monkeypatch.setattr("fedgd.models.network.kernels.LARGE", 0)
    build, shape, way = MODULES[name]
    model, module = network(build, shape, dtype=dtype, device=device)
    assert way in model.method
    assert (MIXED in model.method) == (way == MIXED)
    assert_matches_autograd(model, module, shape, tokens=3 if shape == TEXT else None)
    model.module(model.start())


@pytest.mark.parametrize("name", ["mlp", "cnn on small images", "PReLU", "frozen bias"])
def test_a_model_that_was_sent_to_another_process_gives_the_same(name):
    build, shape, _ = MODULES[name]
    model, module = network(build, shape)
    assert_matches_autograd(cloudpickle.loads(cloudpickle.dumps(model)), module, shape)


@pytest.mark.parametrize("name", ["mlp", "cnn on small images", "PReLU", "branch on the data"])
@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e300])
def test_a_gradient_that_is_not_finite_never_passes_the_clip(name, poison):
    build, shape, _ = MODULES[name]
    model, _ = network(build, shape)
    w, x, y, weights = sample(model, shape)
    bad = x.clone()
    bad[:, 0, 1] = poison
    bound, shares = torch.ones(1, 1, dtype=w.dtype), torch.ones(1, 3, dtype=w.dtype)

    def by_record(x, weights):
        gradients = model.gradients(w, model.batch(x, y))
        gradients.clip_records(bound[None])
        return total(gradients, weights, w)

    def by_client(x, weights):
        return clipped_total(model.gradients(w, model.batch(x, y)), weights, bound, shares, w)

    for summed, erased in ((by_record, (0, 1)), (by_client, (0,))):
        without = weights.clone()
        without[:, *erased] = 0
        assert ((summed(bad, weights) - summed(x, without)).norm(dim=1) <= 1 + 1e-9).all()


def aliased():
    layer = nn.Linear(4, 3)
    return Custom(lambda m, x: x @ m.plain[0].T, layer=layer, plain=[layer.weight])


@pytest.mark.parametrize(
    ("loss", "threshold"),
    [
        (F.binary_cross_entropy, 0.5),
        (nn.MSELoss, 0.5),
        (lambda p, t: -(3 * t * p.clamp(min=1e-6).log() + (1 - t) * (1 - p).log()), 0.5),
        (nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0)), 0),
        (lambda s, t: (1 - s * (2 * t - 1)).relu(), 0),
    ],
)
def test_the_loss_says_whether_one_output_is_a_probability(loss, threshold):
    assert RecordLoss(loss, torch.device("cpu"), torch.float32).threshold == threshold


def test_state_that_the_trial_does_not_show_is_forgotten_between_records():
    def rare(m, x):
        m.scale = m.scale * (2 if x.min() < -50 else 1)
        return m.out(x * m.scale)

    model, _ = network(lambda: Custom(rare, out=nn.Linear(4, 3), scale=1.0), ROW)
    w, x, y, _ = sample(model, ROW, runs=1)
    before = model.gradients(w, model.batch(x, y)).record_norms()
    x[0, 0, 0] = -99
    after = model.gradients(w, model.batch(x, y)).record_norms()
    assert torch.equal(before.flatten()[1:], after.flatten()[1:])


def hinge(outputs, targets):
    return (1 - outputs.gather(1, targets[:, None])).relu().mean() + outputs.square().mean()


CLASS_WEIGHTS = torch.tensor([1.0, 2.0, 5.0], dtype=torch.float64)


@pytest.mark.parametrize(
    ("loss", "plain"),
    [
        (hinge, hinge),
        (lambda o, t: -o[0, int(t)].tanh(), lambda o, t: -o[0, int(t)].tanh()),
        (nn.MultiMarginLoss, F.multi_margin_loss),
        (
            nn.CrossEntropyLoss(CLASS_WEIGHTS),
            lambda o, t: CLASS_WEIGHTS[t[0]] * F.cross_entropy(o, t),
        ),
    ],
)
def test_any_loss(loss, plain):
    model, module = network(lambda: mlp(ROW, 3, (5,)), ROW, loss)
    assert_matches_autograd(model, module, ROW, plain)


@pytest.mark.parametrize(
    ("loss", "classes", "plain"),
    [(nn.L1Loss, None, F.l1_loss), (nn.BCEWithLogitsLoss, 2, F.binary_cross_entropy_with_logits)],
)
def test_one_output(loss, classes, plain):
    model, module = network(lambda: mlp(ROW, 1, (5,)), ROW, loss, classes)
    w, x, y, _ = sample(model, ROW, runs=1)
    y = y % 2 if classes else y / 3
    want = plain_gradients(module, w, x, y, lambda o, t: plain(o[:, 0], t.double()))
    torch.testing.assert_close(
        model.gradients(w, model.batch(x, y)).record_norms(), want.norm(dim=3)
    )
    scores = module(x.flatten(0, 2)).detach().numpy().T
    predicted = model.predict(w.numpy(), x.flatten(0, 2).numpy())
    np.testing.assert_allclose(predicted, scores > 0 if classes else scores)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (lambda: nn.BatchNorm2d(2), r"'1' \(BatchNorm2d\).*GroupNorm"),
        (lambda: nn.BatchNorm2d(2, track_running_stats=False).eval(), "BatchNorm2d"),
        (lambda: nn.InstanceNorm2d(2, track_running_stats=True), "track_running_stats=False"),
        (lambda: Custom(lambda m, x: x - x.mean(0)), "depends on the other rows"),
        (lambda: Custom(remembering, top=1.0), "remembers earlier rows"),
        (lambda: Custom(lambda m, x: x.cumsum(0)), "depends on the other rows"),
        (
            lambda: Custom(
                lambda m, x: x + 0 * m.seen.add_(x.detach().sum() + 1),
                seen=nn.Buffer(torch.zeros(())),
            ),
            "changes '1.seen'",
        ),
    ],
)
def test_what_cannot_be_private_is_refused_with_the_remedy(layer, cause):
    with pytest.raises(InputError, match=cause):
        network(lambda: head(nn.Conv2d(2, 2, 3), layer(), shape=IMAGE), IMAGE)


def test_batch_norm_without_privacy_sees_a_clients_own_rows_and_no_padding():
    model, module = network(
        lambda: head(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2), shape=IMAGE), IMAGE, private=False
    )
    w, x, y, weights = sample(model, IMAGE, runs=1, sizes=(4, 2))
    nn.utils.vector_to_parameters(w[0], module.parameters())
    loss = F.cross_entropy(module(x[0, 1, :2]), y[0, 1, :2], reduction="none") @ weights[0, 1, :2]
    want = nn.utils.parameters_to_vector(torch.autograd.grad(loss, list(module.parameters())))
    gradients = model.gradients(w, model.batch(x, y))
    torch.testing.assert_close(gradients.messages(weights).dense()[0, 1], want)
    weights[0, 0] = 0
    torch.testing.assert_close(total(gradients, weights, w)[0], want)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: nn.Linear(5, 3), r"rows, each of shape \[4\].*mat1"),
        (lambda: nn.Linear(4, 2), "one of 3 classes"),
        (lambda: nn.Linear(4, 3).requires_grad_(False), "no parameter to train"),
        (aliased, "through a lambda or a plain list"),
        (
            lambda: Custom(lambda m, x: m.a(x.squeeze()).log_softmax(1), a=nn.Linear(4, 3)),
            "one row",
        ),
        (dense(lambda m, x: (m.out(x), x)), "one tensor.*tuple"),
    ],
)
def test_a_module_that_does_not_fit_is_explained(build, cause):
    with pytest.raises(InputError, match=cause):
        network(build, ROW)


def test_a_private_models_failure_does_not_quote_the_record():
    model, _ = network(tied, TEXT)
    w, x, y, weights = sample(model, TEXT, tokens=3)
    with pytest.raises(InputError, match="failed on the data's rows") as failure:
        total(model.gradients(w, model.batch(x + 4710, y)), weights, w)
    assert "471" not in str(failure.value)


def test_dropout_follows_each_records_seed_and_gives_that_masks_gradient():
    model, module = network(lambda: head(nn.Linear(4, 9), nn.Dropout(0.4), shape=ROW), ROW)
    w, x, y, _ = sample(model, ROW, runs=1, sizes=(1,) * 4)
    seeds = torch.tensor([11, -5, 2**62, 7]).view(1, 4, 1)
    weights, state = torch.ones(1, 4, 1), torch.get_rng_state()
    got = model.gradients(w, model.batch(x, y), seeds).messages(weights).dense()
    assert torch.equal(state, torch.get_rng_state())
    for unit, mask in enumerate(masks(seeds, 1, (9,), 0.4, w.dtype)[0]):
        module[1] = Custom(lambda m, h, mask=mask: h * mask)
        want = plain_gradients(module, w, x[:, unit, None], y[:, unit, None])
        torch.testing.assert_close(got[0, unit], want.flatten())


def test_masks_drop_the_stated_share_independently():
    first, second = (masks(torch.arange(400), call, (500,), 0.3, torch.float64) for call in (1, 2))
    assert float((first == 0).double().mean()) == pytest.approx(0.3, abs=0.004)
    assert float(first.mean()) == pytest.approx(1, abs=0.006)
    for one, other in ((first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert abs(np.corrcoef(one.flatten(), other.flatten())[0, 1]) < 0.01


def test_other_draws_follow_the_seed_and_leave_torchs_generator_alone():
    model, _ = network(dense(lambda m, x: m.out(m.a(x + torch.randn_like(x)))), ROW)
    w, x, y, weights = sample(model, ROW)
    state = torch.get_rng_state()
    same, again, other = (
        total(model.gradients(w, model.batch(x, y), torch.full(y.shape, seed)), weights, w)
        for seed in (1, 1, 2)
    )
    assert torch.equal(same, again)
    assert not torch.equal(same, other)
    assert torch.equal(state, torch.get_rng_state())


def test_the_observers_view_is_the_plain_modules_in_eval_mode(monkeypatch):
    monkeypatch.setattr("fedgd.models.network.model.Network.chunk_floats", 1)
    model, _ = network(lambda: head(nn.Conv2d(2, 3, 3), nn.Dropout2d(), shape=IMAGE), IMAGE)
    w, x, y, weights = sample(model, IMAGE, sizes=(150,), shared=True)
    x, y, weights = x[0, 0], y[0, 0], weights[0, 0]
    rows = Rows(x.numpy(), y.numpy())
    seen = model.evaluate(w.numpy(), rows, weights.numpy(), gradient=True)
    np.testing.assert_allclose(
        model.evaluate(w.numpy(), rows, weights.numpy(), False).loss, seen.loss
    )
    for run, predicted in enumerate(model.predict(w.numpy(), rows.x)):
        module = model.module(w[run].numpy())
        loss = F.cross_entropy(module(x), y, reduction="none") @ weights
        gradient = torch.autograd.grad(loss, list(module.parameters()))
        assert seen.loss[run] == pytest.approx(loss.item())
        np.testing.assert_allclose(seen.gradient[run], nn.utils.parameters_to_vector(gradient))
        np.testing.assert_array_equal(predicted, module(x).argmax(1))


@pytest.mark.parametrize("after_a_convolution", [False, True])
@pytest.mark.parametrize("only_in_training", [False, True])
def test_a_write_through_a_view_of_pooled_rows_is_not_lost(after_a_convolution, only_in_training):
    def forward(m, x):
        y = F.avg_pool1d(m.a(x) if after_a_convolution else x, 2)
        if m.training or not only_in_training:
            y.view(len(y), -1).mul_(3)
        return m.out(y.flatten(1)) + 0 * F.dropout(x, training=m.training).sum((1, 2))[:, None]

    shape, parts = (8, 100), {"a": nn.Conv1d(8, 8, 1), "out": nn.Linear(400, 3)}
    model, module = network(lambda: Custom(forward, **parts), shape, dtype=torch.float32)
    assert_matches_autograd(model, module, shape, runs=1, sizes=(100,))

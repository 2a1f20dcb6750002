"""Each fast rule against plain autograd, over shapes and ragged sizes."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from zoo import (
    CLASSES,
    DEVICES,
    Custom,
    assert_matches_autograd,
    head,
    network,
    plain_gradients,
    sample,
)

from fedgd.models import products
from fedgd.models.forms import Dense, Outer
from fedgd.models.network import kernels

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)
layouts = st.fixed_dictionaries(
    {
        "runs": st.integers(1, 3),
        "sizes": st.lists(st.integers(1, 5), min_size=1, max_size=3),
        "shared": st.booleans(),
        "dtype": st.sampled_from([torch.float32, torch.float64]),
        "device": st.sampled_from(DEVICES),
    }
)


def check(build, shape, layout, **more):
    layout = dict(layout)
    model, module = network(build, shape, dtype=layout.pop("dtype"), device=layout.pop("device"))
    assert model.method.startswith("fast rules")
    assert "torch.func" not in model.method
    assert_matches_autograd(model, module, shape, **layout, **more)


@quick
@given(
    layouts,
    st.lists(st.integers(1, 12), max_size=2),
    st.integers(1, 20),
    st.integers(1, 20),
    st.booleans(),
)
def test_linear(layout, places, inputs, outputs, bias):
    shape = (*places, inputs)
    check(lambda: head(nn.Linear(inputs, outputs, bias), nn.Tanh(), shape=shape), shape, layout)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(quick, max_examples=80)
@given(layouts, st.integers(1, 3), st.sampled_from([1, 2, 13]), st.integers(1, 17), st.data())
def test_convolution(layout, axes, inputs, outputs, data):
    def each(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * axes))

    size, stride, dilation = each(1, 3), each(1, 3), each(1, 2)
    named = ["valid", "same"] if set(stride) == {1} else ["valid"]
    padding = data.draw(st.sampled_from([each(0, 2), *named]))
    mode = data.draw(st.sampled_from(["zeros", "replicate"]))
    sides = [gap * (k - 1) + more for k, gap, more in zip(size, dilation, each(1, 4), strict=True)]
    shape, bias = (2, *sides), data.draw(st.booleans())
    kind = [nn.Conv1d, nn.Conv2d, nn.Conv3d][axes - 1]

    def build():
        layer = kind(inputs, outputs, size, stride, padding, dilation, bias=bias, padding_mode=mode)
        return head(kind(2, inputs, 1), layer, nn.Tanh(), shape=shape)

    check(build, shape, layout)


@quick
@given(layouts, st.integers(8, 10), st.integers(1, 5), st.booleans(), st.booleans(), st.data())
def test_convolution_of_overlapping_windows(layout, inputs, outputs, bias, first, data):
    size, dilation, padding = (
        data.draw(st.tuples(*[st.integers(*span)] * 2)) for span in ((2, 3), (1, 2), (0, 2))
    )
    shape = (inputs, 5, 6)

    def build():
        before = [] if first else [nn.Conv2d(inputs, inputs, 1)]
        layer = nn.Conv2d(inputs, outputs, size, 1, padding, dilation, bias=bias)
        return head(*before, layer, nn.ReLU(inplace=True), shape=shape)

    check(build, shape, layout)


@settings(quick, max_examples=150)
@given(
    st.sampled_from(["max", "avg"]),
    st.sampled_from([5, 16]),
    st.lists(st.integers(3, 6), min_size=1, max_size=3),
    st.sampled_from([(2,), (2, 1), (3, 2), (3, 2, 1), (2, 2, 0, True), (2, 2, 0, 1, True)]),
    st.booleans(),
)
def test_pooling_gives_what_torch_does(kind, channels, sides, terms, channels_last):
    generator, func = torch.Generator().manual_seed(0), getattr(F, f"{kind}_pool{len(sides)}d")
    x = torch.randint(3, (2, *sides, channels), generator=generator).float().movedim(-1, 1)
    x = (x if channels_last else x.contiguous()).requires_grad_()
    if kind == "avg":
        terms = (*terms[:3], *map(bool, terms[3:]))
    elif len(terms) == 4:
        terms = (2, 2, 0, 2)
    faster = kernels.kernel(func, (x, *terms), {}, copies=kernels.LARGE)
    assert faster or len(terms) > 2 or not channels_last
    if faster:
        got, want = faster(x), func(x, *terms)
        g = torch.randn(want.shape, generator=generator)
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(y, x, g) for y in (got, want)))


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("cores", [1, 2, 3])
def test_every_arrangement_of_a_product_gives_the_product(onednn, cores, monkeypatch):
    monkeypatch.setattr(products, "PREFERS_ONEDNN", onednn)
    monkeypatch.setattr(torch, "get_num_threads", lambda: cores)
    generator = torch.Generator().manual_seed(0)

    def layouts_of(rows, columns):
        wide = torch.randn(1, rows, columns + 1, generator=generator)[..., 1:]
        return wide, wide.contiguous(), wide.mT.contiguous().mT

    shapes = [(9000, 20, 7), (600, 200, 10), (601, 64, 40), (32, 1536, 130), (10, 1537, 90)]
    for rows, terms, columns in [*shapes, (40, 1536, 20), (1401, 785, 33), (1, 1200, 1000)]:
        for left in layouts_of(rows, terms):
            for right in layouts_of(terms, columns):
                want = (left.double() @ right.double()).float()
                torch.testing.assert_close(products.product(left, right), want, rtol=0, atol=1e-3)


@quick
@given(
    layouts, st.integers(1, 9), st.integers(2, 6), st.integers(1, 5), st.sampled_from([None, 0, -1])
)
def test_embedding_with_repeated_tokens(layout, length, tokens, width, padding):
    def build():
        table = nn.Embedding(tokens, width, padding)
        return nn.Sequential(table, nn.Flatten(), nn.Linear(length * width, CLASSES))

    check(build, (length,), layout, tokens=tokens)


@quick
@given(layouts, st.lists(st.integers(2, 4), min_size=1, max_size=3), st.data())
def test_normalisation(layout, sides, data):
    shape = (6, *sides)
    last = shape[data.draw(st.integers(0, len(sides))) :]
    norm = data.draw(
        st.sampled_from(
            [
                lambda: nn.LayerNorm(last),
                lambda: nn.LayerNorm(last, bias=False),
                lambda: nn.RMSNorm(last),
                lambda: nn.GroupNorm(2, 6),
                lambda: nn.GroupNorm(np.int64(1), 6),
            ]
        )
    )
    check(lambda: head(nn.Linear(sides[-1], sides[-1]), norm(), shape=shape), shape, layout)


def test_terms_that_cancel_do_not_hide_a_long_gradient():
    generator = torch.Generator().manual_seed(0)
    a, g = (torch.randn(1, 500, 1, 30, generator=generator) for _ in range(2))
    nudge = torch.randn(a.shape, generator=generator)
    form = Outer(torch.cat([1e4 * a, 1e4 * a + nudge], 2), torch.cat([g, -g], 2))
    truth = (form.g.double().mT @ form.a.double()).square().sum((2, 3))
    assert (form.squares() >= truth).all()


@pytest.mark.parametrize("inputs", [784, 3072, 20_000])
@pytest.mark.parametrize("gap", [0.0, 0.002, 0.05, 0.3])
def test_nor_do_long_flat_rows_whose_rounding_errors_add_up(inputs, gap):
    generator = torch.Generator().manual_seed(0)
    level, g = (torch.rand(1, 200, 1, width, generator=generator) + 0.1 for width in (1, 8))
    a = torch.cat([level * (1 + gap), level * (1 - gap)], 2).expand(-1, -1, -1, inputs).contiguous()
    form = Outer(a, torch.cat([g, -g], 2))
    truth = (form.g.double().mT @ a[..., :1].double()).square().sum((2, 3)) * inputs
    ratios = form.squares() / truth
    assert ratios.min() >= 1
    assert gap < 0.05 or ratios.max() < 1.01


def test_a_record_overflows_alone_as_it_does_in_a_batch():
    shape = (4, 9)
    model, _ = network(
        lambda: head(nn.Conv1d(4, 32, 2), nn.Tanh(), shape=shape), shape, dtype=torch.float32
    )
    w, x, y, _ = sample(model, shape, runs=1, sizes=(2,))
    x[0, 0, 0, 0, 0] = 1e20
    alone, among = (
        model.gradients(w, model.batch(x[:, :, :n], y[:, :, :n])).record_norms()[0, 0, 0]
        for n in (1, 2)
    )
    torch.testing.assert_close(alone, among, equal_nan=True)


def test_the_norm_of_millions_of_entries_is_not_too_small():
    values = torch.full((1, 2, 10_000_001), 0.1)
    want = float(values[0, 0, 0]) ** 2 * values.shape[2]
    assert Dense(values).squares().tolist()[0] == pytest.approx([want] * 2, rel=5e-5)


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("images", [1, 3])
def test_group_norm_keeps_a_small_variance_beside_a_large_mean(affine, images):
    def build():
        return head(nn.Conv2d(1, 16, 3), nn.GroupNorm(16, 16, affine=affine), shape=shape)

    shape = (1, 34, 34)
    model, module = network(build, shape, dtype=torch.float32)
    x = 290 + torch.randn(1, 1, images, *shape, generator=torch.Generator().manual_seed(0))
    w, y = torch.from_numpy(model.start())[None], torch.zeros(1, 1, images, dtype=torch.int64)
    want = plain_gradients(module.double(), w, x.double(), y).sum(2)
    got = model.gradients(w, model.batch(x, y)).messages(torch.ones(y.shape)).dense()
    assert (got - want).norm() < 2e-3 * want.norm()


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@settings(quick, max_examples=24)
@given(layouts, st.integers(1, 2), st.booleans(), st.booleans(), st.integers(0, 4))
def test_recurrence(layout, layers, both_ways, bias, kind):
    make = [
        nn.LSTM,
        partial(nn.LSTM, proj_size=2),
        nn.GRU,
        nn.RNN,
        partial(nn.RNN, nonlinearity="relu"),
    ]

    def forward(m, x):
        outputs, state = m.cell(x if kind % 2 else x.transpose(0, 1))
        state = torch.cat(state, 2) if kind < 2 else state
        return torch.cat([outputs.sum(kind % 2), state.transpose(0, 1).flatten(1)], 1)

    def build():
        cell = make[kind](
            2, 3, layers, bias=bias, batch_first=kind % 2 == 1, bidirectional=both_ways
        )
        return head(Custom(forward, cell=cell), shape=(3, 2))

    check(build, (3, 2), layout)

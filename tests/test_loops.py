"""The compiled loops against torch. Small whole numbers make float32 exact."""

import contextlib
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import erfinv

from fedgd import loops
from fedgd.loops.windows import Window

if not loops.can_take(torch.empty(0)):
    pytest.skip("torch's threads are not OpenMP's here", allow_module_level=True)

from fedgd.loops import convolving, multiplying, narrow, normalising, threads, turning
from fedgd.loops.gaussian import gaussians
from fedgd.loops.pooling import pool
from fedgd.loops.tanh import Tanh
from fedgd.models import dense
from fedgd.models.picked import Picked

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
widths = st.sampled_from([1, 3, 8, 16, 17, 40])


@pytest.fixture(params=[1, 3], scope="module", autouse=True)
def cores(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def whole(*shape, seed=0):
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(seed)).float()


def thinned(values, share):
    """With only this share of its entries left."""
    return values * (torch.rand(values.shape, generator=torch.Generator().manual_seed(9)) < share)


def zeros_skipped(skipping):
    return loops.skipping_zeros() if skipping else contextlib.nullcontext()


@st.composite
def windows(draw, axes):
    def each(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * axes))

    window = Window(each(1, 4), each(1, 3), each(1, 2))
    spare = each(1, [500, 30, 6][axes - 1])
    return window, [gap * (k - 1) + n for k, _, gap, n in zip(*window, spare, strict=True)]


@quick
@given(st.integers(1, 3).flatmap(windows), st.integers(1, 3), st.integers(1, 7), widths, widths)
def test_a_convolution_and_its_derivatives(shapes, stacks, count, channels, outputs):
    window, space = shapes
    x = whole(stacks, count, *space, channels).requires_grad_()
    w = whole(stacks, *window.size, channels, outputs, seed=1).requires_grad_()
    bias, plain = whole(stacks, outputs, seed=2), [F.conv1d, F.conv2d, F.conv3d][len(space) - 1]

    def filters(values):
        return values.movedim((-1, -2), (0, 1)).clone(memory_format=torch.contiguous_format)

    want = torch.stack(
        [
            plain(xs.movedim(-1, 1), filters(ws), b, window.stride, 0, window[2])
            for xs, ws, b in zip(x.double(), w.double(), bias.double(), strict=True)
        ]
    )
    want = want.flatten(3).mT.float()
    g = whole(*want.shape, seed=3)
    of_x, of_w = torch.autograd.grad(want, [x, w], g)
    x, matrix = x.detach(), w.detach().flatten(1, -2)
    assert torch.equal(convolving.convolve(x, window, matrix, bias), want)
    of_filters, of_bias = convolving.parameters_gradients(window, x, g)
    assert torch.equal(of_filters, of_w.flatten(1, -2))
    assert torch.equal(of_bias, g.sum((1, 2)))
    assert torch.equal(convolving.sparse_filters_gradient(window, x, g), of_filters.mT)
    assert torch.equal(convolving.images_gradient(x.shape, window, matrix.mT.contiguous(), g), of_x)


@pytest.mark.parametrize(("channels", "outputs"), [(16, 64), (32, 70), (80, 128), (5, 64)])
def test_skipping_zeros_changes_no_convolution(channels, outputs):
    window, x = Window((3, 2), (1, 2), (1, 1)), thinned(whole(2, 5, 9, 12, channels), 0.2)
    filters, g = whole(2, 6 * channels, outputs, seed=1), thinned(whole(2, 5, 42, outputs), 0.2)

    def results():
        yield convolving.convolve(x, window, filters, filters[:, 0])
        yield from convolving.parameters_gradients(window, x, g)
        yield convolving.images_gradient(x.shape, window, filters.mT.contiguous(), g)

    with loops.skipping_zeros():
        got = list(results())
        assert torch.equal(convolving.sparse_filters_gradient(window, x, g), got[1].mT)
    assert all(map(torch.equal, got, results(), strict=True))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("place", [(0, 0), (70, 33), (199, 199)])
def test_nor_does_it_hide_a_number_that_is_not_finite_beside_a_zero(bad, place):
    a, b = thinned(whole(1, 200, 200), 0.03), whole(1, 200, 200, seed=1)
    a[0, place[0]], a[0, :, place[0]], b[0, *place] = 0, 0, bad
    left, plain = multiplying.plain(a), multiplying.plain
    with loops.skipping_zeros():
        products = [multiplying.times(left, right) for right in (b, b.mT.contiguous().mT)]
        products.append(multiplying.summed(left, plain(b))[0].sum(1))
    for got, want in zip(products, (a @ b, a @ b, a.mT @ b), strict=True):
        torch.testing.assert_close(got, want, equal_nan=True)


sides = st.sampled_from([1, 5, 16, 17, 64, 65, 130, 161, 200, 400])


@settings(quick, max_examples=150)
@given(
    st.integers(1, 3), sides, sides, sides, st.sampled_from([0, 0.1, 0.5, 1]), st.integers(0, 31)
)
def test_a_dense_layers_products(stacks, rows, inputs, outputs, share, ways):
    picked, skipping, turned, biased, adding = (bool(ways >> bit & 1) for bit in range(5))
    table, index = thinned(whole(50, inputs), share), whole(stacks, rows).long() * 12 + 24
    index = (index + torch.arange(rows)) % 50
    x, g = table[index], whole(stacks, rows, outputs, seed=1)
    matrix, weights = whole(stacks, outputs, inputs, seed=2).mT, whole(stacks, rows, seed=3)
    bias, room = whole(stacks, outputs, seed=4), whole(stacks, outputs * inputs + 2, seed=5)
    want = room.clone()
    weighted, biases = g * weights[..., None] if biased else g, whole(stacks, 2, outputs, seed=6)
    want[:, 1:-1] += (sums := weighted.mT @ x).flatten(1)
    want_biases = biases + torch.stack([weighted.sum(1), 0 * bias], 1)
    given = Picked(table, index) if picked else x
    with zeros_skipped(skipping), pytest.MonkeyPatch.context() as patch:
        patch.setattr(dense, "_suits_the_loop", lambda *_: True)
        got = dense.affine(
            given, matrix if turned else matrix.contiguous(), bias if biased else None
        )
        operand = dense._operand(given, outputs)
        onto = room[:, 1:-1].view(stacks, outputs, inputs) if adding else None
        found = dense.outer_sums(given, g, weights if biased else None, onto, biases[:, 0])
        both = turning.turned(multiplying.summed(operand, multiplying.plain(g), weights)[0], None)
    assert torch.equal(both, (g * weights[..., None]).mT @ x)
    assert torch.equal(got, x @ matrix + biased * bias[:, None])
    assert torch.equal(room, want) if adding else torch.equal(found, sums)
    assert torch.equal(biases, want_biases)


@settings(quick, max_examples=150)
@given(st.integers(1, 4), st.integers(1, 70), st.integers(1, 200), st.integers(1, 15))
def test_the_products_for_a_few_columns(stacks, rows, inputs, outputs):
    table = whole(50, inputs)
    table[::2] = math.nan  # Which would show if a row were read past its end.
    index = 2 * torch.randint(25, (stacks, rows), generator=torch.Generator().manual_seed(0)) + 1
    matrix, g = whole(stacks, inputs, outputs, seed=1), whole(stacks, rows, outputs, seed=2)
    operand = dense._operand(Picked(table, index), outputs)
    assert torch.equal(narrow.times(operand, matrix), table[index] @ matrix)
    start = whole(stacks, outputs, seed=3)
    assert torch.equal(narrow.times(operand, matrix, start), table[index] @ matrix + start[:, None])
    assert torch.equal(narrow.summed(operand, g), g.mT @ table[index])


@pytest.mark.slow
@pytest.mark.parametrize("cores", [1], indirect=True)
def test_the_tiles_of_the_other_register_width_too(cores):
    code = (
        "import sys, pytest; from fedgd import loops; loops.WIDE ^= True; sys.exit(pytest.main())"
    )
    subprocess.run([sys.executable, "-c", code, "-q", __file__], check=True)


@pytest.mark.parametrize("skipping", [False, True])
def test_a_long_sum_of_equal_records_does_not_drift(skipping):
    """Added one by one, they would be off by up to 5e-4."""
    table, rows = torch.eye(1, 64) * 0.7, 100_000
    with zeros_skipped(skipping):
        a = Picked(table, torch.zeros(1, rows, dtype=torch.int64))
        sums = dense.outer_sums(a, torch.ones(1, rows, 64), None)
    assert sums[0, :, 0].tolist() == pytest.approx([0.7 * rows] * 64, rel=2e-5)


@pytest.mark.parametrize("skipping", [False, True])
def test_zeros_are_skipped_only_where_that_was_allowed(skipping):
    """Skipping adds up 64 terms at a time, so it keeps two ones that tiles lose beside 2²⁴."""
    table, terms = torch.zeros(4096, 128), torch.zeros(128)
    terms[[0, 64, 65]] = torch.tensor([2.0**24, 1, 1])
    table[3], table[:128, 9] = terms, terms
    rows = Picked(table, torch.arange(4096)[None])
    with zeros_skipped(skipping):
        assert (dense.affine(rows, torch.ones(1, 128, 64))[0, 3] == 2**24 + 2 * skipping).all()
        sums = dense.outer_sums(rows, torch.ones(1, 4096, 64), None)
    assert (sums[0, :, 9] == 2**24 + 2 * skipping).all()


@pytest.mark.parametrize("skipping", [False, True])
@pytest.mark.parametrize("outputs", [7, 70])
def test_a_row_that_is_not_finite_shows_in_its_own_result_alone(skipping, outputs):
    table = thinned(whole(40, 100), 0.1)
    table[3, 99], table[20, 0] = math.nan, math.inf
    with zeros_skipped(skipping):
        result = dense.affine(Picked(table, torch.arange(40)[None]), whole(1, 100, outputs))[0]
    assert result.isfinite().logical_not().all(1).nonzero().flatten().tolist() == [3, 20]
    assert result.isfinite().all(1).sum() == 38


def test_a_layer_without_inputs_gives_its_bias():
    result = dense.affine(torch.empty(1, 2000, 0), torch.empty(1, 0, 300), torch.ones(1, 300))
    assert torch.equal(result, torch.ones(1, 2000, 300))


def test_the_gaussian_is_scipys_from_the_middle_to_the_last_number():
    far = 1 - 2 ** -np.linspace(1, 51, 20_001)
    x = np.concatenate([np.linspace(-1, 1, 200_002)[1:-1], far, -far, 1 - far])
    odd = 2 * np.floor(x * 2**50).astype(np.int64) + 1
    words = torch.tensor(odd + 2**51 - (np.arange(len(x)) << 52))  # The top bits do not count.
    got = gaussians(words.clone(), torch.float64)
    np.testing.assert_allclose(got.numpy(), math.sqrt(2) * erfinv(odd / 2**51), rtol=1e-14)
    assert got.max() > 8.1
    assert got.min() < -8.1
    assert torch.equal(gaussians(words, torch.float32), got.float())


@quick
@given(windows(2), st.integers(1, 4), widths, st.booleans())
def test_pooling_gives_ties_and_nan_to_whom_torch_does(shapes, count, channels, spoilt):
    window, space = shapes
    x = whole(count, channels, *space)
    if spoilt:
        x[x == 0], x[x == -2] = math.nan, -math.inf
    x.requires_grad_()
    want = F.max_pool2d(x, window.size, window.stride, 0, window.dilation)
    got = pool(x.movedim(1, -1), window, False).movedim(-1, 1)
    g = whole(*want.shape, seed=1)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(*(torch.autograd.grad(y, x, g)[0] for y in (got, want)))


@quick
@given(st.integers(1, 3), st.integers(1, 4), st.integers(8, 600), st.integers(1, 4), widths)
def test_group_norm_and_its_derivatives(runs, count, places, groups, width):
    generator, channels = torch.Generator().manual_seed(0), groups * width
    x, g = torch.randn(2, runs, count, places, channels, generator=generator)
    weight, bias = torch.randn(2, runs, channels, generator=generator)
    got, norm = normalising.normalise(x + 10, groups, weight, bias, 1e-5)
    each = (t[:, None].expand(-1, count, -1) for t in (weight, bias))
    leaves = [t.double().requires_grad_() for t in (x + 10, *each)]
    normal = F.group_norm(leaves[0].flatten(0, 1).mT.contiguous(), groups).mT.reshape(x.shape)
    want = normal * leaves[1][:, :, None] + leaves[2][:, :, None]
    wanted = (want, *torch.autograd.grad(want, leaves, g.double()))
    for ours, theirs in zip((got, *normalising.derivatives(norm, g)), wanted, strict=True):
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()


@quick
@given(windows(2), st.integers(1, 3), st.integers(1, 4), st.integers(1, 3), widths)
def test_group_norm_that_pools_gives_what_the_two_give_in_turn(shapes, runs, count, groups, width):
    """Whole numbers, so there are ties, and weights that are negative or zero."""
    (window, space), channels = shapes, groups * width
    x, (weight, bias) = whole(runs, count, *space, channels), whole(2, runs, channels, seed=1)
    normal, alone = normalising.normalise(x, groups, weight, bias, 1e-5)
    images = normal.flatten(0, 1).movedim(-1, 1).requires_grad_()
    want = F.max_pool2d(images, window.size, window.stride, 0, window.dilation).movedim(1, -1)
    got, norm = normalising.normalise(x, groups, weight, bias, 1e-5, window)
    assert torch.equal(got.flatten(0, 1), want)
    g = whole(*want.shape, seed=2)
    spread = torch.autograd.grad(want, images, g)[0].movedim(1, -1).contiguous()
    found = normalising.derivatives(norm, g), normalising.derivatives(alone, spread)
    assert all(map(torch.equal, *found, strict=True))


def test_tanh_is_within_rounding_of_the_truth():
    x = torch.cat([torch.linspace(-12, 12, 2_000_003), torch.logspace(-30, 38, 1001)])
    got, want = Tanh.apply(x), x.double().tanh()
    assert ((got - want).abs() <= 5e-7 * want.abs()).all()
    assert got.abs().max() == 1
    odd = torch.tensor([math.nan, math.inf, -math.inf])
    torch.testing.assert_close(Tanh.apply(odd), odd.tanh(), equal_nan=True)


def test_tanh_takes_any_layout():
    x = whole(4, 5, 6)
    for view in (x.permute(2, 0, 1), x[:, ::2], x[1:], x[:, :1].expand(4, 3, 6), x[:0]):
        torch.testing.assert_close(Tanh.apply(view), view.tanh())


@pytest.mark.parametrize("width", [3, 16, 20])
def test_an_image_that_is_not_finite_spoils_no_other(width):
    window, x = Window((3, 3), (1, 1), (1, 1)), whole(1, 3, 5, 5, width)
    g, filters = whole(1, 3, 9, width), whole(1, 9 * width, width)
    x[:, 1], g[:, 1] = math.nan, math.inf
    for result in (
        convolving.convolve(x, window, filters, None)[0],
        convolving.images_gradient(x.shape, window, filters.mT.contiguous(), g)[0],
        *convolving.parameters_gradients(window, x.transpose(0, 1), g.transpose(0, 1)),
        pool(x[0], window, False),
        pool(x[0], window, True),
        normalising.normalise(x.flatten(2, 3), 1, filters[:, 0], filters[:, 1], 1e-5)[0][0],
        normalising.normalise(x, 1, filters[:, 0], filters[:, 1], 1e-5, window)[0][0],
    ):
        assert result.flatten(1).isfinite().all(1).tolist() == [True, False, True]


def test_a_loop_runs_where_no_cache_can_be_written(monkeypatch):
    monkeypatch.setattr(threads, "_compiled", {})
    monkeypatch.setattr("numba.core.caching.CacheImpl._locator_classes", [])
    torch.testing.assert_close(Tanh.apply(torch.ones(3)), torch.ones(3).tanh())

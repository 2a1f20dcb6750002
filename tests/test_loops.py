"""The compiled loops against torch. Small whole numbers make float32 exact."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fedgd import loops
from fedgd.loops.windows import Window

if not loops.can_take(torch.empty(0)):
    pytest.skip("torch's threads are not OpenMP's here", allow_module_level=True)

from fedgd.loops import convolving, normalising, threads
from fedgd.loops.pooling import pool
from fedgd.loops.tanh import Tanh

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
    assert torch.equal(convolving.images_gradient(x.shape, window, matrix.mT.contiguous(), g), of_x)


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
    ):
        assert result.flatten(1).isfinite().all(1).tolist() == [True, False, True]


def test_a_loop_runs_where_no_cache_can_be_written(monkeypatch):
    monkeypatch.setattr(threads, "_compiled", {})
    monkeypatch.setattr("numba.core.caching.CacheImpl._locator_classes", [])
    torch.testing.assert_close(Tanh.apply(torch.ones(3)), torch.ones(3).tanh())

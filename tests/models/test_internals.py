"""Each use of torch's private API, by itself: elsewhere a failure may only pick a slower way."""

import sys

import pytest
import torch

from fedgd.loops import openmp
from fedgd.models.internals import for_all, has_gradient_hooks, has_hooks, was_written


def test_a_function_sees_the_whole_of_nested_vmaps():
    x = torch.arange(24.0).view(2, 3, 4)
    inside = torch.vmap(torch.vmap(lambda row: for_all(row, (2, 3), lambda whole: whole.cumsum(1))))
    assert torch.equal(inside(x), x.cumsum(1))


def test_a_write_through_a_view_shows_even_if_it_changes_nothing():
    x = torch.ones(3)
    assert not was_written(x)
    x[:1].relu_()
    assert was_written(x)


def test_a_hook_on_a_parameter_shows():
    parameter = torch.nn.Parameter(torch.ones(3))
    assert not has_gradient_hooks(parameter)
    parameter.register_hook(torch.neg)
    assert has_gradient_hooks(parameter)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere torch's operators are used")
def test_the_openmp_that_is_found_is_torchs_own():
    before = torch.get_num_threads()
    torch.set_num_threads(before + 1)
    found = openmp().omp_get_max_threads()
    torch.set_num_threads(before)
    assert found == before + 1


@pytest.mark.parametrize(
    "kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]
)
def test_a_hook_on_a_layer_shows_and_so_does_one_on_all(kind):
    layer = torch.nn.ReLU()
    for_all_layers = getattr(torch.nn.modules.module, f"register_module_{kind}")
    for register in (getattr(layer, f"register_{kind}"), for_all_layers):
        assert not has_hooks(layer)
        with register(print):
            assert has_hooks(layer)

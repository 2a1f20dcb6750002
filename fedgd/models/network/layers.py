"""The fast rules: layers that run for all records and runs at once and keep their gradients.

A rule takes the arguments of the torch function that it stands in for, and returns a Layer, or
None for a call that it does not cover. A Layer sees `x[runs, records, *what the module passed]`.
"""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from fedgd.models.forms import Lookups
from fedgd.models.network.convolution import convolution
from fedgd.models.network.group_norm import group_norm
from fedgd.models.network.sites import Layer, Site, multiply, step


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Layer | None:
    def apply(x: Tensor, site: Site) -> Tensor:
        result = multiply(x.reshape(len(x), -1, x.shape[-1]), site.part, site, lambda f: f)
        return result.view(*x.shape[:-1], -1)

    return Layer(input, weight, bias, apply) if weight.ndim == 2 else None


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Layer | None:
    rows, width = weight.shape

    def apply(x: Tensor, site: Site) -> Tensor:
        index = x.reshape(len(x), -1, 1).long()

        def backward(g: Tensor, further: bool) -> None:
            if padding_idx is not None:
                g = g.masked_fill(index == padding_idx % rows, 0)
            site.keep((Lookups(site.by_owner(index)[..., 0], site.by_owner(g), rows), None))

        result = step(x, site, lambda: site.weight.gather(1, index.expand(-1, -1, width)), backward)
        return result.view(*x.shape, width)

    return (
        Layer(input, weight, None, apply) if max_norm is None and not scale_grad_by_freq else None
    )


def _scale_and_shift(x: Tensor, site: Site) -> Tensor:
    """x[runs, places, features] times the weight, plus the bias."""
    a, scale = x.detach(), site.weight.flatten(1)[:, None]

    def forward() -> Tensor:
        return a * scale if site.bias is None else site.bias.flatten(1)[:, None].addcmul(a, scale)

    def backward(g: Tensor, further: bool) -> Tensor | None:
        site.keep((site.summed(a * g), None if site.bias is None else site.summed(g)))
        return g * scale if further else None

    return step(x, site, forward, backward)


def _last_axes_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, norm: Callable[[Tensor], Tensor]
) -> Layer | None:
    def apply(x: Tensor, site: Site) -> Tensor:
        features = site.weight[0].numel()
        return _scale_and_shift(norm(x).reshape(len(x), -1, features), site).view(x.shape)

    return None if weight is None else Layer(input, weight, bias, apply)


def _layer_norm(
    input: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Layer | None:
    return _last_axes_norm(
        input, weight, bias, lambda x: F.layer_norm(x, normalized_shape, eps=eps)
    )


def _rms_norm(
    input: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Layer | None:
    return _last_axes_norm(input, weight, None, lambda x: F.rms_norm(x, normalized_shape, eps=eps))


RULES: dict[Callable[..., Tensor], Callable[..., Layer | None]] = {
    F.linear: _linear,
    F.conv1d: convolution,
    F.conv2d: convolution,
    F.conv3d: convolution,
    F.embedding: _embedding,
    F.layer_norm: _layer_norm,
    F.rms_norm: _rms_norm,
    F.group_norm: group_norm,
}

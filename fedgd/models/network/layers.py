"""The fast rules: layers that run for all records and runs at once and keep their gradients.

A rule takes the arguments of the torch function that it stands in for, and returns a Layer, or
None for a call that it does not cover. A Layer sees `x[runs, records, *what the module passed]`.
"""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from fedgd.models.forms import Lookups
from fedgd.models.network.convolution import convolution
from fedgd.models.network.norms import group_norm, layer_norm, rms_norm
from fedgd.models.network.sites import Layer, Site, multiply, step
from fedgd.models.picked import Inputs


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Layer | None:
    def apply(x: Inputs, site: Site) -> Tensor:
        if len(x.shape) > 3:
            return apply(x.reshape(len(x), -1, x.shape[-1]), site).view(*x.shape[:-1], -1)
        return multiply(x, site.part, site, lambda f: f)

    usual = weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
    return Layer(input, weight, bias, apply) if usual else None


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


RULES: dict[Callable[..., Tensor], Callable[..., Layer | None]] = {
    F.linear: _linear,
    F.conv1d: convolution,
    F.conv2d: convolution,
    F.conv3d: convolution,
    F.embedding: _embedding,
    F.layer_norm: layer_norm,
    F.rms_norm: rms_norm,
    F.group_norm: group_norm,
}

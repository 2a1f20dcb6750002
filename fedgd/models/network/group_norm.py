"""The fast rule for GroupNorm, on channels-last images."""

import torch
from torch import Tensor

from fedgd.models.network.sites import Layer, Site, step


def _normalised(x: Tensor, groups: int, eps: float) -> tuple[Tensor, Tensor]:
    """From x[images, channels, places], n[images, places, channels] and 1/σ[images, groups]."""
    images = x.mT.contiguous()[:, :, None].movedim(3, 1)
    images = images if x.is_cpu else images.contiguous()  # Only the CPU's takes channels last.
    count, channels, places = x.shape
    normal, _, inverse_spread = torch.native_group_norm(
        images, None, None, count, channels, places, groups, eps
    )
    return normal[..., 0].mT, inverse_spread


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Layer | None:
    def apply(x: Tensor, site: Site) -> Tensor:
        runs, channels = len(x), x.shape[3]
        images = x.detach().reshape(x.shape[:3].numel(), channels, -1)
        normal, inverse_spread = _normalised(images, num_groups, eps)
        normal, scale = torch.unflatten(normal, 0, (runs, -1)), site.weight[:, None, None]

        def as_given(values: Tensor) -> Tensor:
            return values.reshape(*x.shape[:3], *x.shape[4:], channels).movedim(-1, 3)

        def forward() -> Tensor:
            if site.bias is None:
                return as_given(normal * scale)
            return as_given(site.bias[:, None, None].addcmul(normal, scale))

        def backward(g: Tensor, further: bool) -> Tensor | None:
            """(γg − mean(γg) − n·mean(γgn))/σ, whose means come from the records' own gradients."""
            g = g.movedim(3, -1).reshape(normal.shape)
            spare = normal * g
            sums = spare.sum(2), g.sum(2)
            site.keep((site.summed(sums[0]), None if site.bias is None else site.summed(sums[1])))
            if not further:
                return None
            grouped = (runs, -1, 1, num_groups, channels // num_groups)
            factor = inverse_spread.view(*grouped[:-1], 1) * scale.view(grouped)
            share = factor / -normal.shape[2]
            slope, shift = (
                (share * each.view(grouped)).mean(4, True).expand_as(factor).flatten(3)
                for each in sums
            )
            torch.addcmul(shift, normal, slope, out=spare)
            return as_given(spare.addcmul_(g, factor.flatten(3)))

        return step(x, site, forward, backward)

    return None if weight is None else Layer(input, weight, bias, apply)

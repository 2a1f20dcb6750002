"""The fast rule for GroupNorm, on channels-last images."""

import torch
from torch import Tensor

from fedgd.models.network.sites import Layer, Site, step


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Layer | None:
    def apply(x: Tensor, site: Site) -> Tensor:
        runs, channels = len(x), x.shape[3]
        shape = (runs, x.shape[1] * x.shape[2], -1, channels)

        def by_place(values: Tensor) -> Tensor:
            return values.movedim(3, -1).reshape(shape)

        def as_given(values: Tensor) -> Tensor:
            return values.reshape(*x.shape[:3], *x.shape[4:], channels).movedim(-1, 3)

        def group_means(sums: Tensor) -> Tensor:
            """From each channel's sum over the places to its group's mean."""
            grouped = torch.unflatten(sums, 3, (num_groups, -1))
            return grouped.mean(4, True).div_(x.shape[4:].numel()).expand_as(grouped).flatten(3)

        # Centred first: torch's channels-last kernel loses a small variance beside a large mean.
        given = by_place(x.detach())
        centred = given - group_means(given.sum(2, True))
        spare = centred.square()
        inverse_spread = (group_means(spare.sum(2, True)) + eps).rsqrt_()
        factor = inverse_spread * site.weight[:, None, None]

        def forward() -> Tensor:
            if site.bias is None:
                return as_given(torch.mul(centred, factor, out=spare))
            return as_given(torch.addcmul(site.bias[:, None, None], centred, factor, out=spare))

        def backward(g: Tensor, further: bool) -> Tensor | None:
            """(γg − mean(γg) − n·mean(γgn))/σ, for the normalised n = centred/σ."""
            g = by_place(g)
            products = centred * g
            of_weight, of_bias = products.sum(2, True) * inverse_spread, g.sum(2, True)
            site.keep((site.summed(of_weight), None if site.bias is None else site.summed(of_bias)))
            if not further:
                return None
            slope = group_means(-factor * of_weight) * inverse_spread
            torch.addcmul(group_means(-factor * of_bias), centred, slope, out=products)
            return as_given(products.addcmul_(g, factor))

        return step(x, site, forward, backward)

    return None if weight is None else Layer(input, weight, bias, apply)

"""The fast rules for layers that normalise each record, and then scale and shift it."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fedgd import loops
from fedgd.loops.windows import Window
from fedgd.models.network.sites import Layer, Site, step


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


def layer_norm(
    input: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Layer | None:
    return _last_axes_norm(
        input, weight, bias, lambda x: F.layer_norm(x, normalized_shape, eps=eps)
    )


def rms_norm(
    input: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Layer | None:
    return _last_axes_norm(input, weight, None, lambda x: F.rms_norm(x, normalized_shape, eps=eps))


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Layer | None:
    def by_torch(x: Tensor, site: Site) -> Tensor:
        # Channels first: on channels last, torch loses a small variance beside a large mean.
        normal = F.group_norm(x.flatten(0, 2).contiguous(), num_groups, eps=eps)
        last = normal.view(x.shape).movedim(3, -1)
        result = _scale_and_shift(last.reshape(len(x), -1, x.shape[3]), site)
        return result.reshape(last.shape).movedim(-1, 3)

    def by_loop(window: Window | None, x: Tensor, site: Site) -> Tensor:
        from fedgd.loops.normalising import derivatives, normalise

        images = x.flatten(1, 2).movedim(2, -1)
        shift = torch.zeros_like(site.weight) if site.bias is None else site.bias
        given, scale, shift = (t.detach().contiguous() for t in (images, site.weight, shift))
        found, norm = normalise(given, num_groups, scale, shift, eps, window)

        def backward(g: Tensor, further: bool) -> Tensor:
            of_x, of_weight, of_bias = derivatives(norm, g.contiguous())
            site.keep((site.summed(of_weight), None if site.bias is None else site.summed(of_bias)))
            return of_x

        result = step(images, site, lambda: found, backward)
        return result.view(*x.shape[:3], *result.shape[2:]).movedim(-1, 3)

    def apply(x: Tensor, site: Site) -> Tensor:
        return by_loop(None, x, site) if loops.can_take(x) else by_torch(x, site)

    return None if weight is None else Layer(input, weight, bias, apply, by_loop)

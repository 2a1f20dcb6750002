"""The fast rule for convolutions. Images are kept channels last."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from fedgd import loops
from fedgd.loops.windows import Window, along
from fedgd.models.forms import Dense, Form, Outer, Permuted, grams_are_cheaper
from fedgd.models.network.sites import Forms, Layer, Site, multiply, step


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Layer | None:
    outputs, channels, *size = weight.shape
    axes = len(size)
    window = Window(tuple(size), along(axes, stride), along(axes, dilation))
    if padding == "same":
        margins = [gap * (k - 1) for k, gap in zip(size, window.dilation, strict=True)]
    else:
        margins = [2 * p for p in along(axes, 0 if isinstance(padding, str) else padding)]
    sides = [side for m in reversed(margins) for side in (m // 2, m - m // 2)]

    def patches(images: Tensor) -> Tensor:
        """[runs, places, a window's entries]"""
        return window.over(images.flatten(0, 1)).reshape(len(images), -1, weight[0].numel())

    def of_patches(form: Form) -> Form:
        return Permuted(form, (outputs, -1, channels), (0, 2, 1))

    def by_patches(images: Tensor, filters: Tensor, site: Site) -> Tensor:
        return multiply(patches(images), filters.mT.flatten(2), site, of_patches)

    def in_place(images: Tensor, filters: Tensor, site: Site) -> Tensor:
        from fedgd.loops import convolving

        given = images.detach().contiguous()

        def forward() -> Tensor:
            matrix = filters.permute(0, 3, 2, 1).flatten(1, 2).contiguous()
            return convolving.convolve(given, window, matrix, site.bias)

        def gradients(g: Tensor) -> Forms:
            each = site.by_owner(g)
            if grams_are_cheaper(each.shape[2], weight[0].numel(), outputs):
                return of_patches(Outer(site.by_owner(patches(given)), each)), site.summed(g)
            owned = (t.view(len(t) * site.owners, -1, *t.shape[2:]) for t in (given, g))
            if convolving.is_sparse(window, channels, site.density):
                found = convolving.sparse_filters_gradient(window, *owned)
                return of_patches(Dense(found.view(len(g), site.owners, -1))), site.summed(g)
            of_filters, of_bias = (
                Dense(values.view(len(g), site.owners, -1))
                for values in convolving.parameters_gradients(window, *owned)
            )
            return Permuted(of_filters, (-1, channels, outputs), (2, 1, 0)), of_bias

        def backward(g: Tensor, further: bool) -> Tensor | None:
            g = g.contiguous()
            site.keep(gradients(g))
            if not further:
                return None
            matrix = filters.mT.flatten(2).contiguous()
            return convolving.images_gradient(given.shape, window, matrix, g)

        return step(images, site, forward, backward)

    def apply(x: Tensor, site: Site) -> Tensor:
        images = x.reshape(len(x), -1, *x.shape[-axes - 1 :]).movedim(2, -1)
        images = F.pad(images, [0, 0, *sides]) if any(sides) else images
        result = (in_place if loops.can_take(x) else by_patches)(
            images, site.weight.flatten(3), site
        )
        places = window.places(images.shape[2:-1])
        return result.view(*x.shape[: -axes - 1], *places, outputs).movedim(-1, -axes - 1)

    return Layer(input, weight, bias, apply) if groups == 1 else None

"""Where a module's trained parameters lie in the flat vector w."""

from typing import cast

import torch
from torch import Tensor
from torch.func import functional_call

from fedgd.models.network.state import forgetting


class Layout:
    """The parameters that require a gradient, in the module's order. A shared one counts once."""

    def __init__(self, module: torch.nn.Module) -> None:
        trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.shapes = {name: p.shape for name, p in trained.items()}
        self.slices: dict[str, slice] = {}
        self.size = 0
        for name, parameter in trained.items():
            self.slices[name] = slice(self.size, self.size + parameter.numel())
            self.size += parameter.numel()
        self._sizes = [p.numel() for p in trained.values()]
        self._names: dict[Tensor | None, str] = {p: name for name, p in trained.items()}
        """By the parameter itself: its id would not last the way to a Ray actor."""
        # Each place once: left to find shared parameters itself, functional_call does not
        # restore those of a layer that appears twice.
        self._places = {
            place: self._names[p]
            for prefix, layer in module.named_modules()
            for place, p in layer.named_parameters(prefix, recurse=False, remove_duplicate=False)
            if p.requires_grad
        }

    def call(self, module: torch.nn.Module, values: dict[str, Tensor], x: Tensor) -> Tensor:
        """`module(x)`, with these values in place of its parameters and buffers."""
        shared = {place: values[name] for place, name in self._places.items() if name in values}
        with forgetting(module):
            if values:
                return cast(Tensor, functional_call(module, values | shared, x, tie_weights=False))
            return cast(Tensor, module(x))

    def name_of(self, parameter: Tensor | None) -> str | None:
        return self._names.get(parameter)

    def cut(self, w: Tensor) -> dict[str, Tensor]:
        """Views of `w[..., size]`, each as [..., entries]."""
        return dict(zip(self.slices, w.split_with_sizes(self._sizes, -1), strict=True))

    def shaped(self, name: str, part: Tensor) -> Tensor:
        return part.view((*part.shape[:-1], *self.shapes[name]))

    def split(self, w: Tensor) -> dict[str, Tensor]:
        """Views of `w[..., size]`, each as [..., *the parameter's shape]."""
        return {name: self.shaped(name, part) for name, part in self.cut(w).items()}

    def flatten(self, module: torch.nn.Module) -> Tensor:
        return torch.cat([module.get_parameter(name).detach().flatten() for name in self.slices])

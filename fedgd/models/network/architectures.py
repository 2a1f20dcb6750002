"""The built-in networks, and a user's own from a file or from Python."""

import inspect
import math
import runpy
import sys
from annotationlib import Format
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from fedgd.errors import InputError, nearest
from fedgd.models.internals import has_gradient_hooks
from fedgd.models.network.state import copied

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "gelu": nn.GELU}


def _dense(inputs: int, hidden: Sequence[int], outputs: int, activation: str) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten()]
    for width in hidden:
        layers += [nn.Linear(inputs, width), ACTIVATIONS[activation]()]
        inputs = width
    return [*layers, nn.Linear(inputs, outputs)]


def mlp(
    shape: tuple[int, ...], outputs: int, hidden: Sequence[int] = (128,), activation: str = "relu"
) -> nn.Module:
    return nn.Sequential(*_dense(math.prod(shape), hidden, outputs, activation))


def cnn(
    shape: tuple[int, ...],
    outputs: int,
    hidden: Sequence[int] = (32,),
    activation: str = "tanh",
    channels: Sequence[int] = (16, 32),
) -> nn.Module:
    """On 28×28 images, by default, the network of Tramèr and Boneh (ICLR 2021).

    Convolutions past the second, and all on images under 20 pixels a side, are 3×3.
    """
    layers: list[nn.Module] = []
    side = math.isqrt(shape[0])
    if len(shape) == 2 or (shape == (side**2,) and side >= 8):  # Grey images, perhaps in a table.
        shape = (1, *shape) if len(shape) == 2 else (1, side, side)
        layers = [nn.Flatten(), nn.Unflatten(1, shape)]
    if len(shape) != 3:
        raise InputError(
            f'model.name = "cnn" needs images, as [channels, height, width], but a row here has '
            f'the shape {list(shape)}. Use "mlp" for a table.'
        )
    depth, *sides = shape
    strided = [(8, 2, 2), (4, 2, 0)] if min(sides) >= 20 else []
    for number, width in enumerate(channels):
        size, stride, padding = strided[number] if number < len(strided) else (3, 1, 1)
        layers += [nn.Conv2d(depth, width, size, stride, padding), ACTIVATIONS[activation]()]
        depth, sides = width, [(side + 2 * padding - size) // stride + 1 for side in sides]
        if stride == 2 or min(sides) >= 4:
            step = 2 // stride  # What the convolution did not halve, the pooling does.
            layers.append(nn.MaxPool2d(2, step))
            sides = [(side - 2) // step + 1 for side in sides]
    return nn.Sequential(*layers, *_dense(depth * math.prod(sides), hidden, outputs, activation))


def load(reference: str, key: str) -> Any:
    """What "my_file.py:name" names. The file is run, as it would be if it were imported."""
    file, _, name = reference.rpartition(":")
    if not Path(file).is_file():
        raise InputError(f"{key}: there is no file {file}")
    folder = str(Path(file).parent)
    sys.path.insert(0, folder)  # So that it can import its neighbours.
    try:
        names = runpy.run_path(file, run_name=Path(file).stem)
    except Exception as error:
        raise InputError(f"{key}: {file} raised {describe(error)}") from error
    finally:
        sys.path.remove(folder)
    if name not in names:
        known = [known for known in names if not known.startswith("_")]
        raise InputError(
            f"{key}: {file} defines no {name!r}. The nearest is {nearest(name, known)!r}."
        )
    return names[name]


def own_module(source: Any, shape: tuple[int, ...], outputs: int) -> nn.Module:
    """A copy of the user's module, or of what their function builds. Theirs is never changed."""
    try:
        if not isinstance(source, nn.Module):
            asked = inspect.signature(source, annotation_format=Format.STRING).parameters
            offered = {"shape": shape, "outputs": outputs}
            source = source(**{name: value for name, value in offered.items() if name in asked})
        module = copied(source) if isinstance(source, nn.Module) else source
    except Exception as error:
        raise InputError(
            f"model.name could not be built: {describe(error)}. Give a torch.nn.Module, or a "
            f"function that returns one and takes nothing, `shape`, `outputs` or both."
        ) from error
    if not isinstance(module, nn.Module):
        raise InputError(f"model.name built a {type(module).__name__}, not a torch.nn.Module")
    for name, parameter in source.named_parameters():
        if has_gradient_hooks(parameter):
            raise InputError(
                f"The parameter {name!r} has a gradient hook, which would never be called. To mask "
                f"its gradient, use torch.nn.utils.prune or a parametrization."
            )
    return module


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0].rstrip('.')}"

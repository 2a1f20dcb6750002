"""BatchNorm's running statistics, which no message carries.

In training such a layer uses the batch at hand. A finished model gets its statistics from a sample
of the training rows, where one machine has them.
"""

import torch
from torch import Tensor, nn

from fedgd.errors import InputError

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)


def refuse_mixing(what: str) -> InputError:
    return InputError(
        f"The model cannot be private: {what}, so one record would change the gradients of others "
        f"and the clip would not bound its effect. Use GroupNorm or LayerNorm in its place "
        f"(opacus.validators.ModuleValidator.fix does that), or freeze it with .eval()."
    )


def drop_running_statistics(module: nn.Module, private: bool) -> list[str]:
    """Returns the layers that kept some. A layer in eval mode is frozen, and keeps its own."""
    dropped = []
    for name, layer in module.named_modules():
        if not isinstance(layer, _BATCH_NORMS + _INSTANCE_NORMS):
            continue
        if layer.track_running_stats and not layer.training:
            continue
        what = f"its layer {name!r} ({type(layer).__name__})"
        if private and isinstance(layer, _BATCH_NORMS):
            raise refuse_mixing(f"{what} normalises by the statistics of a whole batch")
        if private and layer.track_running_stats:
            raise InputError(
                f"The model cannot be private: {what} keeps running statistics of the records, "
                f"which get no noise. Give it track_running_stats=False."
            )
        dropped += [name] * layer.track_running_stats
        layer.track_running_stats = False
        layer.running_mean = layer.running_var = layer.num_batches_tracked = None
    return dropped


def keep_running_statistics(module: nn.Module, layers: list[str], batches: list[Tensor]) -> None:
    """Give these layers of a module in eval mode the mean statistics of the batches."""
    found = {module.get_submodule(name): vars(module.get_submodule(name)).copy() for name in layers}
    for layer, settings in found.items():
        layer.register_buffer("running_mean", torch.zeros(settings["num_features"]))
        layer.register_buffer("running_var", torch.ones(settings["num_features"]))
        layer.register_buffer("num_batches_tracked", torch.tensor(0))
    module.to(next(module.parameters()).dtype)
    for count, x in enumerate(batches, start=1):
        for layer in found:
            vars(layer).update(track_running_stats=True, training=True, momentum=1 / count)
        with torch.no_grad():
            module(x.clone())
    for layer, settings in found.items():
        vars(layer).update(track_running_stats=True, training=False, momentum=settings["momentum"])

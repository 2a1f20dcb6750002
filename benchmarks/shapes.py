"""Networks that W1-W5 do not have, each beside a plain torch loop or Opacus's fastest mode.

    python benchmarks/shapes.py [CASE ...] [--device cuda]

Rows are random, as only time is measured. The methods take turns, and each figure is the best of
the turns' median rounds, in milliseconds.
"""

import argparse
import ctypes
import platform
import statistics
import sys
import time
import warnings
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from opacus import PrivacyEngine
from opacus.layers import DPLSTM
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedgd
from fedgd.models.network.architectures import cnn, mlp
from fedgd.node.allocator import keep_freed_memory

GREY, COLOUR, SERIES, CLASSES = (1, 28, 28), (3, 32, 32), (1, 28, 28), 10
TURNS, WARM_UP, ROUNDS = 2, 2, 5
BY_CLIENT = {"unit": "client", "trust": "central", "clip": 1.0, "noise_multiplier": 1.0}
BY_RECORD = {"trust": "central", "clip": 1.0, "noise_multiplier": 1.0}


def colour_net():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(2048, CLASSES),
    )  # fmt: skip


def lenet():
    return nn.Sequential(
        nn.Conv2d(3, 6, 5), nn.ReLU(), nn.AvgPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(),
        nn.AvgPool2d(2), *mlp((400,), CLASSES, [120, 84]),
    )  # fmt: skip


def heavy_net():
    """The CNN of McMahan et al. (AISTATS 2017), whose time is nearly all arithmetic."""
    return nn.Sequential(
        nn.Conv2d(1, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2), *mlp((3136,), CLASSES, [512]),
    )  # fmt: skip


def signal_net():
    return nn.Sequential(
        nn.Conv1d(9, 32, 5), nn.ReLU(), nn.MaxPool1d(2), nn.Conv1d(32, 32, 5), nn.ReLU(),
        nn.MaxPool1d(2), nn.Flatten(), nn.Linear(928, CLASSES),
    )  # fmt: skip


def with_prelu():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.PReLU(128), nn.Linear(128, CLASSES))


def depthwise():
    return nn.Sequential(
        nn.Conv2d(1, 16, 4, 2), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16), nn.ReLU(),
        nn.Conv2d(16, 8, 1), nn.Flatten(), nn.Linear(968, CLASSES),
    )  # fmt: skip


class Recurrent(nn.Module):
    def __init__(self, cell=nn.LSTM):
        super().__init__()
        self.cell, self.out = cell(28, 64, batch_first=True), nn.Linear(64, CLASSES)

    def forward(self, x):
        return self.out(self.cell(x[:, 0])[0][:, -1])


MODELS = {
    "mlp 32": (partial(mlp, GREY, CLASSES, [32]), GREY),
    "mlp 128": (partial(mlp, GREY, CLASSES), GREY),
    "mlp 512-256-128": (partial(mlp, GREY, CLASSES, [512, 256, 128]), GREY),
    "cnn 8-8": (partial(cnn, GREY, CLASSES, channels=[8, 8]), GREY),
    "cnn 16-32": (partial(cnn, GREY, CLASSES), GREY),
    "cnn 32-64": (partial(cnn, GREY, CLASSES, channels=[32, 64]), GREY),
    "colour 3x3": (colour_net, COLOUR),
    "lenet": (lenet, COLOUR),
    "heavy 5x5": (heavy_net, GREY),
    "signal": (signal_net, (9, 128)),
    "lstm": (Recurrent, SERIES),
    "prelu": (with_prelu, GREY),
    "depthwise": (depthwise, GREY),
}
COMMON = ["mlp 32", "mlp 512-256-128", "cnn 8-8", "cnn 32-64", "colour 3x3"]
COMMON += ["lenet", "heavy 5x5", "signal"]
# Clients, rows of each, local batch, and the models.
TASKS = {
    "gradients": (100, 20, None, COMMON),
    "fedavg": (40, 30, 10, ["mlp 128", *COMMON]),
    "records": (4, 256, None, ["cnn 16-32", *COMMON, "lstm", "prelu", "depthwise"]),
}


def allocate_for(method):
    """The baselines keep all freed memory, as page faults would cost Opacus up to four times."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, mallopt = -1, -4, ctypes.CDLL(None).mallopt
        mallopt(mmap_max, 65536 if method == "fedgd" else 0)
        mallopt(trim_threshold, 2**31 - 1)
        keep_freed_memory.cache_clear()  # A run then makes its own settings, as it would alone.


def median_round(clock):
    return statistics.median(np.diff(clock[WARM_UP - 1 :]))


def timed(step):
    clock = []
    for _ in range(WARM_UP + ROUNDS):
        step()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        clock.append(time.perf_counter())
    return median_round(clock)


def with_fedgd(task, build, clients, batch, device):
    local = {"batch": batch, "local_epochs": 1, "local_step_size": 0.01} if batch else {}
    scenario = {
        "rounds": WARM_UP + ROUNDS,
        "repeats": 1,
        "device": device,
        "observe_every": 0,
        "data": {"source": clients, "test_fraction": 0.0, "categories": {"y": range(CLASSES)}},
        "clients": local,
        "model": {"name": build()},
        "privacy": BY_RECORD if task == "records" else BY_CLIENT,
        "server": {"step": 0.01},
    }
    clock = []
    fedgd.run(scenario, on_round=lambda _: clock.append(time.perf_counter()))
    return median_round(clock[:-1])  # The observer looks after the last round.


def with_loop(build, clients, batch):
    model = build().to(clients[0][0].device, memory_format=torch.channels_last)
    parameters = list(model.parameters())

    def gradient(x, y):
        return torch.autograd.grad(F.cross_entropy(model(x), y), parameters)

    def update(x, y, start):
        for rows in zip(x.split(batch), y.split(batch), strict=True):
            found = gradient(*rows)
            with torch.no_grad():
                torch._foreach_add_(parameters, found, alpha=-0.01)
        with torch.no_grad():
            change = torch._foreach_sub(start, parameters)
            torch._foreach_copy_(parameters, start)
        return change

    def step():
        start = [p.detach().clone() for p in parameters]
        total = [torch.randn_like(p) for p in start]
        for x, y in clients:
            message = update(x, y, start) if batch else gradient(x, y)
            norm = float(torch.stack(torch._foreach_norm(message)).norm())
            torch._foreach_add_(total, message, alpha=1 / max(norm, 1))
        with torch.no_grad():
            torch._foreach_add_(parameters, total, alpha=-0.01 / len(clients))

    return timed(step)


def with_opacus(mode, build, clients):
    model = Recurrent(DPLSTM) if build is Recurrent else build()
    model = model.to(clients[0][0].device, memory_format=torch.channels_last)
    criterion = nn.CrossEntropyLoss()
    made = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.01),
        criterion=criterion,
        data_loader=DataLoader(TensorDataset(*clients[0]), len(clients[0][1])),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    model, optimizer, criterion = made[0], made[1], made[2] if mode == "ghost" else criterion

    def step():
        for number, (x, y) in enumerate(clients, start=1):
            optimizer.zero_grad(set_to_none=True)
            criterion(model(x), y).backward()
            optimizer.signal_skip_step(number < len(clients))  # One draw of noise a round.
            optimizer.step()

    return timed(step)


def compare(task, name, device):
    count, rows, batch, _ = TASKS[task]
    build, shape = MODELS[name]
    clients = [(torch.rand(rows, *shape), torch.randint(CLASSES, (rows,))) for _ in range(count)]
    methods = {"fedgd": partial(with_fedgd, task, build, clients, batch, device)}
    clients = [(x.to(device), y.to(device)) for x, y in clients]
    if task == "records":
        for mode in ("ghost", "hooks", "ew"):
            methods[f"Opacus {mode}"] = partial(with_opacus, mode, build, clients)
    else:
        methods["loop"] = partial(with_loop, build, clients, batch)
    best = {}
    for _ in range(TURNS):
        for method, measure in list(methods.items()):
            allocate_for(method)
            try:
                best[method] = min(best.get(method, np.inf), measure())
            except Exception as error:
                if not method.startswith("Opacus"):
                    raise
                print(f"{method} cannot run {name}: {error!r:.80}", file=sys.stderr)
            if best.get(method, np.inf) > 3 * min(
                best.get(m, np.inf) for m in methods if m != "fedgd"
            ):
                del methods[method]  # It failed, or is too slow to be the fastest next time.
    own = best.pop("fedgd")
    rival = min(best, key=best.get)
    figures = f"{1e3 * own:.1f} | {rival} | {1e3 * best[rival]:.1f} | {best[rival] / own:.1f}x"
    print(f"| {task} | {name} | {figures} |", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=[""], metavar="CASE")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| task | model | fedgd | fastest other | its time | ratio |\n|---|---|---|---|---|---|")
    for task, (*_, names) in TASKS.items():
        for name in names:
            if any(word in f"{task} {name}" for word in options.cases):
                compare(task, name, options.device)


if __name__ == "__main__":
    main()

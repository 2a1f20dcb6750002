"""Whole runs on a GPU against the CPU. A seed gives both the same cohorts, batches and noise."""

import numpy as np
import pytest
import torch
from torch import nn
from zoo import Custom

import fedgd

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_images(*layers):
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *layers, nn.Flatten(), nn.LazyLinear(10))


def recurrent():
    def forward(m, x):
        return m.out(m.cell(x.view(-1, 8, 8))[0][:, -1])

    return Custom(forward, cell=nn.LSTM(8, 6, batch_first=True), out=nn.Linear(6, 10))


def made(build):
    """Its lazy layer gets weights here, as on a GPU it would draw others."""

    def settled():
        module = build()
        module(torch.zeros(2, 64))
        return module

    return settled


MODELS = {
    "softmax": "softmax",
    "mlp": "mlp",
    "cnn": "cnn",
    "dropout": made(lambda: on_images(nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.Dropout(0.3))),
    "fallback": made(lambda: on_images(nn.Conv2d(1, 4, 3), nn.Conv2d(4, 4, 3, groups=4))),
    "recurrent": recurrent,
}
RECORDS = {"noise_multiplier": 1.0, "clip": 0.5}
CLIENTS = RECORDS | {"unit": "client", "trust": "central"}
EPOCH = {"local_epochs": 1, "local_step_size": 0.05, "batch": 40}
WAYS = {
    "plain": {},
    "records": {"privacy": RECORDS, "clients.batch": 20, "repeats": 2},
    "clients": {"privacy": CLIENTS, "clients.per_round": 4, "clients.partition": "quantity"},
    "fedavg": {"privacy": CLIENTS, "clients": EPOCH | {"proximal": 0.1}},
    "private steps": {"privacy": RECORDS, "clients": EPOCH},
}


def on_both(model, changes, **options):
    scenario = {
        "rounds": 3,
        "repeats": 1,
        "seed": 0,
        "data": {"source": "digits"},
        "model": {"name": model},
        "server": {"step": 0.1},
    }
    cpu = fedgd.run(scenario, changes)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    gpu = fedgd.run(scenario, changes | {"device": "cuda"}, **options)
    assert torch.cuda.max_memory_allocated() > held
    torch.testing.assert_close(gpu.model.state_dict(), cpu.model.state_dict(), rtol=1e-4, atol=2e-5)
    assert gpu.summary["privacy"] == cpu.summary["privacy"]
    assert gpu.summary["model"]["gradients"] == cpu.summary["model"]["gradients"]
    np.testing.assert_allclose(gpu.history["objective"], cpu.history["objective"], rtol=1e-4)
    return gpu


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", MODELS)
def test_every_model_in_every_way(name, way):
    on_both(MODELS[name], WAYS[way])


@pytest.mark.parametrize("name", ["softmax", "mlp"])
@pytest.mark.parametrize(
    "changes",
    [
        *({"noise.kind": kind} for kind in ("laplace", "uniform", "sphere", "rand-k")),
        {"privacy": {"mechanism": "laplace", "epsilon": 500.0, "clip": 0.5}},
        {"privacy": {"mechanism": "duchi", "unit": "client", "epsilon": 9.0, "clip": 0.05}},
        {"privacy": RECORDS | {"trust": "distributed"}},
        {"privacy": RECORDS | {"backend": "opacus"}, "clients.batch": 20},
    ],
    ids=str,
)
def test_every_mechanism(name, changes):
    on_both(name, changes)


def test_batch_norm_and_a_folder_that_reads_back(tmp_path):
    build = made(lambda: on_images(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Tanh()))
    on_both(build, {}, out=tmp_path)
    assert (tmp_path / "report.html").exists()

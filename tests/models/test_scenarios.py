"""Networks, local steps and the Opacus backend, as a user reaches them."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from zoo import DEVICES, Custom

import fedgd
from fedgd.models import build_model
from fedgd.rounds.optimizers import OPTIMIZERS
from fedgd.simulation import prepare

PRIVATE = {"privacy": {"epsilon": 5.0, "clip": 1.0}}
BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
FASHION = Path("/usr/share/datasets/fashion-mnist")


def scenario(model, **more):
    values = {"data": {"source": "wine"}, "model": model, "server": {"step": 0.3}}
    return values | {"rounds": 20, "repeats": 1, "seed": 0} | more


def weights(result):
    return nn.utils.parameters_to_vector(result.model.parameters()).detach()


def test_a_module_from_python_trains_and_is_left_as_it_was():
    module = nn.Sequential(nn.Linear(13, 30), nn.ReLU(True), nn.Dropout(0.1), nn.Linear(30, 3))
    module[0].requires_grad_(False)
    before, generator = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    first, again = (fedgd.run(scenario({"name": module})) for _ in range(2))
    assert first.summary["final"]["objective"] < 0.9 * first.summary["start"]["objective"]
    assert torch.equal(weights(first), weights(again))
    assert torch.equal(first.model[0].weight, module[0].weight)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module.training
    assert module[3].weight.grad is None
    assert torch.equal(generator, torch.get_rng_state())


def test_a_model_and_a_loss_from_a_file_beside_the_scenario(tmp_path):
    (tmp_path / "own.py").write_text(
        "from torch import nn\n"
        "import own_neighbour\n"
        "def build(shape, outputs):\n"
        "    return nn.Sequential(nn.Linear(shape[0], 8), nn.PReLU(), nn.Linear(8, outputs))\n"
        "def doubled(outputs, targets):\n"
        "    return 2 * nn.functional.cross_entropy(outputs, targets)\n"
    )
    (tmp_path / "own_neighbour.py").touch()
    file = tmp_path / "run.toml"
    file.write_text(
        'rounds = 5\n[data]\nsource = "wine"\n[server]\nstep = 0.2\n'
        '[model]\nname = "own.py:build"\nloss = "own.py:doubled"\n'
    )
    doubled = fedgd.run(file)
    assert doubled.summary["model"]["gradients"] == (
        "fast rules for Linear; torch.func for 1.weight (PReLU)"
    )
    plain = fedgd.run(file, {"model.loss": None, "server.step": 0.4})
    torch.testing.assert_close(weights(doubled), weights(plain))
    assert not torch.equal(weights(plain), weights(fedgd.run(file, {"data.seed": 1})))


@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize("name", ["softmax", "cnn"])
def test_the_callers_choice_of_fewer_bits_changes_nothing_and_is_kept(name, device):
    privacy = {"unit": "client", "trust": "central", "clip": 0.1, "noise_multiplier": 1.0}
    more = {"data": {"source": "digits"}, "clients": {"count": 200}, "device": str(device)}
    private = scenario({"name": name}, privacy=privacy, rounds=2, **more)
    want = weights(fedgd.run(private))
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type):
            got = weights(fedgd.run(private))
            assert torch.is_autocast_enabled(device.type)
        assert torch.get_float32_matmul_precision() == "medium"
        assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(got, want, rtol=0, atol=1e-7)


def test_a_precision_that_was_inherited_stays_inherited(monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    fedgd.run(scenario({"name": "mlp"}, rounds=1))
    assert torch.backends.mkldnn.conv.fp32_precision == "tf32"
    torch.backends.fp32_precision = "ieee"
    assert torch.backends.mkldnn.conv.fp32_precision == "ieee"


def test_a_builder_may_name_types_that_only_a_checker_imports():
    def build(shape: Sequence[int], outputs: int):  # noqa: F821
        return nn.Linear(shape[0], outputs)

    assert fedgd.run(scenario({"name": build}, rounds=1)).model.out_features == 3


def test_batch_norm_ends_with_the_training_rows_statistics():
    module = nn.Sequential(nn.LazyLinear(6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 3))
    plan, federation = prepare(fedgd.load_scenario(scenario({"name": module})))
    w, x = plan.model.start(), federation.train.x
    saved = plan.model.module(w)
    hidden = saved[0](torch.from_numpy(x).float())
    torch.testing.assert_close(saved[1].running_mean, hidden.mean(0))
    torch.testing.assert_close(saved[1].running_var, hidden.var(0))
    assert saved.state_dict().keys() == module.state_dict().keys()
    later = build_model(plan.scenario, plan.facts)
    restored = later.restore(saved.state_dict())[None]
    one_by_one = np.hstack([later.predict(restored, row[None]) for row in x[:20]])
    np.testing.assert_array_equal(one_by_one, plan.model.predict(w[None], x)[:, :20])


def folded(m, x):
    return m.out(m.a(x.reshape(-1, 1)).reshape(len(x), -1).tanh())


@pytest.mark.parametrize(
    ("model", "more", "cause"),
    [
        ({"name": "mpl"}, {}, 'did you mean "mlp"'),
        ({"name": "cnn"}, {}, "needs images"),
        ({"name": "nowhere.py:build"}, {}, "there is no file .*nowhere.py"),
        ({"name": f"{__file__}:weigths"}, {}, "nearest is 'weights'"),
        ({"name": lambda: 3}, {}, "built a int"),
        ({"name": lambda width: None}, {}, "could not be built.*width"),
        ({"name": 3}, {}, "give a name in quotes"),
        ({"name": "<Python Sequential>"}, {}, "given from Python"),
        ({"name": "mlp", "loss": "CrossEntropy"}, {}, "CrossEntropyLoss"),
        ({"name": "mlp", "hidden": [10**6, 10**6]}, {}, "limit is 250,000,000"),
        ({"name": "softmax", "hidden": [3]}, {}, "hidden is only for"),
        ({"name": "mlp"}, {"device": "cuda:99"}, "no such GPU"),
        ({"name": nn.Sequential(nn.Linear(13, 3), nn.BatchNorm1d(3))}, PRIVATE, "GroupNorm"),
        (
            {"name": Custom(folded, a=nn.Linear(1, 1), out=nn.Linear(13, 3))},
            {"privacy": PRIVATE["privacy"] | {"backend": "opacus"}},
            "Opacus cannot give",
        ),
    ],
)
def test_bad_models_are_refused_before_the_run(model, more, cause):
    with pytest.raises(fedgd.InputError, match=cause):
        fedgd.plan(scenario(model, **more))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["logistic", "hinge", "mlp"])
def test_opacus_and_the_native_path_give_one_model_and_one_epsilon(name):
    """The seed gives both the same batches and noise. The linear clip is G, so it must not act."""
    privacy = {"epsilon": 2.0, "clip": 0.5 if name == "mlp" else "unbiased"}
    more = {"data": {"source": "breast-cancer"}, "clients": {"count": 2, "batch": 20}, "rounds": 5}
    plans = [
        scenario({"name": name}, privacy=privacy | {"backend": backend}, **more)
        for backend in ("native", "opacus")
    ]
    native, opacus = map(fedgd.run, plans)
    assert opacus.summary["model"]["gradients"] == "Opacus"
    assert opacus.summary["privacy"]["epsilon"] == native.summary["privacy"]["epsilon"]
    torch.testing.assert_close(weights(opacus), weights(native))


def test_opacus_leaves_a_gradient_of_the_clips_length_whole_and_stops_nan():
    from fedgd.models.opacus_backend import OpacusGradients

    records = torch.tensor([[3e-4, 4e-4], [np.nan, 1], [np.inf, 0], [0, 0], [3, 4]])
    gradients = OpacusGradients(records.view(1, 5, 1, 2))
    gradients.clip_records(torch.full((1, 1, 1), 5e-4))
    want = torch.tensor([[3e-4, 4e-4], [0, 0], [0, 0], [0, 0], [3e-4, 4e-4]])
    messages = gradients.messages(torch.ones(1, 5, 1)).dense()
    torch.testing.assert_close(messages[0], want, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("momentum", lambda p: torch.optim.SGD(p, 0.1, momentum=0.8)),
        ("adam", lambda p: torch.optim.Adam(p, 0.1, betas=(0.8, 0.999))),
    ],
)
def test_server_optimizers_are_torchs(name, make):
    theirs = nn.Parameter(torch.zeros(4, dtype=torch.float64))
    optimizer, ours, memory = make([theirs]), np.zeros(4), {}
    for round, g in enumerate(np.random.default_rng(0).standard_normal((9, 4)), start=1):
        ours -= 0.1 * OPTIMIZERS[name](g, memory, 0.8, round)
        theirs.grad = torch.from_numpy(g.copy())
        optimizer.step()
    np.testing.assert_allclose(ours, theirs.detach())


@pytest.mark.slow
@pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
@pytest.mark.parametrize(("name", "accuracy"), [("W2", 0.68), ("W3", 0.56), ("W4", 0.68)])
def test_the_benchmarks_train(name, accuracy):
    summary = fedgd.run(BENCHMARKS / f"{name}.toml", {"seed": 0}).summary
    assert summary["final"]["test_accuracy"] > accuracy


def test_a_short_run_of_a_small_network_has_more_than_one_point_to_plot():
    scenario = {"rounds": 30, "repeats": 3, "data": {"source": "digits"}, "model": {"name": "mlp"}}
    changes = {"clients.count": 200, "clients.per_round": 40, "server.step": 0.1}
    assert np.isfinite(fedgd.run(scenario, changes).history["objective"]).sum() >= 4

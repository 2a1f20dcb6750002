import math
import tomllib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fedgd
from fedgd.folder import to_json
from fedgd.scenario.files import load_scenario, parse_settings, shipped, to_toml

WINE = {"data": {"source": "wine"}}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("round=3", "round is not a scenario key; did you mean rounds?"),
        ("privacy.epsilom=1", "did you mean privacy.epsilon?"),
        ("epsilon=1", "did you mean privacy.epsilon?"),
        ("server.batch=1", "did you mean clients.batch?"),
        ("clients.partition=dirichlett", 'did you mean "dirichlet"?'),
        ("server.step=auot", 'did you mean "auto"?'),
        ("model.name=logistc", 'did you mean "logistic"?'),
        ("noise.kind=randk", 'did you mean "rand-k"?'),
        ("model.name=hinge", '"softmax"'),
        ("rounds=0", "rounds = 0 should be"),
        ("rounds=2.5", "rounds = 2.5 should be"),
        ("rounds=true", "rounds = True should be"),
        ("rounds=2000000", "1000000"),
        ("clients.dropout=1", "clients.dropout = 1 should be less than 1"),
        ("server.step=nan", "server.step"),
        ("clients.per_round=11", "more than the 10 clients"),
        ("server.radius=1e300", "outside the range"),
        ("clients.batch=99999999999999999999", "clients.batch"),
        ('rounds="300"', "without quotes"),
        ("clients=4", "clients must be a table"),
        ("privacy.unit=client", "give privacy.epsilon"),
        ("rounds", "is not KEY=VALUE"),
    ],
)
def test_a_wrong_key_or_value_gets_one_line(setting, message):
    with pytest.raises(fedgd.InputError) as caught:
        fedgd.plan(WINE, parse_settings([setting]))
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_run_that_cannot_fit_in_memory_is_refused_with_the_estimate():
    with pytest.raises(fedgd.InputError, match="GB"):
        fedgd.plan(WINE, {"repeats": 100_000, "rounds": 1_000_000})


def test_overrides_leave_the_callers_dict_alone_and_can_remove_a_table():
    scenario = {"data": {"source": "wine"}, "privacy": {"epsilon": 1.0}}
    assert load_scenario(scenario, {"privacy.epsilon": math.inf}).privacy.epsilon == math.inf
    assert load_scenario(scenario, parse_settings(["privacy=none"])).privacy is None
    assert load_scenario(scenario, parse_settings(["data.scale=none"])).data.scale == "none"
    assert scenario == {"data": {"source": "wine"}, "privacy": {"epsilon": 1.0}}


def test_a_files_paths_are_relative_to_it_and_typed_ones_to_the_shell(tmp_path, monkeypatch):
    (tmp_path / "study").mkdir()
    text = '[data]\r\nsource = "a.csv"\r\ntest = "b.csv"\r\n'
    (tmp_path / "study/s.toml").write_bytes(text.encode("utf-8-sig"))
    monkeypatch.chdir(tmp_path)
    data = load_scenario("study/s.toml", {"data.test": "c.csv"}).data
    assert (data.source, data.test) == (str(tmp_path / "study/a.csv"), str(tmp_path / "c.csv"))
    listed = load_scenario("study/s.toml", {"data.source": ["d.csv"]}).data.source
    assert listed == (str(tmp_path / "d.csv"),)


def test_unreadable_files_are_named(tmp_path):
    (tmp_path / "s.toml").write_text("rounds = = 3")
    with pytest.raises(fedgd.InputError, match=r"s\.toml is not valid TOML.*line 1"):
        load_scenario(tmp_path / "s.toml")
    with pytest.raises(fedgd.InputError, match='did you mean "compression"'):
        load_scenario("compresion")


@pytest.mark.parametrize("name", shipped())
def test_each_shipped_scenario_is_titled_commented_and_survives_saving(name):
    scenario = load_scenario(name)
    assert scenario.title
    assert shipped()[name].read_text(encoding="utf-8").startswith("# ")
    assert load_scenario(tomllib.loads(to_toml(scenario))) == scenario


def some(*values):
    return st.sampled_from(values)


KEYS = {
    "repeats": some(1, 3),
    "observe_every": some(0, 1, 3, 100),
    "data.scale": some("auto", "unit-rows", "none"),
    "data.test_fraction": some(0.0, 0.5),
    "clients.count": some(1, 2, 7, 140),
    "clients.partition": some("iid", "dirichlet", "shards", "quantity"),
    "clients.weights": some("rows", "equal"),
    "clients.per_round": some(1, 2),
    "clients.sampling": some("poisson", "fixed"),
    "clients.dropout": some(0.0, 0.5, 0.99),
    "clients.batch": some(1, 5, 10**6),
    "clients.batching": some("poisson", "poisson", "fixed", "replacement"),
    "clients.local_steps": some(1, 1, 2),
    "clients.local_step_size": some(0.1, 1e6),
    "model.l2": some(0.0, 1e-12, 0.1, 1e9),
    "model.intercept": st.booleans(),
    "server.optimizer": some("gd", "gd", "momentum", "adam"),
    "server.step": some("auto", "auto", "1/M", 1e-20, 0.5, 1e20),
    "server.schedule": some("constant", "1/sqrt(t)", "1/t", "2/(t+1)"),
    "server.radius": some("auto", 1e-9, 1.0, 1e12, math.inf),
}
NOISE = {"scale": some(0.0, 1e-12, 1.0, 1e25), "k": some(1, 5), "levels": some(1, 1000)}
PRIVACY = {
    "noise_multiplier": some(0.0, 1e-3, 30.0),
    "unit": some("record", "client"),
    "trust": some("local", "central", "distributed"),
    "mechanism": some("gaussian", "gaussian", "laplace", "duchi"),
    "clip": some("unbiased", "accurate", 1e-6, 1.0, 1e20),
}
TASKS = some(
    *(("breast-cancer", name) for name in ("logistic", "hinge", "sigmoid")),
    ("wine", "softmax"), ("diabetes", "huber"), ("diabetes", "least-squares"), ("quadratic", None),
)  # fmt: skip
KINDS = some("gaussian", "laplace", "uniform", "sphere", "rand-k", "qsgd")


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    task=TASKS,
    rounds=some(1, 2, 9),
    keys=st.fixed_dictionaries({}, optional=KEYS),
    noise=st.none() | st.fixed_dictionaries({"kind": KINDS}, optional=NOISE),
    privacy=st.none()
    | st.fixed_dictionaries({"epsilon": some(0.01, 2.0, 500.0, math.inf)}, optional=PRIVACY),
)
def test_any_scenario_runs_or_is_refused_and_no_true_bound_is_violated(
    task, rounds, keys, noise, privacy
):
    scenario = {
        "data": {"source": task[0]},
        "model": {"name": task[1]},
        "rounds": rounds,
        "seed": 0,
    }
    try:
        summary = fedgd.run(scenario | {"noise": noise, "privacy": privacy}, keys).summary
    except fedgd.FedgdError:
        return
    to_json(summary)
    assert "violated" not in {
        entry["verdict"] for entry in [summary["second_moment"], *summary["bounds"]]
    }
    if summary["guarantee"]["bound"] is not None and summary["unbiasedness"]:
        assert summary["unbiasedness"]["verdict"] in ("no bias detected", "not tested")
    if privacy and privacy["epsilon"] < math.inf:
        assert summary["privacy"]["epsilon"] <= privacy["epsilon"]


def test_a_clone_without_links_is_explained(tmp_path, monkeypatch):
    (tmp_path / "scenarios").write_text("../scenarios")  # as git writes a link that it cannot make
    monkeypatch.setattr("fedgd.scenario.files.files", lambda package: tmp_path)
    with pytest.raises(fedgd.FedgdError, match=r"core\.symlinks"):
        load_scenario("default")

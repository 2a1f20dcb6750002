"""What `fedgd deploy` writes, and what it refuses."""

import shutil
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from in_process import CLINICS, InProcess, edit
from safetensors.numpy import load_file

import fedgd
from fedgd.commands.deploy import command
from fedgd.data import load_federation
from fedgd.deployment import writing
from fedgd.deployment.partitions import deal
from fedgd.errors import BudgetError, InputError

ROOT = Path(__file__).parents[2]
LISTED = {
    "rounds": 20,
    "data": {"target": "ill", "ranges": {"age": [0, 100]}, "categories": {"ill": ["no", "yes"]}},
    "privacy": {"epsilon": 50.0},
    "deployment": {
        "nodes": [
            {"name": "St. Mary's", "rows": 40, "path": "patients.csv"},
            {"name": "North", "rows": 60, "path": "patients.csv"},
        ]
    },
}


def patients(path, rows):
    ages = np.linspace(1, 99, rows)
    path.write_text("age,ill\n" + "".join(f"{a},{'yes' if a > 50 else 'no'}\n" for a in ages))


def services(path):
    return yaml.safe_load((path / "docker-compose.yml").read_text())["services"]


def test_each_node_has_its_own_rows_and_key_and_no_one_elses(tmp_path):
    nodes = fedgd.deploy(CLINICS, tmp_path, {"clients.count": 7}, nodes=3)
    rows = [load_file(folder / "rows.safetensors")["x"] for folder in nodes.values()]
    data = load_federation(fedgd.load_scenario(CLINICS, {"clients.count": 7}))
    np.testing.assert_array_equal(np.concatenate(rows), data.train.x)
    np.testing.assert_array_equal(load_file(tmp_path / "server/rows.safetensors")["x"], data.test.x)
    secrets = [path for path in tmp_path.rglob("keys/*") if b"PRIVATE" in path.read_bytes()]
    assert len({path.read_bytes() for path in secrets}) == len(secrets) == 4
    secrets += tmp_path.rglob("rows.safetensors")
    assert [path.stat().st_mode & 0o777 for path in secrets] == [0o600] * 8
    for name in nodes:
        mounted = {volume["source"] for volume in services(tmp_path)[name]["volumes"]}
        assert mounted == {f"./nodes/{name}", f"./nodes/{name}/ledger"}
    assert not any(path.is_symlink() for path in tmp_path.rglob("*"))


def test_the_root_compose_file_mounts_what_deploy_writes(tmp_path):
    fedgd.deploy("containers", tmp_path)
    root, written = services(ROOT), services(tmp_path)
    assert root.keys() - {"hand-over", "setup"} == written.keys()
    for name, service in written.items():
        assert root[name]["volumes"] == [
            f"./deployment{v['source'][1:]}:{v['target']}{':ro' * v['read_only']}"
            for v in service["volumes"]
        ]
        assert service["extends"]["file"] == f"./server/app/{root[name]['extends']['file']}"


def test_listed_nodes_are_deployed_without_their_data_and_then_train_on_it(tmp_path):
    patients(tmp_path / "test.csv", 30)
    grid = InProcess(tmp_path / "out", LISTED, {"data.test": str(tmp_path / "test.csv")})
    assert list(grid.nodes) == ["st-mary-s", "north"]
    terms = tomllib.loads((grid.nodes["north"] / "node.toml").read_text())["terms"]
    assert (terms["epsilon"], terms["budget_per_run"]) == (50, False)
    patients(grid.nodes["st-mary-s"] / "patients.csv", 40)
    patients(grid.nodes["north"] / "patients.csv", 60)
    found = grid.train().summary
    assert found["clients"]["names"] == ["St. Mary's", "North"]
    assert found["final"]["test_accuracy"] > 0.75
    assert fedgd.plan(LISTED)["privacy"]["noise_multiplier"] == found["privacy"]["noise_multiplier"]


@pytest.mark.parametrize("text", [None, "age,ill\n1,no\n", "age,ill\nMrs Smith,maybe\n"])
def test_what_is_wrong_with_a_nodes_file_is_told_only_to_that_node(tmp_path, text, caplog):
    grid = InProcess(tmp_path, LISTED)
    patients(grid.nodes["st-mary-s"] / "patients.csv", 40)
    if text:
        (grid.nodes["north"] / "patients.csv").write_text(text)
    with pytest.raises(BudgetError) as refusal:
        grid.train()
    expected = "Node north refuses the run: its data cannot be used; its own log says why."
    assert str(refusal.value) == expected
    assert "Cannot use this node's data" in caplog.text


def test_the_command_says_what_is_still_to_be_put_in_place(tmp_path, capsys):
    (tmp_path / "listed.toml").write_text(tomli_w.dumps(LISTED))
    command(tmp_path / "out", str(tmp_path / "listed.toml"))
    printed = capsys.readouterr().out
    assert f"north expects its table at {tmp_path / 'out/nodes/north/patients.csv'}" in printed
    assert "no test rows" in printed


def test_a_listed_absolute_path_is_mounted_read_only_into_that_node_alone(tmp_path):
    listed = [
        {"name": "a", "rows": 5, "path": "/srv/$a.csv"},
        {"name": "b", "rows": 5, "path": "b"},
    ]
    nodes = fedgd.deploy(LISTED, tmp_path, {"deployment.nodes": listed})
    mount = services(nodes["a"])["node"]["volumes"][-1]
    assert (mount["source"], mount["read_only"]) == ("/srv/$$a.csv", True)
    assert "/srv" not in (nodes["b"] / "docker-compose.yml").read_text()


@pytest.mark.parametrize("names", [["../up", "b"], ["server", "b"], ["A", "a"], ["病院", "b"]])
def test_any_client_names_give_plain_distinct_folders(tmp_path, names):
    listed = [{"name": name, "rows": 5, "path": "a.csv"} for name in names]
    nodes = fedgd.deploy(LISTED, tmp_path, {"deployment.nodes": listed})
    assert sorted(nodes) == sorted(path.name for path in (tmp_path / "nodes").iterdir())
    assert len(services(tmp_path)) == 4


@pytest.mark.parametrize(
    ("settings", "options", "reason"),
    [
        ({"privacy.trust": "distributed"}, {}, "32-bit seed"),
        ({"clients.count": 100}, {}, "--nodes 4"),
        ({}, {"nodes": 4}, "from 1 to 3"),
        ({"deployment.min_nodes": 4}, {}, "more than the 3 nodes"),
        ({"deployment.host": "a b"}, {}, "deployment.host"),
        ({"model.name": lambda: None}, {}, "a Python object cannot be deployed"),
        ({"model.name": "/a/net.py:f", "model.loss": "/b/net.py:g"}, {}, "different names"),
    ],
)
def test_what_cannot_be_deployed_is_refused_with_nothing_written(
    tmp_path, settings, options, reason
):
    with pytest.raises(InputError, match=reason):
        fedgd.deploy(CLINICS, tmp_path, settings, **options)
    assert not list(tmp_path.iterdir())


def test_keys_and_ledgers_are_never_overwritten(tmp_path):
    fedgd.deploy(CLINICS, tmp_path)
    with pytest.raises(InputError, match="already has files"):
        fedgd.deploy(CLINICS, tmp_path)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 1000), min_size=1, max_size=30), st.integers(1, 40))
def test_blocks_cover_the_clients_once_and_none_is_empty(sizes, nodes):
    blocks = deal(np.array(sizes), nodes)
    assert [client for block in blocks for client in block] == list(range(len(sizes)))
    assert all(blocks)
    assert len(blocks) == min(nodes, len(sizes))


def test_equal_clients_are_dealt_evenly():
    assert [len(block) for block in deal(np.full(12, 7), 4)] == [3] * 4


def test_a_network_from_a_file_trains_from_each_folders_own_copy(tmp_path):
    source = tmp_path / "net.py"
    source.write_text("import torch\n\ndef build():\n    return torch.nn.Linear(30, 2)\n")
    settings = {"model.name": f"{source}:build", "privacy.clip": 1.0, "rounds": 2}
    grid = InProcess(tmp_path / "out", settings=settings)
    source.unlink()
    assert grid.train().summary["clients"]["rounds_taken"] == [2] * 3
    edit(grid.server.path / "net.py", "(30, 2)", "(30, 2).double().float()")
    with pytest.raises(BudgetError, match="model file"):
        grid.train("second")


def test_data_that_lie_in_a_checkout_are_not_copied_with_its_source(tmp_path, monkeypatch):
    package = shutil.copytree(writing.PACKAGE, tmp_path / "fedgd")
    for place in (".", "scenarios", "deployment/project/server"):
        patients(package / place / "patients.csv", 5)
    monkeypatch.setattr(writing, "PACKAGE", package)
    fedgd.deploy(CLINICS, tmp_path / "out", nodes=1)
    assert not list((tmp_path / "out").rglob("patients.csv"))


def test_a_checkouts_links_are_followed_so_that_a_folder_can_build_its_image(tmp_path):
    app = fedgd.deploy(CLINICS, tmp_path, nodes=1)["node-1"] / "app"
    for side in ("server", "clients"):
        for name in ("app.py", "compose.yml"):
            assert (app / side / name).is_file()
    for name in ("pyproject.toml", "constraints.txt", "scenarios/default.toml"):
        assert (app / name).is_file()
    assert (app / "fedgd/deployment/Dockerfile").is_file()


def test_every_file_of_the_package_reaches_the_images(tmp_path):
    listing = subprocess.run(["git", "ls-files", "fedgd"], cwd=ROOT, capture_output=True, text=True)
    if not listing.stdout:
        pytest.skip("not a git checkout")
    app = fedgd.deploy(CLINICS, tmp_path, nodes=1)["node-1"] / "app"
    assert [name for name in listing.stdout.splitlines() if not (app / name).exists()] == []


def own_table(tmp_path):
    patients(tmp_path / "patients.csv", 100)
    data = LISTED["data"] | {"source": str(tmp_path / "patients.csv")}
    return {"rounds": 2, "data": data, "clients": {"count": 2}}


@pytest.mark.parametrize(("settings", "rows"), [({}, 0), ({"data.test_fraction": 0.1}, 10)])
def test_a_private_server_gets_only_the_test_rows_that_are_asked_for(tmp_path, settings, rows):
    grid = InProcess(tmp_path / "out", own_table(tmp_path), {"privacy.epsilon": 1.0, **settings})
    assert len(load_file(grid.server.rows)["y"]) == rows
    notes = " ".join(grid.train().summary["data"]["notes"])
    assert ("10 test rows, which ε does not protect" in notes) == bool(rows)


def test_no_epsilon_is_claimed_on_a_coding_that_was_read_off_the_rows(tmp_path):
    grid = InProcess(tmp_path / "out", own_table(tmp_path))
    with grid.server.scenario.open("a") as scenario:
        scenario.write("\n[privacy]\nepsilon = 1.0\n")
    with pytest.raises(InputError, match="read off the rows"):
        grid.train()


def test_terms_pay_for_one_run_though_the_scenario_allows_more(tmp_path):
    settings = {"privacy.epsilon": 50.0, "privacy.noise_multiplier": 10.0}
    node = fedgd.deploy(CLINICS, tmp_path, settings, nodes=1)["node-1"]
    terms = tomllib.loads((node / "node.toml").read_text())["terms"]
    assert terms["epsilon"] == pytest.approx(fedgd.plan(CLINICS, settings)["privacy"]["epsilon"])

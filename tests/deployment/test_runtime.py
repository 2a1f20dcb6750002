"""Real SuperLink and SuperNode processes, with TLS and node authentication."""

import json
import os
import re
import signal
import ssl
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest
from federation import (
    PATIENCE,
    Federation,
    charged,
    free_ports,
    is_listening,
    kill_family,
    summary,
    until,
    weights,
)
from in_process import CLINICS, EXACT, edit
from safetensors.numpy import load_file, save_file

import fedgd
from fedgd.deployment.keys import node_identity
from fedgd.deployment.services import NO_CONTACTS
from fedgd.scenario.files import to_toml

pytestmark = [pytest.mark.slow, pytest.mark.loopback]

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def in_process(tmp_path_factory):
    return weights(fedgd.run(EXACT, out=tmp_path_factory.mktemp("local")).folder)


def test_streamed_and_stock_messages_give_the_simulations_weights(tmp_path, in_process):
    with Federation(tmp_path, EXACT, nodes=2) as site:
        site.start_server()
        site.start_nodes()
        streamed = site.run()
        edit(site.server / "scenario.toml", 'transport = "stream"', 'transport = "messages"')
        stock = site.run()
        edit(site.server / "scenario.toml", 'transport = "messages"', 'transport = "stream"')
        rows = site.nodes["node-2"] / "rows.safetensors"
        save_file({"x": load_file(rows)["x"] * np.nan, "y": load_file(rows)["y"]}, rows)
        (fault,) = summary(site.run())["faults"]
        until(lambda: "Round 1, node node-2: a reply that is not finite" in site.log("server"))
    assert (fault["rounds"], fault["lost"]) == (3, True)
    for folder in (streamed, stock):
        np.testing.assert_allclose(weights(folder), in_process, rtol=1e-10)
        assert summary(folder)["faults"] == []
        assert (folder / "report.html").exists()


def test_only_known_nodes_get_in_and_only_to_the_fleet_api(tmp_path):
    with Federation(tmp_path, CLINICS) as site:
        site.start_server()
        (site.nodes["client-0"] / "keys" / "private.key").write_bytes(node_identity().private)
        site.start_nodes("client-0")
        until(lambda: "Failed to initialize the connection" in site.log("client-0"))
        trusted = ssl.create_default_context(cafile=site.server / "keys" / "server.crt")
        with httpx.Client(verify=trusted, trust_env=False, timeout=PATIENCE) as client:

            def status(port, path):
                headers = {"content-type": "application/protobuf"}
                return client.post(f"https://127.0.0.1:{port}{path}", headers=headers).status_code

            assert status(site.superlink_port, "/v1/control/list-runs") == 200
            assert status(site.port, "/v1/control/list-runs") == 404
            assert status(site.port, "/v1/control/start-run") == 404
            assert status(site.port, "/v1/fleet/pull-messages") == 401


def test_a_run_outlives_its_server_and_then_the_ledger_is_spent(tmp_path):
    rounds = 4000
    with Federation(tmp_path, CLINICS, {"rounds": rounds, "clients.count": 2}) as site:
        for node in site.nodes.values():
            edit(node / "node.toml", "budget_per_run = true", "budget_per_run = false")
        site.start_server()
        site.start_nodes()
        folder = site.ask()
        until(lambda: charged(site.nodes["client-0"]) > 100)
        site.kill("server")
        assert not (folder / "summary.json").exists()
        site.start_server()
        assert site.outcome()[0] == 0
        found, paid = summary(folder), [charged(node) for node in site.nodes.values()]
        # A round asked for twice would have been paid for twice. The one in flight may be unpaid.
        assert all(rounds - 1 <= count <= rounds for count in paid)
        assert found["rounds"] == rounds
        assert found["privacy"]["epsilon"] == pytest.approx(2, rel=0.003)

        site.ask()
        status, message = site.outcome()
        assert status == 2
        assert "raise terms.epsilon in its node.toml" in message
        assert [charged(node) for node in site.nodes.values()] == paid
        assert "Traceback" not in site.log("server") + site.log("run")


def test_a_run_goes_on_without_a_late_a_frozen_and_a_killed_node(tmp_path):
    endless = {"rounds": 1_000_000, "deployment.timeout": 5.0}
    with Federation(tmp_path, CLINICS, endless) as site:

        def takes_part(name):
            before = charged(site.nodes[name])
            until(lambda: charged(site.nodes[name]) > before + 20)

        site.start_server()
        site.start_nodes("client-0", "client-1")
        folder = site.ask()
        takes_part("client-0")
        site.start_nodes("client-2")
        takes_part("client-2")

        site.signal("client-1", signal.SIGSTOP)
        takes_part("client-0")
        site.signal("client-1", signal.SIGCONT)
        takes_part("client-1")

        site.kill("client-2")
        takes_part("client-0")
        site.start_nodes("client-2")
        takes_part("client-2")

        for name in ("client-1", "client-2"):
            site.processes[name].terminate()
            site.processes[name].wait(PATIENCE)
        # The run is waiting for them now. Started again with less patience, it gives up.
        site.kill("server")
        edit(site.server / "scenario.toml", f"wait = {PATIENCE}.0", "wait = 0.5")
        site.start_server()
        status, message = site.outcome()
        assert status == 1
        assert "of 3 nodes are there, and the run needs 2" in message
        found = summary(folder)
        assert found["clients"]["rounds_asked"][0] == found["rounds"]
        assert all(0 < charged(node) <= found["rounds"] for node in site.nodes.values())
        assert all(0 < taken < found["rounds"] for taken in found["clients"]["rounds_taken"][1:])
        reasons = {(*fault["clients"], fault["reason"]) for fault in found["faults"]}
        assert {(2, "no sum (the node was absent)"), (1, "no sum (none came in time)")} <= reasons
        assert "voids E g = ∇f" in (folder / "report.html").read_text()

        edit(site.server / "scenario.toml", "wait = 0.5", f"wait = {PATIENCE}.0")
        site.start_nodes("client-1")
        assert site.ask() == folder
        takes_part("client-1")
        assert f"from round {found['rounds'] + 1}:" in site.log("server")

        run_id = re.findall(r"started run (\d+)", site.log("server"))[-1]
        env = os.environ | NO_CONTACTS | {"FLWR_HOME": str(tmp_path / "home-server")}
        subprocess.run(
            [Path(sys.executable).with_name("flwr"), "stop", run_id], env=env, check=True
        )
        assert site.outcome() == (1, "The run was stopped with `flwr stop`.")


def test_flwr_run_simulates_the_project_like_any_flower_app(tmp_path, in_process):
    scenario, app, home = tmp_path / "exact.toml", tmp_path / "app", tmp_path / "home"
    scenario.write_text(to_toml(fedgd.load_scenario(EXACT)))
    # Flower wants a plain name for the app's folder, which a checkout need not have.
    for part in ("pyproject.toml", "server/app.py", "clients/app.py"):
        (app / part).parent.mkdir(exist_ok=True)
        (app / part).write_bytes((ROOT / part).read_bytes())
    fedgd.deploy(CLINICS, app / "deployment", nodes=1)
    port = next(free_ports())
    home.mkdir()
    (home / "config.toml").write_text(
        f'[superlink]\ndefault = "here"\n[superlink.here]\naddress = "127.0.0.1:{port}"\n'
        "insecure = true\n"
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | NO_CONTACTS | {"FLWR_HOME": str(home), "PATH": path}
    env |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    link = ["flower-superlink", "--insecure", "--simulation", "--port", str(port)]
    with subprocess.Popen(link, env=env, cwd=tmp_path) as superlink:
        try:
            until(lambda: is_listening(port))
            config = f"scenario={json.dumps(str(scenario))} out='simulated'"
            nodes = "num-supernodes=6 client-resources-num-cpus=1"
            command = ["flwr", "run", app, "--stream", "-c", config, "--federation-config", nodes]
            subprocess.run(command, env=env, timeout=PATIENCE, check=True)
        finally:
            kill_family(superlink)
    np.testing.assert_allclose(weights(tmp_path / "runs" / "simulated"), in_process, rtol=1e-10)
    (delivered,) = (home / "apps").iterdir()
    assert not (delivered / "deployment").exists()

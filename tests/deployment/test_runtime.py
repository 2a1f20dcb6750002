"""Real SuperLink and SuperNode processes, with TLS and node authentication."""

import json
import os
import re
import shutil
import signal
import ssl
import subprocess
import sys
from pathlib import Path

import grpc
import httpx
import numpy as np
import pytest
from federation import (
    PATIENCE,
    Federation,
    charged,
    family,
    free_ports,
    is_listening,
    kill_family,
    summary,
    until,
    weights,
)
from in_process import CLINICS, EXACT, edit

import fedgd
from fedgd.deployment import frames
from fedgd.deployment.keys import node_identity
from fedgd.deployment.services import NO_CONTACTS
from fedgd.scenario.files import to_toml

pytestmark = [pytest.mark.slow, pytest.mark.loopback]

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


@pytest.fixture(scope="module")
def in_process(tmp_path_factory):
    return weights(fedgd.run(EXACT, out=tmp_path_factory.mktemp("local")).folder)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A server and two nodes, which several tests share since they take long to start."""
    with Federation(tmp_path_factory.mktemp("pair"), EXACT, nodes=2) as site:
        site.start_server()
        site.start_nodes()
        yield site


@pytest.mark.parametrize("transport", ["stream", "messages"])
def test_each_transport_gives_the_simulations_weights(pair, transport, in_process):
    shutil.copy(ROOT / "clients/app.py", pair.server / "app/clients/app.py")
    folder = pair.run({"deployment.transport": transport})
    np.testing.assert_allclose(weights(folder), in_process, rtol=1e-10)
    assert summary(folder)["faults"] == []
    assert (folder / "report.html").exists()


FAULTS = {
    "stream": {
        ("node-1", 1): ("not finite", "a reply that is not finite"),
        ("node-2", 2): ("repeated", None),
        ("node-1", 3): ("garbled", "no sum (its reply is malformed"),
        ("node-2", 5): ("oversized", "no sum (its stream broke, or its reply was over the limit"),
        ("node-1", 7): ("late", "no sum (none came in time)"),
    },
    "messages": {
        ("node-1", 1): ("unreadable", "no sum (its reply is malformed)"),
        ("node-1", 2): ("late", "no sum (none came in time)"),
        ("node-2", 2): ("oversized", "no sum (its reply broke off, or was over the limit"),
        ("node-2", 3): ("replayed", "a late reply, for round 2"),
    },
}
"""What a node does in a round, and why the server says that it lost that reply."""


@pytest.mark.parametrize(("transport", "timeout"), [("stream", 5.0), ("messages", 20.0)])
def test_bad_replies_are_left_out_and_their_nodes_named(pair, transport, timeout):
    faults, rounds = FAULTS[transport], {"stream": 8, "messages": 3}[transport]
    shutil.copy(HERE / "faulty_app.py", pair.server / "app/clients/app.py")
    for name, node in pair.nodes.items():
        own = {round: fault for (who, round), (fault, _) in faults.items() if who == name}
        (node / "faults.json").write_text(json.dumps(own))
    folder = pair.run(
        {
            "rounds": rounds,
            "server.radius": 1000.0,
            "deployment.transport": transport,
            "deployment.timeout": timeout,
        }
    )
    told = folder.with_suffix(".log").read_text()
    lost = {when: reason for when, (_, reason) in faults.items() if reason}
    for (name, round), reason in lost.items():
        assert f"Round {round}, node {name}: {reason}" in told
    assert sum(fault["rounds"] for fault in summary(folder)["faults"]) == len(lost)
    if transport == "stream":
        assert "Node node-2: a repeated reply was dropped" in told
        assert "Node node-1: its reply came late and was dropped" in told

    # Momentum on the sums that count and on l2 = 0.01, from zero.
    w = velocity = 0.0
    for round in range(1, rounds + 1):
        counted = sum((name, round) not in lost for name in pair.nodes)
        velocity = 0.9 * velocity + counted / round + 0.01 * w
        w -= 0.5 * velocity
    np.testing.assert_array_equal(weights(folder), np.float32(w))  # as the model is saved


def test_only_known_nodes_get_in_and_only_to_the_fleet_api(pair, tmp_path):
    stranger = shutil.copytree(pair.nodes["node-1"], tmp_path / "stranger")
    (stranger / "keys" / "private.key").write_bytes(node_identity().private)
    pair.start_node("stranger", stranger)
    until(lambda: "Failed to initialize the connection" in pair.log("stranger"))
    pair.kill("stranger")
    trusted = ssl.create_default_context(cafile=pair.server / "keys" / "server.crt")
    with httpx.Client(verify=trusted, trust_env=False, timeout=PATIENCE) as client:

        def status(port, path):
            headers = {"content-type": "application/protobuf"}
            return client.post(f"https://127.0.0.1:{port}{path}", headers=headers).status_code

        assert status(pair.superlink_port, "/v1/control/list-runs") == 200
        assert status(pair.port, "/v1/control/list-runs") == 404
        assert status(pair.port, "/v1/control/start-run") == 404
        assert status(pair.port, "/v1/fleet/pull-messages") == 401
        before = pair.log("server")
        assert status(pair.port, "/v1/fleet/none") == 404  # as the container's health check asks
        assert pair.log("server") == before


def test_a_node_keeps_to_its_terms_and_its_own_entropy_and_sends_only_sums(tmp_path):
    seeded = {"rounds": 2, "seed": 1, "clients.batch": 8, "deployment.transport": "messages"}
    with Federation(tmp_path, CLINICS, seeded, nodes=1) as site:
        tries = {
            "less-noise": {"privacy.epsilon": 2.2},
            "central": {"privacy.trust": "central"},
            "no-privacy": {"privacy": None},
            "noise-1": {},
            "noise-2": {},
            "open-batches-1": {"privacy": None},
            "open-batches-2": {"privacy": None},
        }
        (site.server / "tries").mkdir()
        for name, settings in tries.items():
            (site.server / f"tries/{name}.toml").write_text(site.scenario(settings | {"seed": 1}))
        shutil.copy(HERE / "demanding_app.py", site.server / "app/server/app.py")
        site.start_server()
        site.start_nodes()
        site.run()
        refusals, heard = json.loads(site.outcome()[1])
    assert {name: re.findall(r"terms\.(\w+)", text) for name, text in refusals.items()} == {
        "less-noise": ["min_noise_multiplier"],
        "central": ["central_noise"],
        "no-privacy": ["no_privacy"],
    }
    assert heard == ["first", "stop", "sum"]
    for drawn in ("noise", "open-batches"):
        first, second = (weights(site.server / f"runs/{drawn}-{n}") for n in (1, 2))
        assert (first != second).all()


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

        for name in site.nodes:
            site.stop(name)
        site.start_nodes()
        site.ask()
        status, message = site.outcome()
        assert status == 2
        assert "raise terms.epsilon in its node.toml" in message
        assert [charged(node) for node in site.nodes.values()] == paid
        assert "Traceback" not in site.log("server") + site.log("run")


def uninvited(port):
    """How the stream answers a node that has no token."""
    certificate = ssl.get_server_certificate(("127.0.0.1", port)).encode()
    options = [("grpc.ssl_target_name_override", frames.CERTIFIED_NAME)]
    credentials = grpc.ssl_channel_credentials(certificate)
    with grpc.secure_channel(f"127.0.0.1:{port}", credentials, options) as channel:
        call = channel.stream_stream(f"/{frames.SERVICE}/{frames.METHOD}")
        return call(iter(()), timeout=PATIENCE).code()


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
        assert uninvited(site.stream_port) == grpc.StatusCode.UNAUTHENTICATED
        site.start_nodes("client-2")
        takes_part("client-2")

        site.signal("client-1", signal.SIGSTOP)
        takes_part("client-0")
        site.signal("client-1", signal.SIGCONT)
        takes_part("client-1")

        site.kill("client-2")
        takes_part("client-0")
        client_app = family(site.processes["client-1"].pid)[-1]
        assert b"flwr-clientapp" in Path(f"/proc/{client_app}/cmdline").read_bytes()
        os.kill(client_app, signal.SIGKILL)  # Its SuperNode lives, and Flower says nothing.
        site.start_nodes("client-2")
        takes_part("client-2")
        takes_part("client-1")

        for name in ("client-1", "client-2"):
            site.stop(name)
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

"""`--engine ray`, alone and on a cluster of two Ray nodes on loopback."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from federation import PATIENCE, free_ports, kill_family, until, weights
from in_process import EXACT

import fedgd
from fedgd.scenario.files import to_toml

pytestmark = [pytest.mark.slow, pytest.mark.loopback]

RAY = Path(sys.executable).with_name("ray")
ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "RAY_USAGE_STATS_ENABLED": "0"}
NODES_USED = """
import ray
ray.init()
print(len({actor["Address"]["NodeID"] for actor in ray._private.state.actors().values()}))
"""


def run_on_ray(tmp_path, scenario, **environment):
    """Through the command, whose standard output must stay strict JSON."""
    (tmp_path / "scenario.toml").write_text(to_toml(fedgd.load_scenario(scenario)))
    command = [sys.executable, "-m", "fedgd", "run", "scenario.toml", "--engine", "ray", "--json"]
    env = {k: v for k, v in os.environ.items() if k != "RAY_ADDRESS"} | environment
    done = subprocess.run(
        [*command, "--out", "ray"], cwd=tmp_path, env=env, capture_output=True, timeout=2 * PATIENCE
    )
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


@contextlib.contextmanager
def cluster():
    """Two nodes of one core each. Yields the head's address."""
    ports = free_ports()
    port = next(ports)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temp,
        contextlib.ExitStack() as up,
    ):

        def start(*options):
            common = ["--block", "--num-cpus=1", "--object-store-memory=200000000"]
            # Ray takes 127.0.0.1 to mean the machine's outward address, but leaves this one be.
            command = [RAY, "start", *common, "--node-ip-address=127.0.0.2", *options]
            with (log := Path(temp, f"{next(ports)}.log")).open("wb") as output:
                node = subprocess.Popen(command, stdout=output, env=os.environ | ON_LOOPBACK)
            up.callback(kill_family, node)
            until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None)
            assert node.poll() is None

        start("--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={temp}")
        start(f"--address=127.0.0.2:{port}")
        yield f"127.0.0.2:{port}"


def test_a_cluster_of_two_nodes_gives_the_simulations_weights(tmp_path):
    local = fedgd.run(EXACT, out=tmp_path / "local").folder
    with cluster() as address:
        run_on_ray(tmp_path, EXACT, RAY_ADDRESS=address)
        env = os.environ | {"RAY_ADDRESS": address}
        used = subprocess.check_output(
            [sys.executable, "-c", NODES_USED], env=env, timeout=PATIENCE
        )
    assert int(used) == 2
    np.testing.assert_allclose(weights(tmp_path / "ray"), weights(local), rtol=1e-10)


@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_a_network_on_ray_gives_the_simulations_weights(tmp_path, model):
    scenario = EXACT | {"seed": 0, "data": {"source": "digits"}, "model": {"name": model}}
    run_on_ray(tmp_path, scenario)
    local = fedgd.run(scenario, out=tmp_path / "local").folder
    np.testing.assert_allclose(weights(tmp_path / "ray"), weights(local), atol=1e-5)


def test_blocks_on_ray_add_as_much_noise_as_one_block(tmp_path):
    noisy = EXACT | {
        "rounds": 100,
        "seed": 0,
        "clients": {"count": 8, "per_round": 4, "batch": 10},
        "noise": {"scale": 10.0},
    }
    measured = run_on_ray(tmp_path, noisy)["second_moment"]["measured"]
    assert measured == pytest.approx(
        fedgd.run(noisy).summary["second_moment"]["measured"], rel=0.05
    )

"""The compose files in real containers. BASE_IMAGE, and a folder in WHEELS, build them offline."""

import contextlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from federation import PATIENCE, summary, until
from in_process import CLINICS, edit

import fedgd

pytestmark = [pytest.mark.slow, pytest.mark.containers]

ROOT = Path(__file__).parents[2]
COUNT_RELEASES = """
import sqlite3
rows = sqlite3.connect("/node/ledger/ledger.sqlite").execute("SELECT counts FROM releases")
print(sum(int.from_bytes(counts, "little") for (counts,) in rows))
"""


def docker(*words, check=True, **options):
    done = subprocess.run(
        ["docker", *words], capture_output=True, text=True, timeout=4 * PATIENCE, **options
    )
    assert not (check and done.returncode), (done.stdout + done.stderr)[-4000:]
    return done


@contextlib.contextmanager
def project(folder, build_context, **environment):
    """Yields `docker compose` in that folder."""
    if "WHEELS" in os.environ:
        shutil.copytree(os.environ["WHEELS"], build_context / "wheels")
    env = os.environ | {"COMPOSE_PROJECT_NAME": f"fedgd-test-{folder.name}"} | environment
    if os.getuid():
        env["FEDGD_USER"] = f"{os.getuid()}:{os.getgid()}"

    def compose(*words, check=True):
        return docker("compose", *words, check=check, cwd=folder, env=env)

    try:
        yield compose
    finally:
        print(compose("logs", "--tail=40", check=False).stdout)
        compose("down", "--timeout=1", "--remove-orphans")
        shutil.rmtree(build_context / "wheels", ignore_errors=True)


def inspect(compose, service):
    return json.loads(docker("inspect", compose("ps", "-aq", service).stdout.strip()).stdout)[0]


def test_a_fresh_checkout_runs_the_demo_twice_and_no_node_can_start_a_run(tmp_path):
    checkout, runs = tmp_path / "checkout", tmp_path / "checkout/deployment/server/runs"
    checkout.mkdir()
    for name in (
        "docker-compose.yml",
        ".dockerignore",
        "pyproject.toml",
        "constraints.txt",
        "README.md",
    ):
        shutil.copy(ROOT / name, checkout)
    for name in ("fedgd", "scenarios", "server", "clients"):
        shutil.copytree(ROOT / name, checkout / name, symlinks=True)
    user = (os.getuid(), os.getgid()) if os.getuid() else (1234, 5678)
    with project(checkout, checkout, FEDGD_USER=f"{user[0]}:{user[1]}") as compose:
        compose("up", "--build", "--detach")
        assert docker("wait", inspect(compose, "run")["Id"]).stdout.strip() == "0"
        again = compose("run", "--rm", "run")
        assert "Round 300 of 300" in again.stderr
        assert "test accuracy" in again.stdout
        reports = list(runs.glob("*/report.html"))
        assert len(reports) == 2
        for found in (summary(report.parent) for report in reports):
            assert found["clients"]["rounds_taken"] == [300] * 4
            assert found["privacy"]["epsilon"] == pytest.approx(3, rel=0.003)
        written = [path.stat() for path in (checkout / "deployment").rglob("*")]
        assert {(file.st_uid, file.st_gid) for file in written} == {user}
        for service in compose("config", "--services").stdout.split():
            as_root = inspect(compose, service)["Config"]["User"] != f"{user[0]}:{user[1]}"
            assert as_root == (service == "hand-over")

        for service in ("server", "client-2"):
            until(lambda s=service: inspect(compose, s)["State"]["Health"]["Status"] == "healthy")
            assert (
                inspect(compose, service)["HostConfig"]["RestartPolicy"]["Name"] == "unless-stopped"
            )
        sources = [
            m["Source"] for m in inspect(compose, "client-2")["Mounts"] if m["Type"] == "bind"
        ]
        assert sources
        assert all("/deployment/nodes/client-2" in source for source in sources)

        for port, refusal in ((9092, "Not Found|404"), (8000, "refused|unavailable")):
            link = f'address = "server:{port}"\nroot-certificates = "/node/keys/server.crt"'
            script = (
                f"mkdir -p /tmp/try && printf '[superlink.it]\n{link}' >/tmp/try/config.toml && "
                "FLWR_HOME=/tmp/try flwr run /node/app it"
            )
            tried = compose("exec", "client-2", "sh", "-c", script, check=False)
            assert tried.returncode
            assert re.search(refusal, tried.stdout + tried.stderr)
        known = compose("exec", "server", "flwr", "ls", "--format", "json").stdout
        assert len(json.loads(known)["runs"]) == 2


def test_a_deployed_project_outlasts_a_cut_network_and_a_restarted_server(tmp_path):
    root = tmp_path / "deployed"
    fedgd.deploy(CLINICS, root, {"rounds": 1_000_000, "deployment.timeout": 5.0})
    with project(root, root / "server/app") as compose:

        def takes_part(node):
            def count():
                return int(
                    compose("exec", node, "python", "-c", COUNT_RELEASES, check=False).stdout or 0
                )

            before = count()
            until(lambda: count() > before + 20)

        compose("up", "--build", "--detach")
        takes_part("client-1")
        node = inspect(compose, "client-1")
        (network,) = node["NetworkSettings"]["Networks"]
        docker("network", "disconnect", network, node["Id"])
        until(lambda: "Node client-1 is gone" in compose("logs", "server").stdout)
        takes_part("client-0")
        docker("network", "connect", network, node["Id"])
        takes_part("client-1")

        docker("restart", inspect(compose, "server")["Id"])
        until(lambda: compose("logs", "server").stdout.count("waiting for the nodes") == 2)
        takes_part("client-1")
        assert compose("logs", "server").stdout.count("from round 1:") == 1
        assert len(list(root.glob("server/runs/*/scenario.toml"))) == 1


def test_folders_that_are_moved_apart_find_each_other_and_a_refusal_is_the_exit_status(tmp_path):
    nodes = fedgd.deploy(CLINICS, tmp_path / "written", nodes=1)
    server = (tmp_path / "written/server").rename(tmp_path / "here")
    node = nodes["node-1"].rename(tmp_path / "there")
    edit(node / "node.toml", "budget_per_run = true", "budget_per_run = false")
    with project(server, server / "app") as here:
        here("up", "--build", "--detach", "server")
        (network,) = inspect(here, "server")["NetworkSettings"]["Networks"].values()
        with project(node, node / "app", SERVER_IP=network["Gateway"]) as there:
            there("up", "--build", "--detach")
            here("run", "--build", "--rm", "run")
            refused = here("run", "--rm", "run", check=False)
    assert refused.returncode == 2
    assert "Node node-1 refuses the run: its budget is ε = 2" in refused.stderr

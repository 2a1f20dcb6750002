import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from fedgd import cli
from fedgd.gradient.perturbations import Gaussian

WATCHED = """
import json, runpy, sys
contacts = []
sys.addaudithook(lambda event, args: event in ("socket.connect", "socket.getaddrinfo") and contacts.append(event))
try:
    runpy.run_module("fedgd", run_name="__main__")
finally:
    print(json.dumps({"modules": sorted(sys.modules), "contacts": contacts}), file=sys.stderr)
"""  # noqa: E501


def watched(*arguments, cwd=None):
    done = subprocess.run(
        [sys.executable, "-c", WATCHED, *arguments], capture_output=True, text=True, cwd=cwd
    )
    return done, json.loads(done.stderr)


@pytest.fixture
def fedgd(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli.gc, "freeze", lambda: None)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["fedgd", *arguments])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, *capsys.readouterr()

    return call


def test_help_imports_nothing_heavy():
    done, seen = watched("--help")
    assert all(verb in done.stdout for verb in ("run", "plan", "report", "list", "audit"))
    assert not {"torch", "flwr", "numpy"} & set(seen["modules"])


def test_help_describes_the_arguments_and_there_is_a_version(fedgd):
    status, out, _ = fedgd("predict", "--help")
    assert (status, "FOLDER is a run's" in out, "\\[" in out) == (0, True, False)
    assert fedgd("--version")[:2] == (0, f"fedgd {version('fedgd')}\n")


def test_the_default_run_is_quiet_offline_and_light(tmp_path):
    done, seen = watched("run", cwd=tmp_path)
    assert done.returncode == 0
    assert "Guarantee   holds" in done.stdout
    assert seen["contacts"] == []
    assert not {"opacus", "ray", "sklearn", "dp_accounting", "pandas"} & set(seen["modules"])
    assert (tmp_path / done.stdout.split("Report: ")[1].strip()).is_file()


def test_the_plan_is_the_part_of_the_summary_that_is_known_beforehand(fedgd):
    def strictly(text):
        return json.loads(text, parse_constant=pytest.fail)

    planned = strictly(fedgd("plan", "--json", "--set", "rounds=20")[1])
    status, out, err = fedgd("run", "--json", "--set", "rounds=20", "--out", "run")
    summary = strictly(out)
    assert (status, err) == (0, "")
    assert summary == json.loads(Path("run/summary.json").read_text(encoding="utf-8"))
    for table in ("second_moment", "guarantee", "privacy", "clients", "server", "constants"):
        assert {k: v for k, v in planned[table].items() if v is not None}.items() <= summary[
            table
        ].items()
    assert planned["guarantee"]["measured"] is None
    assert summary["seconds_per_round"] > 0


def test_exit_statuses(fedgd, monkeypatch):
    status, out, err = fedgd("run", "--set", "privacy.epsilom=1")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert not Path("runs").exists()
    assert fedgd("run", "--set", "privacy.noise_multiplier=0.1")[0] == 2
    assert fedgd("report", "nowhere")[0] == 2
    status, _, err = fedgd(
        "run", "exact-convex", "--set", "server.step=9", "--set", "server.radius=inf"
    )
    assert status == 1
    assert "diverged in round" in err
    monkeypatch.setattr(Gaussian, "energy", lambda self, size: 0)
    status, out, _ = fedgd("run", "noisy-convex", "--set", "rounds=5", "--set", "noise.scale=5")
    assert status == 1
    assert "violated" in out


def test_list_plan_and_audit_speak(fedgd):
    assert "noisy-convex" in fedgd("list")[1]
    assert "L² = " in fedgd("plan", "compression")[1]
    status, out, _ = fedgd("audit", "--set", "rounds=2", "--set", "seed=0")
    assert status == 0
    assert "against a claim of 3" in out


def test_output_survives_a_legacy_code_page():
    command, legacy = [sys.executable, "-m", "fedgd", "list"], {"PYTHONIOENCODING": "cp1252"}
    assert "ε = 3" in subprocess.check_output(command, env=os.environ | legacy).decode()


@pytest.mark.slow
def test_a_run_that_loads_torchs_compiler_ends_without_a_report_of_leaks(tmp_path):
    changes = ["--set", "rounds=2", "--set", "privacy.backend=opacus"]
    command = [sys.executable, "-m", "fedgd", "run", "private-network", *changes]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")

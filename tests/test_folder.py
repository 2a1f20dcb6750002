"""The run folder: what it holds, and that nothing in it is lost."""

import csv
import errno
import gc
import json
import logging
import os
import random
import signal
import subprocess
import sys
import time
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch

import fedgd
from fedgd import folder, training
from fedgd.errors import Interrupted
from fedgd.node.block import Block

SCENARIO = {
    "data": {"source": "wine"},
    "clients": {"per_round": 5, "batch": 4, "dropout": 0.1},
    "noise": {"kind": "laplace"},
    "model": {"l2": 0.1},
    "rounds": 30,
    "repeats": 3,
    "seed": 5,
}
PRIVATE = {"data": {"source": "wine"}, "privacy": {"epsilon": 1.0}, "rounds": 30, "repeats": 1}
FILES = {
    "summary.json",
    "rounds.csv",
    "scenario.toml",
    "model.safetensors",
    "report.html",
    "coding.json",
}


def contents(path):
    """Everything but the times."""
    with (path / "rounds.csv").open(encoding="utf-8") as file:
        rows = [row | {"seconds": ""} for row in csv.DictReader(file)]
    summary = folder.read_summary(path) | {"seconds_per_round": None}
    return (
        rows,
        summary,
        (path / "model.safetensors").read_bytes(),
        (path / "report.html").read_bytes(),
    )


class CrashError(Exception):
    pass


def at(round, action):
    return lambda now: action() if now.round == round else None


def crash():
    raise CrashError


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    path = tmp_path_factory.mktemp("whole")
    fedgd.run(SCENARIO, out=path)
    return path


def test_the_saved_scenario_repeats_even_an_unseeded_run(tmp_path):
    result = fedgd.run(SCENARIO, {"seed": None}, out=tmp_path / "a")
    fedgd.run(tmp_path / "a/scenario.toml", out=tmp_path / "b")
    assert {path.name for path in (tmp_path / "a").iterdir()} == FILES
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert json.loads((tmp_path / "a/summary.json").read_text(encoding="utf-8")) == result.summary
    saved = safetensors.torch.load_file(tmp_path / "a/model.safetensors")
    assert torch.equal(saved["weight"], result.model.weight)
    assert fedgd.run(SCENARIO).summary["final"] != result.summary["final"]


def test_the_report_can_be_made_again_from_the_folder(whole):
    before = (whole / "report.html").read_bytes()
    (whole / "report.html").unlink()
    assert fedgd.report(whole).read_bytes() == before


def test_a_folder_is_never_overwritten_or_shared(whole, tmp_path):
    before = contents(whole)
    with pytest.raises(fedgd.InputError, match="already has files"):
        fedgd.run(SCENARIO, out=whole)
    assert fedgd.run(SCENARIO, out=whole, resume=True).summary["rounds"] == 30
    assert contents(whole) == before

    def intrude():
        with pytest.raises(fedgd.InputError, match="another run"):
            fedgd.run(SCENARIO, out=tmp_path, resume=True)
        crash()

    with pytest.raises(CrashError):
        fedgd.run(SCENARIO, out=tmp_path, on_round=at(2, intrude))


def test_ctrl_c_leaves_a_report_and_the_run_resumes_to_the_same_bytes(whole, tmp_path):
    with pytest.raises(Interrupted):
        fedgd.run(
            SCENARIO, out=tmp_path, on_round=at(13, lambda: signal.raise_signal(signal.SIGINT))
        )
    summary = folder.read_summary(tmp_path)
    assert (summary["rounds"], summary["guarantee"]["verdict"]) == (13, "inconclusive")
    assert "Ctrl-C" in (tmp_path / "report.html").read_text(encoding="utf-8")
    fedgd.run(out=tmp_path, resume=True)
    assert contents(tmp_path) == contents(whole)


def test_momentum_survives_a_resume(tmp_path):
    momentum = {"server.optimizer": "adam"}
    with pytest.raises(Interrupted):
        fedgd.run(
            SCENARIO,
            momentum,
            out=tmp_path,
            on_round=at(7, lambda: signal.raise_signal(signal.SIGINT)),
        )
    resumed = fedgd.run(SCENARIO, momentum, out=tmp_path, resume=True)
    assert resumed.summary["final"] == fedgd.run(SCENARIO, momentum).summary["final"]


@pytest.mark.parametrize("writes", [0, 1, 2, 4, 7])
def test_a_full_disk_at_any_write_loses_nothing(writes, whole, tmp_path, monkeypatch):
    remaining = iter(range(writes))

    def fsync(descriptor):
        if next(remaining, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(fedgd.FedgdError, match="No space left"):
            fedgd.run(SCENARIO, out=tmp_path)
    fedgd.run(SCENARIO, out=tmp_path, resume=True)
    assert contents(tmp_path) == contents(whole)


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bytes(tmp_path):
    def command(out):
        return [
            sys.executable,
            "-m",
            "fedgd",
            "run",
            "non-iid",
            "--set",
            "rounds=4000",
            "--resume",
            "--out",
            out,
        ]

    subprocess.run(command(tmp_path / "whole"), check=True, capture_output=True)
    checkpoint = tmp_path / "killed" / folder.CHECKPOINT
    for delay in (0, 1.3, 0.4):
        with subprocess.Popen(command(tmp_path / "killed"), stdout=subprocess.DEVNULL) as process:
            seen = checkpoint.exists() and checkpoint.stat().st_mtime_ns
            while process.poll() is None and seen == (
                checkpoint.exists() and checkpoint.stat().st_mtime_ns
            ):
                time.sleep(0.01)
            time.sleep(delay)
            process.kill()
    subprocess.run(command(tmp_path / "killed"), check=True, capture_output=True)
    assert contents(tmp_path / "killed") == contents(tmp_path / "whole")


@pytest.mark.parametrize("sampling", [{}, {"clients.per_round": 4}])
def test_an_unseeded_private_run_pays_for_every_round_that_it_released(
    sampling, tmp_path, monkeypatch
):
    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 1000)
    answered, answer, crashed = np.zeros(10, int), Block.answer, []

    def counted(self, round, w, members):
        if round > 0:  # the observer's draws are not releases
            answered[slice(None) if members is None else members[members >= 0]] += 1
        total = answer(self, round, w, members)
        if round >= 12 and not crashed:  # a round that samples no one never gets here
            crashed.append(round)
            crash()
        return total

    monkeypatch.setattr(Block, "answer", counted)
    with pytest.raises(CrashError):
        fedgd.run(PRIVATE, sampling, out=tmp_path)
    summary = fedgd.run(PRIVATE, sampling, out=tmp_path, resume=True).summary
    assert summary["clients"]["rounds_taken"] == answered.tolist()
    assert summary["privacy"]["epsilon"] <= 1
    assert f"{crashed[0]} rounds were paid for and lost" in summary["guarantee"]["reason"]


def test_a_changed_scenario_or_changed_data_is_refused_by_name(tmp_path):
    rows = tmp_path / "rows.csv"
    rows.write_text("x,y\n" + "".join(f"{i},{i % 2}\n" for i in range(40)))
    scenario = {"data": {"source": str(rows), "target": "y"}, "rounds": 5}
    with pytest.raises(CrashError):
        fedgd.run(scenario, out=tmp_path / "run", on_round=at(2, crash))
    with pytest.raises(fedgd.InputError, match=r"model\.l2 was 0\.0 and is now 0\.5"):
        fedgd.run(scenario, {"model.l2": 0.5}, out=tmp_path / "run", resume=True)
    rows.write_text(rows.read_text().replace("\n7,1", "\n7,0"))
    with pytest.raises(fedgd.InputError, match=r"rows\.csv have changed"):
        fedgd.run(scenario, out=tmp_path / "run", resume=True)


def test_a_folder_of_a_later_format_is_refused(tmp_path):
    (tmp_path / "summary.json").write_text('{"format": 99}')
    with pytest.raises(fedgd.InputError, match="format 99"):
        fedgd.report(tmp_path)


def test_runs_leave_no_state_and_no_memory_behind(tmp_path, monkeypatch):
    import matplotlib

    def state():
        generators = (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        )
        logs = [
            (log.level, [*log.handlers]) for log in (logging.getLogger(), logging.getLogger("flwr"))
        ]
        settings = (
            torch.get_num_threads(),
            torch.get_default_dtype(),
            np.geterr(),
            matplotlib.rcParams["font.size"],
        )
        return (
            generators,
            logs,
            settings,
            signal.getsignal(signal.SIGINT),
            matplotlib.rcParams["svg.fonttype"],
        )

    blocks, answer = weakref.WeakSet(), Block.answer
    monkeypatch.setattr(
        Block, "answer", lambda self, *args: blocks.add(self) or answer(self, *args)
    )
    before = state()
    result = fedgd.run(PRIVATE, {"clients.batch": 4}, out=tmp_path)
    gc.collect()
    assert state() == before
    assert result.summary["rounds"] == 30
    assert not blocks


def test_names_stay_text_in_a_self_contained_report(tmp_path):
    names = ["<script>alert(1)</script>", "=1+1"]
    rows = "".join(f"{names[i % 2]},{i},<b>{i % 3}$x$\n" for i in range(60))
    (tmp_path / "rows.csv").write_text("site,x,y\n" + rows)
    data = {"source": str(tmp_path / "rows.csv"), "target": "y", "client_column": "site"}
    fedgd.run({"data": data, "rounds": 3, "title": "<i>"}, out=tmp_path / "run")
    page = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page
    assert not any(markup in page for markup in ("<script", "<b>", "<i>", "http", "src="))


def test_a_new_model_never_stands_beside_an_earlier_smaller_epsilon(tmp_path):
    with pytest.raises(Interrupted):
        fedgd.run(PRIVATE, out=tmp_path, on_round=at(2, lambda: signal.raise_signal(signal.SIGINT)))
    (tmp_path / "report.html.part").mkdir()
    with pytest.raises(fedgd.FedgdError, match="cannot write"):
        fedgd.run(PRIVATE, out=tmp_path, resume=True)
    assert not (tmp_path / "summary.json").exists()
    (tmp_path / "report.html.part").rmdir()
    assert fedgd.run(PRIVATE, out=tmp_path, resume=True).summary["privacy"]["epsilon"] > 0.99


def test_a_run_that_is_refused_at_its_start_leaves_its_folder_free(tmp_path):
    with pytest.raises(fedgd.InputError, match="GPU"):
        fedgd.run(SCENARIO, {"device": "cuda:99"}, out=tmp_path)
    assert not [*tmp_path.iterdir()]


def test_an_edited_model_file_is_refused(tmp_path):
    code = tmp_path / "own.py"
    code.write_text(
        "from torch import nn\nbuild = lambda: nn.Sequential(nn.Linear(13, 3), nn.Tanh())\n"
    )
    settings = {"model.name": f"{code}:build", "server.step": 0.1}
    with pytest.raises(CrashError):
        fedgd.run(SCENARIO, settings, out=tmp_path / "run", on_round=at(1, crash))
    code.write_text(code.read_text().replace("Tanh", "ReLU"))
    with pytest.raises(fedgd.InputError, match="model's file has changed"):
        fedgd.run(SCENARIO, settings, out=tmp_path / "run", resume=True)

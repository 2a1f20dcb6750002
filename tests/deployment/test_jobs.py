"""Asking for a run, with a thread for the server."""

import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from federation import PATIENCE, until

from fedgd.deployment import jobs
from fedgd.deployment.folders import ServerFolder
from fedgd.deployment.jobs import Job, ask_for_run, pulsing
from fedgd.errors import FedgdError


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "PULSE_SECONDS", 0.01)
    (tmp_path / "runs").mkdir()
    return ServerFolder(tmp_path)


def test_the_programs_that_only_start_others_do_not_wait_for_torch():
    check = "import sys, fedgd.deployment.__main__; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_with_no_server_nothing_is_asked_for_though_one_was_up_before(server, monkeypatch):
    monkeypatch.setattr(jobs, "START_SECONDS", 0.1)
    server.pulse.touch()
    with pytest.raises(FedgdError, match="No server is up") as failure:
        ask_for_run(server, new=False)
    assert (failure.value.exit_status, Job.latest(server.runs)) == (1, None)


def test_a_run_whose_server_has_gone_is_left_for_the_next_one(server, monkeypatch):
    monkeypatch.setattr(jobs, "RESTART_SECONDS", 0.1)
    with ThreadPoolExecutor() as threads:
        with pulsing(server):
            asking = threads.submit(ask_for_run, server, new=False)
            until(lambda: Job.latest(server.runs))
        with pytest.raises(FedgdError, match="The server has gone"):
            asking.result(PATIENCE)
    assert Job.latest(server.runs).status is None


def test_a_new_run_is_refused_while_another_is_on(server):
    Job("first").save(server.runs)
    with pulsing(server), pytest.raises(FedgdError, match="first is still on"):
        ask_for_run(server, new=True)
    assert Job.latest(server.runs) == Job("first")


def test_a_resumed_run_shows_its_new_progress_and_its_outcome(server, caplog):
    caplog.set_level(logging.INFO)
    Job("first", 1, "Too few nodes.", resumable=True).save(server.runs)
    server.log("first").write_text("Round 1\n")
    with ThreadPoolExecutor() as threads, pulsing(server):
        asking = threads.submit(ask_for_run, server, new=False)
        until(lambda: Job.latest(server.runs) == Job("first"))
        with server.log("first").open("a") as log:
            log.write("Round 2\n")
        Job("first", 0, "Done.").save(server.runs)
        assert asking.result(PATIENCE) == Job("first", 0, "Done.")
    assert caplog.messages[1:] == ["Round 2"]

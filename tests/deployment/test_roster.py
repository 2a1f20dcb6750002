"""Nodes that come and go, and a server that stops and resumes."""

import numpy as np
import pytest
from federation import charged, summary, weights
from in_process import InProcess

from fedgd.errors import DivergenceError, FedgdError
from fedgd.node.block import Block

NO_NOISE = {"privacy": None}


def test_a_late_and_a_returning_node_take_part_and_the_report_says_what_was_lost(tmp_path):
    grid = InProcess(tmp_path)
    away = {"client-0": range(3), "client-2": range(5, 9)}
    grid.absent = lambda name: grid.round in away.get(name, ())
    result = grid.train()
    assert result.summary["clients"]["rounds_taken"] == [9, 12, 8]
    assert [charged(folder) for folder in grid.nodes.values()] == [9, 12, 8]
    assert "7 lost replies void" in result.summary["guarantee"]["reason"]
    report = (result.folder / "report.html").read_text()
    assert "Rounds 1 to 3: from client-0, no sum (the node was absent)" in report
    assert "Rounds 6 to 9: from client-2" in report


def test_with_too_few_nodes_a_run_stops_and_resumes_with_nothing_lost(tmp_path):
    unbroken = InProcess(tmp_path / "unbroken", settings=NO_NOISE).train()
    grid = InProcess(tmp_path / "broken", settings=NO_NOISE)
    grid.absent = lambda name: name != "client-0" and grid.round == 5
    with pytest.raises(FedgdError, match=r"Only 1 of 3 nodes.*needs 2.*client-1, client-2"):
        grid.train()
    assert summary(grid.server.runs / "first")["rounds"] == 5
    grid.absent = lambda name: False
    resumed = grid.train()
    assert resumed.summary["faults"] == []
    np.testing.assert_array_equal(
        resumed.columns["second_moment"], unbroken.columns["second_moment"]
    )


def test_nodes_that_are_there_and_fail_do_not_run_the_rounds_down(tmp_path):
    grid = InProcess(tmp_path, settings=NO_NOISE)
    grid.tamper = lambda request: request.content.pop(f"round {grid.round}", None)
    with pytest.raises(FedgdError, match="3 rounds in a row"):
        grid.train()
    assert "it raised KeyError" in summary(grid.server.runs / "first")["faults"][0]["reason"]


def test_after_a_crash_no_round_is_asked_for_twice_and_no_epsilon_is_forgotten(tmp_path):
    def crash(request):
        if grid.round == 7 and request.metadata.dst_node_id == 101:
            raise SystemExit

    grid = InProcess(tmp_path)
    grid.tamper = crash
    with pytest.raises(SystemExit):
        grid.train()
    grid.tamper = lambda request: None
    grid.restart_nodes()
    result = grid.train()
    assert [charged(folder) for folder in grid.nodes.values()] == [12, 11, 11]
    assert result.summary["privacy"]["epsilon"] == pytest.approx(2, rel=0.003)
    assert np.isnan(result.columns["second_moment"][6])


def test_the_summary_has_what_a_deployment_can_know_and_no_more(tmp_path):
    found = InProcess(tmp_path, settings={"seed": 1, "repeats": 10}).train().summary
    assert (found["seed"], found["repeats"], found["privacy"]["simulated"]) == (None, 1, False)
    assert min(found["second_moment"]["measured"], found["second_moment"]["bound"]) > 0
    assert found["guarantee"]["bound"] > 0
    assert 0 < found["final"]["test_accuracy"] <= 1
    unknown = found["final"]["objective"], found["optimum"]["objective"], found["clipping"]
    assert (*unknown, found["guarantee"]["measured"]) == (None,) * 4
    assert found["guarantee"]["verdict"] == "not applicable"


def test_lost_replies_do_not_show_a_secret_cohort(tmp_path, caplog):
    secret = {"privacy.unit": "client", "privacy.trust": "central", "clients.per_round": 2}
    grid = InProcess(tmp_path, settings=secret | {"rounds": 40})
    grid.absent = lambda name: name == "client-0"
    result = grid.train()
    assert result.summary["faults"] == []
    assert "some lost replies void" in result.summary["guarantee"]["reason"]
    assert ", node client-0" not in caplog.text
    assert "from client-0" not in (result.folder / "report.html").read_text()


def test_a_resumed_run_keeps_no_report_that_understates_its_epsilon(tmp_path, caplog):
    def crash(request):
        if grid.round == 8:
            raise SystemExit

    grid = InProcess(tmp_path)
    grid.absent = lambda name: grid.round == 5 or (name, grid.round) == ("client-1", 2)
    with pytest.raises(FedgdError, match="Only 0"):
        grid.train()
    assert "Round 3, node client-1: no sum" in caplog.text
    grid.absent, grid.tamper = lambda name: False, crash
    with pytest.raises(SystemExit):
        grid.train()
    assert not {"summary.json", "report.html"} & {p.name for p in grid.server.runs.glob("*/*")}


def test_a_huge_reply_leaves_a_checkpoint_that_the_run_goes_on_from(tmp_path, monkeypatch):
    def false(block, *request):
        return answer(block, *request).astype(float) + 1e150 * (grid.round == 5)

    grid = InProcess(tmp_path, settings={"server.radius": float("inf"), "server.step": 1e10})
    answer = Block.answer
    with monkeypatch.context() as patch:
        patch.setattr(Block, "answer", false)
        with pytest.raises(DivergenceError):
            grid.train()
    assert (grid.server.runs / "first" / "checkpoint.safetensors").exists()
    result = grid.train()
    assert [charged(folder) for folder in grid.nodes.values()] == [12] * 3
    assert result.summary["privacy"]["epsilon"] == pytest.approx(2, rel=0.003)
    assert np.abs(weights(result.folder)).max() < 1e20

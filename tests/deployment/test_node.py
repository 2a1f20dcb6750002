"""What a node refuses, what it lets out, and what its ledger remembers."""

import re
import shutil
import sqlite3

import numpy as np
import pytest
from federation import charged
from flwr.app import ArrayRecord
from in_process import InProcess, edit
from scipy.stats import norm

from fedgd.deployment.folders import Terms
from fedgd.deployment.ledger import Ledger
from fedgd.errors import BudgetError, InputError
from fedgd.node.block import Block
from fedgd.privacy.accounting import Release
from fedgd.rounds import wire


@pytest.fixture
def clinics(tmp_path):
    """Three nodes whose budget, ε = 2, is for all runs together."""
    grid = InProcess(tmp_path)
    for folder in grid.nodes.values():
        edit(folder / "node.toml", "budget_per_run = true", "budget_per_run = false")
    return grid


def sums(grid):
    replies = (r for r in grid.replies if r.has_content() and r.content.array_records)
    return np.array([wire.read_train_reply(reply)[1][0] for reply in replies])


def test_a_budget_pays_for_one_run_across_restarts_until_its_owner_raises_it(clinics):
    assert clinics.train().summary["privacy"]["epsilon"] == pytest.approx(2, rel=0.003)
    clinics.restart_nodes()
    with pytest.raises(
        BudgetError, match=r"client-0 refuses.*shows (2|1\.99\d) spent.*terms.epsil"
    ):
        clinics.train("second")
    assert [charged(folder) for folder in clinics.nodes.values()] == [12] * 3
    for folder in clinics.nodes.values():
        edit(folder / "node.toml", "epsilon = 2.0", "epsilon = 3.0")  # twice 2 composes to 2.95
    clinics.train("third")
    assert [charged(folder) for folder in clinics.nodes.values()] == [24] * 3


def test_a_run_on_public_data_can_be_repeated(tmp_path):
    grid = InProcess(tmp_path)
    assert [grid.train(name).summary["rounds"] for name in ("first", "second")] == [12, 12]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("epsilon = 2.0", "epsilon = 2.1", "terms.min_noise_multiplier"),
        ("rounds = 12", "rounds = 11", "terms.min_noise_multiplier"),
        ("epsilon = 2.0", "epsilon = inf", "terms.no_privacy"),
        ('trust = "local"', 'trust = "central"', "terms.central_noise"),
        ('unit = "record"', 'unit = "client"', "terms.unit"),
    ],
)
def test_a_run_outside_the_terms_is_refused_before_anything_is_sent(clinics, old, new, reason):
    edit(clinics.server.scenario, old, new)
    with pytest.raises(BudgetError, match=reason):
        clinics.train()
    assert not len(sums(clinics))


def test_more_rounds_at_the_same_noise_are_refused_before_anything_is_sent(clinics):
    edit(clinics.server.scenario, "epsilon = 2.0", "noise_multiplier = 7.0")
    edit(clinics.server.scenario, "rounds = 12", "rounds = 24")
    with pytest.raises(BudgetError, match="its budget is ε = 2 "):
        clinics.train()
    assert not len(sums(clinics))


def test_a_server_that_asks_for_a_round_again_gets_fresh_noise_and_pays(clinics):
    def same_request(request):
        for name in request.content.array_records:
            del request.content[name]
            request.content["round 1"] = ArrayRecord({"w": wire.pack(np.zeros((1, 31)))})
            requests.append(request)

    requests, clinics.tamper = [], same_request
    clinics.train()
    assert len(np.unique(sums(clinics), axis=0)) == 36
    (reply,) = clinics.send_and_receive(requests[:1])
    assert reply.error.code == wire.REFUSED
    assert charged(clinics.nodes["client-0"]) == 12


@pytest.mark.parametrize(
    "settings",
    [{}, {"privacy": None, "clients.batch": 8}],
    ids=["noise", "batches"],
)
def test_a_seed_does_not_fix_a_nodes_draws(tmp_path, settings):
    def seeded(request):
        run = request.content["run"]
        run["scenario"] = "seed = 1\n" + run["scenario"].replace("seed = 1\n", "")

    grid = InProcess(tmp_path, settings={"rounds": 1, **settings})
    grid.tamper = seeded
    for name in ("first", "second"):
        grid.train(name)
    assert len(np.unique(sums(grid), axis=0)) == 6


def test_a_reply_holds_one_vector_with_the_promised_noise_and_nothing_else(tmp_path):
    grid = InProcess(tmp_path, settings={"rounds": 100, "server.step": 1e-12})
    summary = grid.train().summary
    shapes = {tuple((k, *record) for k, record in sorted(r.content.items())) for r in grid.replies}
    assert shapes == {
        (("config", "first", "stop"),),
        *(((f"round {t}", "sum"),) for t in range(1, 101)),
    }
    privacy, rows = summary["privacy"], sum(summary["clients"]["sizes"])
    spread = sums(grid).reshape(100, 3, -1).std(axis=0, ddof=1).mean()
    # 9,300 draws put the estimate within 0.8% of the truth, give or take.
    assert spread == pytest.approx(privacy["noise_multiplier"] * privacy["clip"] / rows, rel=0.06)


def test_the_ledger_is_on_disk_before_the_answer_is_computed(clinics, monkeypatch):
    seen, answer = [], Block.answer

    def watched(block, *request):
        seen.append(charged(clinics.nodes[f"client-{block.clients.start}"]))
        return answer(block, *request)

    monkeypatch.setattr(Block, "answer", watched)
    clinics.train()
    assert seen == np.repeat(np.arange(1, 13), 3).tolist()


def test_a_node_with_a_damaged_ledger_sends_nothing(clinics):
    (clinics.nodes["client-1"] / "ledger" / "ledger.sqlite").write_bytes(b"not a ledger" * 100)
    with pytest.raises(BudgetError, match="client-1 refuses the run: its ledger cannot be used"):
        clinics.train()


@pytest.mark.parametrize("members", [[[0, 0]], [[0, 5]], [[0], [1]], [[-2]], [[0.0]]])
def test_a_cohort_that_repeats_a_client_or_names_a_foreign_one_is_refused(tmp_path, members):
    def tamper(request):
        for arrays in request.content.array_records.values():
            arrays["members"] = wire.pack(np.array(members))

    grid = InProcess(tmp_path, settings={"clients.count": 6}, nodes=2)
    grid.tamper = tamper
    with pytest.raises(BudgetError, match="node-1 refuses the run: the request's cohort"):
        grid.train()
    assert charged(grid.nodes["node-1"]) == 0


def test_in_a_block_each_client_pays_for_its_own_rounds(tmp_path):
    settings = {"clients.count": 6, "clients.per_round": 2, "clients.batch": 30}
    grid = InProcess(tmp_path, settings=settings, nodes=2)
    taken = grid.train().summary["clients"]["rounds_taken"]
    counts = []
    for folder in grid.nodes.values():
        rows = sqlite3.connect(folder / "ledger" / "ledger.sqlite").execute(
            "SELECT * FROM releases"
        )
        counts += sum(np.frombuffer(row[-1], "<i8") for row in rows).tolist()
    assert counts == taken


def test_a_secret_cohort_is_paid_for_in_full(tmp_path):
    settings = {"privacy.unit": "client", "privacy.trust": "central", "clients.per_round": 2}
    grid = InProcess(tmp_path, settings=settings)
    grid.train()
    assert [charged(folder) for folder in grid.nodes.values()] == [12] * 3


def test_a_node_that_plans_otherwise_than_the_server_refuses(clinics):
    facts = clinics.nodes["client-2"] / "facts.json"
    facts.write_text(re.sub(r'"row_norm": [\d.]+', '"row_norm": 2.0', facts.read_text()))
    with pytest.raises(BudgetError, match=r"client-2 refuses the run: its facts\.json"):
        clinics.train()


def gaussian_delta(epsilon, tau):
    return norm.cdf(tau / 2 - epsilon / tau) - np.exp(epsilon) * norm.cdf(-tau / 2 - epsilon / tau)


def test_runs_with_different_noise_compose_as_the_closed_form_says(tmp_path):
    path, terms = tmp_path / "ledger", Terms(epsilon=1.0, delta=1e-5)
    first = {Release("gaussian", 10.0): np.array([4])}
    Ledger(path, terms, "a", "a record", first).charge(1, first)
    fitting = max(n for n in range(99) if gaussian_delta(1, (4 / 100 + n / 400) ** 0.5) <= 1e-5)
    assert fitting == 12
    Ledger(path, terms, "b", "a record", {Release("gaussian", 20.0): np.array([fitting])})
    with pytest.raises(BudgetError):
        Ledger(path, terms, "b", "a record", {Release("gaussian", 20.0): np.array([fitting + 1])})


def test_two_runs_admitted_at_once_cannot_both_spend_the_budget(tmp_path):
    whole = {Release("gaussian", 10.0): np.array([7])}
    first, second = (
        Ledger(tmp_path / "ledger", Terms(epsilon=1.0), run, "a record", whole) for run in "ab"
    )
    first.charge(1, whole)
    with pytest.raises(BudgetError):
        second.charge(1, {Release("gaussian", 10.0): np.array([1])})


SECRET_COHORT = {"privacy.unit": "client", "privacy.trust": "central", "clients.per_round": 2}


def test_a_run_under_an_earlier_runs_name_pays_again(tmp_path):
    grid = InProcess(tmp_path, settings=SECRET_COHORT, nodes=1)
    edit(grid.nodes["node-1"] / "node.toml", "budget_per_run = true", "budget_per_run = false")
    shutil.rmtree(grid.train().folder)
    with pytest.raises(BudgetError, match="its budget"):
        grid.train()


@pytest.mark.parametrize("round", [3, 2, 8])
def test_a_run_that_is_paid_for_at_once_gets_each_round_once(tmp_path, round):
    whole = {Release("gaussian", 10.0): np.array([7])}
    Ledger(tmp_path / "ledger", Terms(epsilon=1.0), "a", "a client", whole).charge(3, None)
    restarted = Ledger(tmp_path / "ledger", Terms(epsilon=1.0), "a", "a client", whole)
    with pytest.raises(BudgetError, match=f"round {round} is answered already, or"):
        restarted.charge(round, None)
    restarted.charge(4, None)


@pytest.mark.parametrize("change", [('unit = "record"', 'unit = "client"'), None])
def test_a_ledger_does_not_add_up_runs_that_hide_different_things(clinics, change):
    for folder in clinics.nodes.values():
        edit(folder / "node.toml", "epsilon = 2.0", "epsilon = 99.0")
        edit(folder / "node.toml", "no_privacy = false", "no_privacy = true")
    if change:
        clinics.train()
        for path in (clinics.server.scenario, *(f / "node.toml" for f in clinics.nodes.values())):
            edit(path, *change)
    else:
        edit(clinics.server.scenario, "epsilon = 2.0", "epsilon = inf")
        clinics.train()
        edit(clinics.server.scenario, "epsilon = inf", "epsilon = 2.0")
    with pytest.raises(BudgetError, match="No ε covers both"):
        clinics.train("second")


def test_what_the_dealt_rows_depend_on_cannot_be_edited(clinics):
    edit(clinics.server.scenario, "count = 3", "count = 9")
    with pytest.raises(InputError, match=r"clients\.count was fixed"):
        clinics.train()

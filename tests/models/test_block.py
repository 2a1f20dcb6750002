"""A block's answer against a plain loop over clients, whatever the model and the chunks."""

import weakref
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from zoo import Custom

import fedgd
from fedgd import loops
from fedgd.gradient.cohorts import ABSENT
from fedgd.losses import Binary
from fedgd.models import dense, linear, products
from fedgd.models.copies import Moved
from fedgd.models.picked import Picked
from fedgd.node.block import Block
from fedgd.randomness import Randomness
from fedgd.rounds.stack import Stack
from fedgd.scenario.files import load_scenario
from fedgd.simulation import local_grid, prepare

SIZES, FEATURES, RUNS = (3, 17, 1, 8, 8, 5), 40, 3
MEMBERS = np.array([[1, 2, 5, ABSENT], [4, 0, 3, 1], [ABSENT, 2, ABSENT, ABSENT]])
MODELS = {"softmax": {"name": "softmax"}, "mlp": {"name": "mlp", "hidden": [50]}}
RECORD = {"noise_multiplier": 0.0, "clip": 0.9, "delta": 1e-4}
CLIENT = RECORD | {"unit": "client", "trust": "central"}
LOCAL = {"local_steps": 3, "local_step_size": 0.2}


def clients():
    rng = np.random.default_rng(0)
    return [(rng.uniform(-1, 1, (n, FEATURES)) / 3, (np.arange(n) + n) % 3) for n in SIZES]


def scenario(**tables):
    data = {"source": clients(), "scale": "none", "test_fraction": 0.0}
    data["categories"] = {"y": [0, 1, 2]}
    values = {"data": data, "repeats": RUNS, "rounds": 2, "server": {"step": 0.1, "radius": np.inf}}
    return load_scenario(values | tables)


def block_of(*scenarios, chunk_floats=None, seed=0):
    plans, federations = zip(*map(prepare, scenarios), strict=True)
    if chunk_floats:
        plans[0].model.chunk_floats = chunk_floats
    return Block(Stack(plans), federations[0].train, range(len(SIZES)), Randomness(seed))


def points(block):
    shape = (block.stack.runs, block.model.size)
    return block.model.start() + 0.1 * np.random.default_rng(1).standard_normal(shape)


def gradient(model, w, x, y):
    """Of the mean loss, by plain autograd."""
    module = model.module(w).double()
    F.cross_entropy(module(torch.from_numpy(x)), torch.from_numpy(y)).backward()
    for parameter in module.parameters():
        parameter.data = parameter.grad
    if model.name == "softmax":
        return torch.column_stack([module.weight, module.bias]).detach().numpy().ravel()
    return nn.utils.parameters_to_vector(module.parameters()).detach().numpy()


def clipped(vector, bound):
    return vector * min(1, bound / np.linalg.norm(vector))


def message(plan, w, x, y):
    estimator, terms = plan.estimator, plan.scenario.clients

    def mean(at):
        rows = (gradient(plan.model, at, x[j, None], y[j, None]) for j in range(len(y)))
        return sum(clipped(row, estimator.record_clip) for row in rows) / len(y)

    if not terms.trains_locally:
        return clipped(mean(w), estimator.message_clip)
    own = w
    for _ in range(terms.local_steps):
        pull = plan.scenario.model.l2 * own + terms.proximal * (own - w)
        own = own - terms.local_step_size * (mean(own) + pull)
    return clipped(w - own, estimator.message_clip)


def looped(block, w, members):
    total, rows = np.zeros_like(w), clients()
    for run, cohort in enumerate(members):
        plan = block.stack.plans[run // block.stack.first.repeats]
        for client in cohort[cohort != ABSENT]:
            share = plan.estimator.cohorts.weights[client]
            total[run] += share * message(plan, w[run], *rows[client])
    return total


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=0, atol=3e-5 * np.abs(want).max())


WAYS = {
    "plain": {},
    "record clip": {"privacy": RECORD},
    "client clip": {"privacy": CLIENT | {"clip": 0.3}},
    "opacus": {"privacy": RECORD | {"backend": "opacus"}},
    "opacus, client clip": {"privacy": CLIENT | {"clip": 0.3, "backend": "opacus"}},
    "fedavg": {"clients": LOCAL},
    "secret sample": {"privacy": CLIENT | {"clip": 0.3}, "clients": {"per_round": 3}},
    "secret sample, fedavg": {"privacy": CLIENT, "clients": LOCAL | {"per_round": 3}},
    "fedavg, record clip": {"clients": LOCAL, "privacy": RECORD},
    "fedprox, client clip": {
        "clients": LOCAL | {"proximal": 0.7},
        "privacy": CLIENT | {"clip": 0.2},
    },
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("model", MODELS)
def test_the_answer_is_the_loops(model, way):
    table = MODELS[model] | {"l2": 0.3 if "prox" in way else 0.0}
    made = scenario(model=table, **WAYS[way])
    block = block_of(made)
    w = points(block)
    want = looped(block, w, MEMBERS)
    for each in (block, block_of(made, chunk_floats=1500)):
        assert_close(each.answer(1, w, MEMBERS), want)
        everyone = np.tile(np.arange(len(SIZES)), (RUNS, 1))
        assert_close(each.answer(1, w, None), each.answer(1, w, everyone))
        assert not each.answer(1, w, np.full((RUNS, 1), ABSENT)).any()


@pytest.fixture
def in_place(monkeypatch):
    """Sends every product to the compiled loop, and lists the rows that it reads in place."""
    if not loops.can_take(torch.empty(0)):
        pytest.skip("torch's threads are not OpenMP's here")
    seen, operand = [], dense._operand

    def watched(x, outputs):
        seen.extend([x] if isinstance(x, Picked) else [])
        return operand(x, outputs)

    monkeypatch.setattr(dense, "_suits_the_loop", lambda like, *_: loops.can_take(like))
    monkeypatch.setattr(dense, "LONG_ROW", 0)
    monkeypatch.setattr(dense, "_operand", watched)
    monkeypatch.setattr("fedgd.models.linear.IN_PLACE", 0)
    monkeypatch.setattr("fedgd.planning.Plan.dtype", np.float32)  # Which noise would choose.
    monkeypatch.setattr("fedgd.node.hosted.Hosted.cheaper_in_place", lambda *_: False)
    with loops.skipping_zeros():
        yield seen


@pytest.mark.parametrize("way", [way for way in WAYS if "opacus" not in way])
@pytest.mark.parametrize("repeats", [1, RUNS])
@pytest.mark.parametrize(("model", "joined"), [("softmax", False), ("mlp", False), ("mlp", True)])
def test_rows_read_in_place_give_the_loops_answer(model, way, repeats, joined, in_place):
    block = block_of(scenario(model=MODELS[model], repeats=repeats, **WAYS[way]))
    block.model.flops_per_call *= not joined
    w, members = points(block), MEMBERS[:repeats]
    assert_close(block.answer(1, w, members), looped(block, w, members))
    assert in_place or way.startswith("fed")


def pooled():
    return nn.Sequential(
        nn.Linear(FEATURES, 16 * 72), nn.Unflatten(1, (16, 9, 8)), nn.Conv2d(16, 20, 3, padding=1),
        nn.ReLU(), nn.MaxPool2d(4), nn.Flatten(), nn.Linear(80, 3),
    )  # fmt: skip


@pytest.mark.parametrize("way", ["plain", "record clip", "client clip", "fedavg, record clip"])
def test_skipping_the_zeros_that_pooling_leaves_gives_the_loops_answer(way, in_place, monkeypatch):
    from fedgd.loops import convolving

    sparse = Mock(wraps=convolving.sparse_filters_gradient)
    monkeypatch.setattr(convolving, "sparse_filters_gradient", sparse)
    block = block_of(scenario(model={"name": pooled}, **WAYS[way]))
    w = points(block)
    sparse.reset_mock()
    assert_close(block.answer(1, w, MEMBERS), looped(block, w, MEMBERS))
    assert sparse.called


@pytest.mark.parametrize("way", ["plain", "record clip", "client clip"])
@pytest.mark.parametrize("repeats", [RUNS, 7])
def test_runs_may_share_the_rows_that_they_read_in_place(way, repeats, in_place):
    block = block_of(scenario(model=MODELS["softmax"], repeats=repeats, **WAYS[way]))
    w, members = points(block), MEMBERS[:1]
    assert_close(block.answer(1, w, members), looped(block, w, members.repeat(repeats, 0)))
    assert in_place


@pytest.mark.parametrize("privacy", [RECORD, CLIENT])
def test_rows_read_in_place_that_are_not_finite_are_erased(privacy, in_place):
    plan, federation = prepare(scenario(model=MODELS["mlp"], privacy=privacy, repeats=1))
    federation.train.x[SIZES[0] : sum(SIZES[:2]), 5] = np.nan
    block = Block(Stack([plan]), federation.train, range(len(SIZES)), Randomness(0))
    w = points(block)
    assert_close(block.answer(1, w, np.array([[0, 1, 3]])), looped(block, w, np.array([[0, 3]])))
    assert in_place


@pytest.mark.skipif(not products.HAS_ONEDNN, reason="needs oneDNN")
@pytest.mark.parametrize("way", ["plain", "record clip", "client clip"])
@pytest.mark.parametrize("chunk_floats", [None, 1500])
def test_packed_rows_give_the_loops_answer_round_after_round(way, chunk_floats, monkeypatch):
    monkeypatch.setattr(products, "PREFERS_ONEDNN", True)
    monkeypatch.setattr(products, "SMALL", 0)
    monkeypatch.setattr("fedgd.planning.Plan.dtype", np.float32)
    made = scenario(model=MODELS["softmax"], repeats=15, **WAYS[way])
    block = block_of(made, chunk_floats=chunk_floats)
    everyone = np.tile(np.arange(len(SIZES)), (15, 1))
    for round in (1, 2):
        w = round * points(block)
        assert_close(block.answer(round, w, None), looped(block, w, everyone))
    designs = {type(piece.design) for _, pieces in block._standing_work for piece in pieces}
    assert designs == {linear.Packed}


def test_the_rounds_block_is_freed_before_the_observer_makes_its_own(monkeypatch):
    alive, most, make = weakref.WeakSet(), [], Block.__init__

    def counted(block, *arguments):
        alive.add(block)
        most.append(len(alive))
        make(block, *arguments)

    monkeypatch.setattr(Block, "__init__", counted)
    fedgd.run(scenario(model=MODELS["softmax"], privacy=RECORD | {"noise_multiplier": 1.0}))
    assert most == [1, 1]


def test_a_simulation_may_skip_zeros_and_nothing_else_does():
    plan, federation = prepare(scenario())
    with local_grid(federation, Stack([plan])):
        assert loops.MAY_SKIP_ZEROS.get()
    assert not loops.MAY_SKIP_ZEROS.get()


@pytest.mark.parametrize("repeats", [1, RUNS, 64])
@pytest.mark.parametrize("model", ["logistic", "hinge", "sigmoid"])
@pytest.mark.parametrize("terms", [RECORD | {"clip": 0.2}, CLIENT | {"clip": 0.1}])
def test_what_standing_rows_keep_serves_later_rounds_and_the_probe(repeats, model, terms):
    data = {"source": [(x, y % 2) for x, y in clients()], "scale": "none", "test_fraction": 0.0}
    data["categories"] = {"y": [0, 1]}
    block = block_of(scenario(data=data, repeats=repeats, model={"name": model}, privacy=terms))
    everyone = np.tile(np.arange(len(SIZES)), (repeats, 1))
    for round in (1, 2, 3):
        w = round * points(block)
        assert_close(block.answer(round, w, None), block.answer(round, w, everyone))
        kept, fresh = (block.probe(round, w, members) for members in (None, everyone))
        assert kept[:2] == fresh[:2]
        assert kept[0] > 0
        assert_close(kept[2], fresh[2])


@pytest.mark.parametrize("loss", Binary.__subclasses__())
def test_no_slope_in_class_0_is_negative_since_only_its_top_is_clipped(loss):
    sizes = torch.logspace(-30, 38, 5000)
    slopes = loss().slope_in_class_0(torch.cat([-sizes, sizes, torch.tensor([-np.inf, 0, np.inf])]))
    assert slopes.min() >= 0
    assert slopes.max() > 0


def test_a_rounds_draws_do_not_depend_on_the_rounds_before_it():
    made = scenario(clients={"batch": 2}, privacy=RECORD | {"noise_multiplier": 1.0})
    block = block_of(made)
    w = points(block)
    answers = {round: block.answer(round, w, None) for round in range(1, 36)}
    assert len({answer.tobytes() for answer in answers.values()}) == len(answers)
    for round in (15, 16, 21):
        np.testing.assert_array_equal(block_of(made).answer(round, w, None), answers[round])
        np.testing.assert_array_equal(block.answer(round, w, None), answers[round])


def wide():
    twice = nn.Linear(90, 90)
    layers = [nn.Linear(FEATURES, 90), nn.Tanh(), twice, nn.Tanh(), twice, nn.Linear(90, 3)]
    return nn.Sequential(*layers)


@pytest.mark.parametrize("steps", [2, 4])
@pytest.mark.parametrize(("proximal", "l2"), [(0.0, 0.0), (0.7, 0.0), (0.7, 0.3)])
def test_local_steps_kept_in_factors_give_the_loops_answer(steps, proximal, l2, monkeypatch):
    """Five rows fit the factors twice, so four steps outgrow them midway."""
    terms = LOCAL | {"local_steps": steps, "proximal": proximal}
    tables = {"model": {"name": wide, "l2": l2}, "privacy": CLIENT | {"clip": 0.25}}
    block, kept = block_of(scenario(clients=terms, **tables)), []
    plus = Moved.plus
    monkeypatch.setattr(Moved, "plus", lambda *given: kept.append(plus(*given)) or kept[-1])
    w, members = points(block), np.array([[0, 5, 2], [2, ABSENT, ABSENT], [5, 0, ABSENT]])
    assert_close(block.answer(1, w, members), looped(block, w, members))
    assert sum(map(bool, kept)) == (0 if l2 else 4)


def test_clients_that_finish_early_keep_their_factors():
    made = scenario(model={"name": wide}, clients=EPOCHS | {"batch": 1, "local_epochs": 1})
    block, dense = block_of(made), block_of(made)
    dense.model.matrices = dict
    w, members = points(block), np.array([[0, 3, 2], [2, ABSENT, ABSENT], [5, 0, ABSENT]])
    assert_close(block.answer(1, w, members), dense.answer(1, w, members))


def test_cached_products_of_a_clients_rows_give_the_same_norms():
    block = block_of(scenario(model=MODELS["mlp"], privacy=CLIENT | {"clip": 0.3}, repeats=1))
    w = points(block)
    for members in (np.array([[0, 5, 2, 3]]), np.array([[1, 0]])):
        assert_close(block.answer(1, w, members), looped(block, w, members))


def test_stacked_plans_keep_their_own_clips_and_local_steps():
    block = block_of(
        scenario(clients=LOCAL, privacy=RECORD, repeats=2),
        scenario(
            clients=LOCAL | {"local_step_size": 0.5}, privacy=RECORD | {"clip": 0.1}, repeats=2
        ),
    )
    w, members = points(block), MEMBERS[[0, 1, 2, 1]]
    assert_close(block.answer(1, w, members), looped(block, w, members))


def with_dropout():
    return nn.Sequential(nn.Linear(FEATURES, 9), nn.Dropout(), nn.ReLU(), nn.Linear(9, 3))


EPOCHS = {"local_epochs": 2, "local_step_size": 0.1, "batch": 3}
RANDOM = {
    "batches": {"clients": {"batch": 4}, "noise": {"kind": "qsgd"}},
    "replacement": {"clients": {"batch": 4, "batching": "replacement"}},
    "record noise": {"clients": {"batch": 2}, "privacy": RECORD | {"noise_multiplier": 0.1}},
    "epochs": {"clients": EPOCHS, "noise": {"kind": "laplace", "scale": 0.01}},
    "private epochs": {"clients": EPOCHS, "privacy": RECORD | {"noise_multiplier": 0.1}},
}


@pytest.mark.parametrize("way", RANDOM)
@pytest.mark.parametrize("name", ["softmax", with_dropout])
def test_no_draw_depends_on_the_chunks(name, way):
    made = scenario(model={"name": name}, **RANDOM[way])
    block, small = block_of(made), block_of(made, chunk_floats=700)
    w = points(block)
    for members in (None, MEMBERS):
        assert_close(small.answer(1, w, members), block.answer(1, w, members))
    assert not np.allclose(block.answer(2, w, MEMBERS), block.answer(1, w, MEMBERS))


@pytest.mark.parametrize("batching", ["fixed", "replacement", "poisson"])
def test_rows_in_place_give_what_gathered_rows_give(batching, monkeypatch):
    block = block_of(scenario(clients={"batch": 4, "batching": batching}))
    answers = []
    for in_place in (True, False):
        monkeypatch.setattr("fedgd.node.hosted.Hosted.cheaper_in_place", lambda *_, to=in_place: to)
        answers.append(block.answer(1, points(block), MEMBERS))
    assert_close(*answers)


def test_an_epoch_visits_every_row_once_in_a_fresh_order():
    """With a tiny step, an update is the sum of the batches' mean gradients at w."""
    tiny = {"local_epochs": 2, "local_step_size": 1e-4, "batch": 4}
    block = block_of(scenario(clients=tiny, repeats=20))
    w = np.zeros((20, block.model.size))
    share = block.estimator.cohorts.weights
    even = block.answer(1, w, np.full((20, 1), 3)) / share[3] / 1e-4
    np.testing.assert_allclose(even - 4 * gradient(block.model, w[0], *clients()[3]), 0, atol=2e-3)
    # Five rows make batches of four and of one, and which row is alone differs from run to run.
    x, y = clients()[5]
    rows = np.array([gradient(block.model, w[0], x[j, None], y[j, None]) for j in range(5)])
    uneven = block.answer(1, w, np.full((20, 1), 5)) / share[5] / 1e-4
    alone = (np.linalg.lstsq(rows.T, uneven.T)[0] - 0.5) / 0.75
    np.testing.assert_allclose(alone, alone.round(), atol=0.01)
    assert (alone.round().sum(0) == 2).all()
    assert (alone.round() == 1).any(axis=1).all()


@pytest.mark.parametrize(("mechanism", "variance"), [("gaussian", 1), ("laplace", 2 * 123)])
def test_every_local_step_gets_its_own_noise(mechanism, variance):
    privacy = RECORD | {"noise_multiplier": 300.0, "mechanism": mechanism}
    block = block_of(scenario(clients=EPOCHS, privacy=privacy, repeats=200))
    w = np.zeros((200, block.model.size))
    members = np.where(np.arange(200)[:, None] % 2, [[1]], [[5]])
    answers = block.answer(1, w, members)
    for client, runs, steps in ((1, slice(1, None, 2), 12), (5, slice(0, None, 2), 4)):
        update = answers[runs] / block.estimator.cohorts.weights[client]
        assert update.var() == pytest.approx(
            variance * steps * (0.1 * 300 * 0.9 / 3) ** 2, rel=0.06
        )


@pytest.mark.parametrize("way", ["record clip", "client clip", "fedprox, client clip"])
def test_the_probe_counts_what_is_clipped_and_measures_the_shift(way):
    block = block_of(scenario(model=MODELS["mlp"], **WAYS[way]))
    plan, w = block.stack.first, points(block)
    free = replace(plan, estimator=replace(plan.estimator, record_clip=np.inf, message_clip=np.inf))
    norms, unclipped = [], np.zeros_like(w)
    for run, client in zip(*np.nonzero(MEMBERS != ABSENT), strict=True):
        client = MEMBERS[run, client]
        x, y = clients()[client]
        unclipped[run] += plan.estimator.cohorts.weights[client] * message(free, w[run], x, y)
        parts = zip(x[:, None], y[:, None], strict=True) if "record" in way else [(x, y)]
        norms += [np.linalg.norm(message(free, w[run], *part)) for part in parts]
    shortened, count, shift = block.probe(1, w, MEMBERS)
    assert (shortened, count) == (sum(np.array(norms) > plan.estimator.clip), len(norms))
    assert_close(shift, looped(block, w, MEMBERS) - unclipped)


@pytest.mark.parametrize("model", MODELS)
def test_empty_poisson_batches_still_get_their_noise(model):
    privacy = RECORD | {"noise_multiplier": 1.0}
    block = block_of(
        scenario(model=MODELS[model], clients={"batch": 1}, privacy=privacy, repeats=1)
    )
    w, members = points(block), np.array([[1]])
    rounds = [r for r in range(1, 12) if block.probe(r, w, members)[1] == 0]
    noise = np.array([block.answer(r, w, members) for r in rounds])
    assert noise.std() == pytest.approx(0.9 * block.estimator.cohorts.weights[1], rel=0.15)


def test_a_module_that_writes_into_its_input_is_still_clipped_exactly():
    module = Custom(lambda m, x: m.a(x.masked_fill_(x < 0, 5.0)), a=nn.Linear(FEATURES, 3))
    block = block_of(scenario(model={"name": module}, privacy=CLIENT | {"clip": 0.01}, repeats=1))
    for _ in range(2):
        answer = block.answer(1, points(block), np.array([[0]]))
        assert np.linalg.norm(answer) == pytest.approx(
            0.01 * block.estimator.cohorts.weights[0], 1e-3
        )


def test_opacus_gives_a_users_code_no_batch_to_mix():
    module = Custom(lambda m, x: m.a(x / 9 if x.min() < -0.33 else x), a=nn.Linear(FEATURES, 3))
    native, opacus = (
        block_of(scenario(model={"name": module}, privacy=RECORD | {"backend": backend}))
        for backend in ("native", "opacus")
    )
    assert_close(*(block.answer(1, points(native), MEMBERS) for block in (opacus, native)))


def test_rounding_cannot_keep_a_local_step_and_lose_its_noise():
    """The noise alone is under half the spacing of float32 at w, and the step is not."""
    local = {"local_steps": 2, "local_step_size": 1e-6}
    privacy = RECORD | {"noise_multiplier": 0.02}
    block = block_of(scenario(clients=local, privacy=privacy, repeats=1))
    w = np.ones((1, block.model.size))
    answers = {block.answer(r, w, np.array([[0]])).tobytes() for r in range(1, 9)}
    assert len(answers) > 1


def over_places():
    """Rows of several places, a normalisation, and a layer that is used twice."""
    twice = nn.Linear(6, 6)
    body = [nn.Unflatten(1, (5, 8)), nn.Linear(8, 6), nn.LayerNorm(6), twice, nn.Tanh(), twice]
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(30, 3))


def looked_up():
    def forward(m, x):
        first, second = (m.table((x[:, i : i + 4] > 0).long()) for i in (0, 4))
        return m.out((first * second.tanh()).flatten(1))

    return Custom(forward, table=nn.Embedding(2, 3), out=nn.Linear(12, 3))


@pytest.mark.parametrize("model", [MODELS["mlp"], {"name": over_places}, {"name": looked_up}])
@pytest.mark.parametrize("rows_at_once", [12, 25, 10_000])
def test_clients_of_several_sizes_share_a_call(model, rows_at_once, monkeypatch):
    made = scenario(model=model, privacy=CLIENT | {"clip": 0.3})
    block, seen = block_of(made), []
    block.model.flops_per_call = 0
    monkeypatch.setattr(block._hosted, "limit", lambda runs, groups: rows_at_once)
    gradients = block.model.gradients

    def watched(w, batch, seeds):
        seen.append(len(batch.stretches))
        return gradients(w, batch, seeds)

    monkeypatch.setattr(block.model, "gradients", watched)
    w, everyone = points(block), np.tile(np.arange(len(SIZES)), (RUNS, 1))
    assert_close(block.answer(1, w, MEMBERS), looped(block, w, MEMBERS))
    assert_close(block.answer(1, w, None), looped(block, w, everyone))
    assert max(seen) > 1
    assert block.probe(1, w, None)[1] == RUNS * len(SIZES)


@pytest.mark.parametrize("spoilt", range(len(SIZES)))
def test_a_client_that_is_not_finite_is_erased_from_a_shared_call(spoilt):
    plan, federation = prepare(
        scenario(model=MODELS["mlp"], privacy=CLIENT | {"clip": 0.3}, repeats=1)
    )
    plan.model.flops_per_call = 0
    federation.train.x[sum(SIZES[:spoilt])] = np.nan
    block = Block(Stack([plan]), federation.train, range(len(SIZES)), Randomness(0))
    w, others = points(block), np.delete(np.arange(len(SIZES)), spoilt)[None]
    assert_close(block.answer(1, w, None), looped(block, w, others))


class Twins(nn.Module):
    """On a row of zeros, the gradients at its two places are huge and cancel in the bias."""

    def __init__(self):
        super().__init__()
        self.each, self.out = nn.Linear(FEATURES // 2, 32), nn.Linear(32, 3)

    def forward(self, x):
        left, right = self.each(x.view(len(x), 2, -1)).unbind(1)
        return self.out(F.normalize(left - right) + left + right)


@pytest.mark.parametrize("rows", [50, 1000, 8192])
def test_a_record_whose_terms_cancel_moves_the_sum_by_no_more_than_the_clip(rows):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(rows, FEATURES)), rng.choice(3, rows, p=[0.8, 0.1, 0.1])
    data = {"source": [(x, y)], "scale": "none", "test_fraction": 0.0}
    data["categories"] = {"y": [0, 1, 2]}
    made = scenario(data=data, model={"name": Twins}, privacy=RECORD | {"delta": 1e-5}, repeats=1)

    def answer(record):
        plan, federation = prepare(made)
        federation.train.x[rows // 2 - 10] = record
        block = Block(Stack([plan]), federation.train, range(1), Randomness(0))
        return block.answer(1, plan.model.start()[None], None)

    moved = rows * np.linalg.norm(answer(0) - answer(np.nan))  # The second is erased.
    assert 0 < moved < 1.001 * RECORD["clip"]


@pytest.mark.parametrize("pool", [nn.AvgPool1d(2), nn.MaxPool1d(2), nn.MaxPool1d(8)], ids=repr)
def test_one_record_does_not_decide_whether_those_that_overflow_count(pool, in_place):
    """They overflow at the last place, which the pooling drops, so the gradient there is zero."""
    rows, length, rng = 40, 578, np.random.default_rng(0)

    def forward(m, x):
        hidden = m.first(x.unflatten(1, (4, length))).mul(1e20)
        return m.out(pool(m.second(hidden).relu()).mul(1e-20).flatten(1))

    def build():
        kept = (length - 3) // int(np.ravel(pool.kernel_size)[0])
        layers = {"first": nn.Conv1d(4, 32, 1), "second": nn.Conv1d(32, 32, 4)}
        return Custom(forward, **layers, out=nn.Linear(32 * kept, 2))

    x = rng.uniform(-1, 1, (rows, 4, length))
    x[1:, :, -1] = 1e25

    def answer(scale, label):
        own, y = x.reshape(rows, -1).copy(), np.array([label, *[0] * (rows - 2), 1])
        own[0] *= scale
        data = {"source": [(own, y)], "scale": "none", "test_fraction": 0.0}
        data["categories"] = {"y": [0, 1]}
        made = scenario(data=data, model={"name": build}, privacy=RECORD, repeats=1)
        plan, federation = prepare(made)
        block = Block(Stack([plan]), federation.train, range(1), Randomness(0))
        return rows * block.answer(1, plan.model.start()[None], None)

    # With one of the labels the model is so sure of the first record that its gradient is zero.
    for label in (0, 1):
        assert np.linalg.norm(answer(1, 0) - answer(1e6, label)) < 2.001 * RECORD["clip"]

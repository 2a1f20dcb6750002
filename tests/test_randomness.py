import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats

from fedgd.randomness import Ahead, GaussianNoise, Randomness


def stream(*address):
    return Randomness(0).stream(*address)


def test_an_address_fixes_the_draws_and_any_other_is_independent():
    first = stream("noise", 1).uniform(5000)
    assert (first == stream("noise", 1).uniform(5000)).all()
    for other in (stream("noise", 2), stream("batch", 1), Randomness(1).stream("noise", 1)):
        assert abs(np.corrcoef(first, other.uniform(5000))[0, 1]) < 0.06


def test_without_a_seed_two_generators_differ():
    assert Randomness(None).stream("noise").seed() != Randomness(None).stream("noise").seed()


def test_two_short_draws_equal_one_long_draw():
    pieces = stream("x")
    joined = np.concatenate([pieces.normal(3).numpy(), pieces.normal(8).numpy()])
    np.testing.assert_allclose(joined, stream("x").normal(11).numpy(), rtol=1e-14)


def test_a_draw_for_the_compiled_loop_equals_shorter_ones():
    pieces = stream("x")
    joined = np.concatenate([pieces.normal(25_000).numpy() for _ in range(4)])
    np.testing.assert_allclose(stream("x").normal(100_000).numpy(), joined, rtol=1e-14)


def test_a_long_draw_never_repeats_a_block():
    pieces = stream("x")
    words = stream("x").words(50_001)
    assert (words == np.concatenate([pieces.words(20_000), pieces.words(30_001)])).all()
    assert len(np.unique(words)) == len(words)


@pytest.mark.parametrize("size", [1, 9001, 70_000])
def test_a_rounds_noise_is_its_own_whenever_it_is_asked_for(size):
    def noise(rounds):
        source = GaussianNoise(stream, (size,), torch.zeros(0, dtype=torch.float64))
        return {round: source.of(round).numpy().copy() for round in rounds}

    in_order, resumed = noise(range(-20, 40)), noise([21, 39, -3, 21, 0])
    assert len(np.unique(list(in_order.values()))) == 60 * size
    assert all((draw == in_order[round]).all() for round, draw in resumed.items())


@pytest.mark.parametrize("size", [1, 50_000, 10**6])
def test_a_draw_made_ahead_is_that_of_its_round(size):
    ahead, rounds = Ahead(size), [*range(5, 40), 39, 7, -1, -2, -17]
    assert [ahead.get(round, list) for round in rounds] == rounds


def test_normal_draws_are_gaussian_into_the_tails():
    draws = stream("x").normal(2_000_000).numpy()
    assert stats.kstest(draws[:100_000], "norm").pvalue > 0.001
    assert (
        stats.binomtest(int((abs(draws) > 4).sum()), len(draws), 2 * stats.norm.sf(4)).pvalue
        > 0.001
    )


@pytest.mark.parametrize(("size", "count"), [(5, 2), (6, 5), (9, 2), (13, 3)])
def test_every_subset_is_equally_likely(size, count):
    picks = stream("x").subsets(np.full(20_000, size), count)
    seen = Counter(map(tuple, np.sort(picks).tolist()))
    assert set(seen) == set(itertools.combinations(range(size), count))
    assert stats.chisquare(list(seen.values())).pvalue > 0.001


def test_a_small_client_gives_all_its_rows_to_a_subset():
    picks = stream("x").subsets(np.array([2, 100, 4]), 4)
    assert sorted(picks[0, :2]) == [0, 1]
    assert sorted(picks[2]) == [0, 1, 2, 3]


def test_poisson_sampling_keeps_each_row_by_its_own_coin():
    sizes, rates = np.tile([4, 3, 200], 10_000), np.tile([0.3, 1.0, 0.01], 10_000)
    picks, counts = stream("x").poisson(sizes, rates)
    subsets = [tuple(row[:count]) for row, count in zip(picks.tolist(), counts, strict=True)]
    seen = Counter(subsets[::3])
    expected = [10_000 * 0.3 ** len(subset) * 0.7 ** (4 - len(subset)) for subset in seen]
    assert len(seen) == 16
    assert stats.chisquare(list(seen.values()), expected).pvalue > 0.001
    assert set(subsets[1::3]) == {(0, 1, 2)}
    assert counts[2::3].mean() == pytest.approx(2, rel=0.03)
    assert counts[2::3].var() == pytest.approx(1.98, rel=0.07)

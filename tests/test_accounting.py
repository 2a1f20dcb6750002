import math

import dp_accounting as dp
import numpy as np
import pytest
from opacus.accountants import PRVAccountant
from scipy.stats import binom

import fedgd
from fedgd.gradient.cohorts import Cohorts
from fedgd.privacy import accounting
from fedgd.privacy.account import Account, Exposures
from fedgd.privacy.accounting import Release, composed_epsilon, epsilon, epsilon_curve
from fedgd.privacy.mechanism import participation_cap


def library(rate, z, count, delta=1e-5, grid=1e-4):
    event = dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(z))
    accountant = dp.pld.PLDAccountant(value_discretization_interval=grid)
    return accountant.compose(event, count).get_epsilon(delta)


@pytest.mark.parametrize(
    ("rows", "batch", "z", "rounds", "delta", "reference"),
    [
        (100, 100, 1, 1, 1e-5, 4.3771781),
        (100, 1, 4, 10000, 1e-5, 0.9469993069),
        (1875, 8, 1.1, 14063, 1e-5, 2.381778813),
        (100, 1, 1, 1000, 1e-5, 1.828243646),
        (100, 10, 1, 100, 1e-5, 7.046602877),
        (100, 100, 20, 1000, 1e-6, 8.306225054),
    ],
)
def test_plan_reproduces_the_reference_epsilons(rows, batch, z, rounds, delta, reference, tmp_path):
    (tmp_path / "rows.csv").write_text("x,y\n" + "".join(f"{i % 7},{i % 2}\n" for i in range(rows)))
    data = {"source": str(tmp_path / "rows.csv"), "target": "y", "test_fraction": 0.0}
    privacy = fedgd.plan(
        {
            "data": data | {"ranges": {"x": [0, 6]}, "categories": {"y": [0, 1]}},
            "clients": {"count": 1, "batch": batch},
            "privacy": {"noise_multiplier": z, "delta": delta},
            "rounds": rounds,
        }
    )["privacy"]
    assert privacy["epsilon"] == pytest.approx(reference, abs=1e-3)
    assert privacy["accounting"] == "tight"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("rate", "z", "count"), [(0.05, 2.0, 200), (0.3, 1.5, 20), (1, 10, 50)])
def test_opacus_agrees(rate, z, count):
    theirs = PRVAccountant()
    theirs.history = [(z, rate, count)]
    # It adds 0.01 to be safe.
    assert theirs.get_epsilon(1e-5) - epsilon(
        Release("gaussian", z, rate), count, 1e-5
    ) == pytest.approx(0.01, abs=0.005)


@pytest.mark.parametrize(("target", "grid"), [(0.01, 2e-6), (1, 2e-4), (720, 0.02), (1000, 0.02)])
def test_calibration_spends_the_target_to_within_a_percent(target, grid):
    exposures = Exposures.of(np.array([0.01]), np.ones(1), np.ones(1))
    account = Account(Release("gaussian", 0), exposures, 1e-5).calibrated(target, 1000)
    assert 0.995 * target < account.spent(1000) <= target
    loss = dp.pld.privacy_loss_distribution.from_gaussian_mechanism(
        account.release.multiplier, sampling_prob=0.01, value_discretization_interval=grid
    ).self_compose(1000)
    assert loss.get_delta_for_epsilon(target) <= 1e-5 < loss.get_delta_for_epsilon(0.99 * target)


def test_the_closed_form_has_the_reference_separations():
    taus = [accounting.gaussian_tau(e, 1e-5) for e in (0.5, 1, 2, 4, 8)]
    assert taus == pytest.approx(
        [0.1422105587, 0.2680511232, 0.5015516892, 0.9249308977, 1.666030598]
    )


@pytest.mark.parametrize(("z", "reference"), [(2, 5.379009696), (1, 14.05375023)])
def test_fixed_size_cohorts(z, reference):
    assert epsilon(Release("gaussian", z, 0.1, 1000), 100, 1e-5) == pytest.approx(
        reference, abs=1e-3
    )


def test_the_curve_is_never_below_the_truth_and_ends_on_it():
    curve = epsilon_curve(Release("gaussian", 1, 0.01), np.arange(1001), 1e-5)
    assert curve[0] == 0
    assert (np.diff(curve) >= 0).all()
    for count in (1, 10, 37, 100, 600):
        true = library(0.01, 1, count)
        assert true - 1e-4 <= curve[count] < 1.5 * true
    assert curve[1000] == pytest.approx(1.828243646, abs=1e-3)


def test_pure_mechanisms():
    assert epsilon(Release("duchi", 1 / math.log(3)), 10, 1e-5) == pytest.approx(10 * math.log(3))
    assert epsilon(Release("laplace", 2), 1, 1e-9) == pytest.approx(0.5, abs=1e-6)
    theirs = dp.pld.PLDAccountant().compose(dp.LaplaceDpEvent(20), 300).get_epsilon(1e-5)
    assert theirs - 1e-3 < epsilon(Release("laplace", 20), 300, 1e-5) < 1.01 * theirs


def test_different_releases_compose():
    split = [(Release("gaussian", 2), 2), (Release("gaussian", 4), 8)]
    assert composed_epsilon(split, 1e-5) == pytest.approx(4.377178096)
    halves = [(Release("gaussian", 1, 0.1), 50)] * 2
    assert composed_epsilon(halves, 1e-5) == pytest.approx(7.046602877, abs=2e-3)


def test_edge_values_never_reach_the_library():
    assert epsilon(Release("gaussian", 0, 0.1), 10, 1e-5) == math.inf
    assert epsilon(Release("gaussian", 0, 0.1), 0, 1e-5) == 0
    for multiplier, rate in ((math.nan, 1), (-1, 1), (1, 1.5), (1, math.nan)):
        with pytest.raises(ValueError, match="cannot account"):
            Release("gaussian", multiplier, rate)


def test_a_huge_epsilon_is_bounded_without_exhausting_memory():
    # Under the Rényi bound, and over the mean privacy loss of 100,000 releases.
    assert 2.0e5 < epsilon(Release("gaussian", 0.3, 0.5), 100_000, 1e-5) < 547586.81


@pytest.mark.parametrize("delta", [1e-13, 1e-12, 1e-11, 1e-10])
@pytest.mark.parametrize("tau", [0.3, 1.0, 3.0])
def test_rounding_in_a_long_composition_never_understates(tau, delta):
    # All but unsampled, so the library does the work and the closed form is the truth.
    release = Release("gaussian", math.sqrt(20_000) / tau, 1 - 1e-12)
    true = accounting.gaussian_epsilon(np.array([tau]), delta)[0]
    assert true <= epsilon(release, 20_000, delta) < 1.1 * true
    assert not release.is_tight(20_000, delta)
    assert release.is_tight(20_000, 1e-8)


def test_a_small_epsilon_at_a_tiny_delta_is_not_inflated():
    release = Release("gaussian", math.sqrt(20_000) / 0.008, 1 - 1e-12)
    true = accounting.gaussian_epsilon(np.array([0.008]), 1e-13)[0]
    assert true <= epsilon(release, 20_000, 1e-13) < 1.1 * true


def test_a_divergence_lost_in_rounding_is_not_taken_for_none():
    # One release alone has δ(0) = q·0.4/z = 4e-12, which is over this δ.
    assert epsilon(Release("gaussian", 1e6, 1e-5), 1000, 1e-13) > 0


def test_laplace_noise_at_a_delta_too_small_for_the_library():
    theirs = dp.pld.PLDAccountant().compose(dp.LaplaceDpEvent(20), 300).get_epsilon(1e-11)
    assert theirs < epsilon(Release("laplace", 20), 300, 1e-13) < 1.3 * theirs


def test_the_cap_is_the_least_that_any_client_rarely_passes():
    cap = participation_cap(Cohorts(np.full(1000, 0.001), 50), 100)
    assert 1000 * binom.sf(cap, 100, 0.05) < 0.001 <= 1000 * binom.sf(cap - 1, 100, 0.05)


@pytest.mark.parametrize("clients", [4, 40])
def test_unequal_clients_are_each_covered(clients):
    sizes = np.geomspace(10, 400, clients).round()
    rates = np.minimum(16 / sizes, 1)
    exposures = Exposures.of(rates, 1 / rates, np.ones(clients))  # central noise, weights by rows
    account = Account(Release("gaussian", 0), exposures, 1e-5).calibrated(2.0, 50)
    relief = account.release.multiplier * rates / rates.min()
    some = slice(None, None, clients // 4)
    true = np.array(
        [library(q, z, 50, grid=1e-3) for q, z in zip(rates[some], relief[some], strict=True)]
    )
    assert (true - 1e-3 <= account.spent_by_client(np.full(clients, 50))[some]).all()
    assert account.spent(50) <= 2
    assert exposures.merged == (clients == 40)
    assert exposures.merged or true.max() > 1.98

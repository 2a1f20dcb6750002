import pytest

import fedgd
from fedgd import auditing
from fedgd.auditing.attack import epsilon_from, error_rate, tau_from
from fedgd.models import base, linear
from fedgd.node import summing
from fedgd.randomness import GaussianNoise, Stream

SCENARIO = {
    "data": {"source": "wine"},
    "clients": {"count": 4},
    "privacy": {"epsilon": 3.0},
    "rounds": 6,
    "seed": 0,
}
CLIENT, CENTRAL = {"privacy.unit": "client"}, {"privacy.trust": "central"}
MECHANISMS = [
    {},
    {"clients.batch": 8},
    CENTRAL,
    {"privacy.trust": "distributed", "clients.per_round": 3},
    CLIENT,
    CLIENT | CENTRAL | {"clients.per_round": 2},
    CLIENT | CENTRAL | {"clients.per_round": 2, "clients.sampling": "fixed"},
    CLIENT | {"privacy.trust": "distributed"},
    {"clients.local_steps": 3, "clients.local_step_size": 0.1, "privacy.clip": 1.0},
    CLIENT | {"clients.local_steps": 3, "clients.local_step_size": 0.1, "privacy.clip": 1.0},
]
OTHERS = [{"privacy.mechanism": "laplace"}, CLIENT | {"privacy.mechanism": "duchi"}]


@pytest.fixture(autouse=True)
def fewer_runs(monkeypatch):
    monkeypatch.setattr(auditing, "MAX_RUNS", 3000)


@pytest.mark.parametrize(
    ("trials", "false_yes", "false_no", "epsilon", "tau"),
    [
        (1000, 0, 0, 5.600577494, 5.359822538),
        (1000, 23, 841, 1.383422043, 0.726372841),
        (10000, 13, 9772, 2.195019751, 0.7903017735),
        (10000, 3085, 3085, 0.7645438648, 0.9485192964),
    ],
)
def test_lower_bounds_match_the_reference_values(trials, false_yes, false_no, epsilon, tau):
    rates = error_rate(false_yes, trials), error_rate(false_no, trials)
    assert (epsilon_from(*rates, 1e-5), tau_from(*rates)) == pytest.approx((epsilon, tau), abs=1e-6)


@pytest.mark.parametrize("settings", MECHANISMS + OTHERS)
def test_the_real_mechanisms_pass(settings):
    found = fedgd.audit(SCENARIO, settings)
    assert found["passed"], found
    assert found["epsilon_lower_bound"] <= found["epsilon"]
    assert settings in OTHERS or found["epsilon_lower_bound"] > 0


@pytest.mark.parametrize("settings", MECHANISMS)
def test_halved_noise_is_caught(settings, monkeypatch):
    normal = Stream.normal
    monkeypatch.setattr(Stream, "normal", lambda *args, **kwargs: normal(*args, **kwargs) / 2)
    assert not fedgd.audit(SCENARIO, settings)["passed"]


@pytest.mark.parametrize("settings", [{}, {"clients.batch": 8}, CENTRAL, CLIENT])
def test_noise_reused_across_rounds_is_caught(settings, monkeypatch):
    of = GaussianNoise.of
    monkeypatch.setattr(GaussianNoise, "of", lambda self, round: of(self, 1))
    assert not fedgd.audit(SCENARIO, settings)["passed"]


@pytest.mark.parametrize("settings", [{}, {"clients.batch": 8}, CLIENT | CENTRAL])
def test_a_missing_clip_is_caught(settings, monkeypatch):
    monkeypatch.setattr(linear.LinearGradients, "clip_records", lambda self, bound: None)
    for module in (base, summing):
        monkeypatch.setattr(module, "clip_factors", lambda norms, bound: norms * 0 + 1)
    found = fedgd.audit(SCENARIO, settings)
    assert not found["passed"]
    assert found["epsilon_lower_bound"] > found["epsilon"]


def test_a_scenario_without_a_claim_is_refused():
    with pytest.raises(fedgd.InputError, match="nothing to audit"):
        fedgd.audit("compression")

"""From a scenario's [privacy] table to the clip, the noise and the account that matches them."""

import bisect
import math
from dataclasses import dataclass, replace

import numpy as np

from fedgd.errors import BudgetError, InputError
from fedgd.gradient.batches import Batches
from fedgd.gradient.cohorts import Cohorts, at_least
from fedgd.gradient.perturbations import Duchi, Gaussian, Laplace, Stage
from fedgd.privacy.account import Account, Exposures
from fedgd.privacy.accounting import Release, affordable
from fedgd.randomness import Floats, Ints
from fedgd.scenario import Privacy, Scenario

RARE = 0.001
"""How often a run may meet its cap on a client's rounds, or a round may miss its quorum."""


@dataclass(frozen=True, eq=False)
class Mechanism:
    terms: Privacy
    clip: float
    """c, on each record's gradient or on each client's message, as `terms.unit` says."""
    account: Account
    stage: Stage | None
    """The noise that clients add to each release."""
    central_noise: float
    """The standard deviation that the server adds to each coordinate of ĝ."""
    rounds: int
    """Those asked for, or as many as the budget pays for."""
    cap: int
    """The most rounds that a client is charged for. A run ends before it would pass this."""
    secret_cohort: bool
    """Whether the claim rests on a hidden sample of clients: then all pay for every round."""
    replaces: bool
    """Whether neighbours replace a unit's data, which doubles the sensitivity."""

    @property
    def delta(self) -> float:
        return 0.0 if self.terms.mechanism == "duchi" else self.account.delta

    @property
    def hides_cohort(self) -> bool:
        """Whether ε would be void if it were told who took part."""
        return self.secret_cohort and self.account.exposures.groups[0].rate < 1

    @property
    def epsilon(self) -> float:
        """The most that a run can spend."""
        return self.account.spent(self.cap)


def check_combination(scenario: Scenario) -> None:
    """Refuse what cannot be accounted for, and name the nearest thing that can."""
    terms, clients = scenario.privacy, scenario.clients
    if terms is None:
        return
    local, record = terms.trust == "local", terms.unit == "record"
    refusals = {
        f'privacy.mechanism = "{terms.mechanism}" is accounted for only as local noise; use '
        'privacy.trust = "local", or privacy.mechanism = "gaussian"': (
            terms.mechanism != "gaussian" and not local
        ),
        "Duchi's randomiser protects a client's whole message; use privacy.unit = \"client\", or "
        'privacy.mechanism = "laplace" for records': terms.mechanism == "duchi" and record,
        f"[noise] would change the sensitivity of the sum that {terms.trust} noise protects; use "
        'privacy.trust = "local", where it comes after the private noise, or remove [noise]': (
            scenario.noise is not None and not local
        ),
        f'clients.batching = "{clients.batching}" cannot be accounted for under record-level '
        'privacy; use "poisson"': record and clients.batching not in (None, "poisson"),
        f"with local steps, {terms.trust} noise cannot protect a record, whose effect passes from "
        'step to step; use privacy.trust = "local", or privacy.unit = "client"': (
            clients.trains_locally and record and not local
        ),
        'privacy.min_clients is only for privacy.trust = "distributed"': (
            terms.min_clients is not None and terms.trust != "distributed"
        ),
    }
    for reason, applies in refusals.items():
        if applies:
            raise InputError(reason)


def choose_delta(terms: Privacy, sizes: Ints) -> float:
    units = int(sizes.sum()) if terms.unit == "record" else len(sizes)
    safe = 10.0 ** -max(5, math.ceil(math.log10(units)) + 1)
    if terms.delta is None:
        return safe
    # The customary 1e-5 is taken for as long as it is under 1/units at all.
    if terms.delta * units >= (1 if terms.delta <= 1e-5 else 0.5) or terms.delta > 0.01:
        raise InputError(
            f"privacy.delta = {terms.delta:g} is too large for {units} {terms.unit}s: publishing "
            f"each whole with that chance would meet it. Keep δ well below both 1/{units} and "
            f"0.01, such as {safe:g}."
        )
    return terms.delta


def with_quorum(terms: Privacy, cohorts: Cohorts) -> Cohorts:
    """Distributed noise is enough only with h shares, so smaller rounds are called off."""
    if terms.trust != "distributed":
        return cohorts
    counts = range(1, len(cohorts.shares) + 1)
    sure = max(1, bisect.bisect_left(counts, True, key=lambda h: cohorts.reaches(h) < 1 - RARE))
    if terms.min_clients is not None and cohorts.reaches(terms.min_clients) < 0.5:
        raise InputError(
            f"most rounds would have fewer than privacy.min_clients = {terms.min_clients} "
            f"clients and be called off; use {sure}"
        )
    return replace(cohorts, quorum=terms.min_clients or sure)


def participation_cap(cohorts: Cohorts, rounds: int) -> int:
    """A number of rounds that the busiest client passes with a chance under RARE."""
    chance, clients = cohorts.rate * cohorts.survival, len(cohorts.shares)
    caps = range(1, rounds)
    return 1 + bisect.bisect_left(
        caps, True, key=lambda cap: clients * at_least(cap + 1, rounds, chance) < RARE
    )


def build_mechanism(
    terms: Privacy, clip: float, cohorts: Cohorts, batches: Batches, steps: Ints, size: int,
    rounds: int,
) -> Mechanism:  # fmt: skip
    """`steps` is each client's number of local steps, and `size` the model's d."""
    clients, record, local = len(steps), terms.unit == "record", terms.trust == "local"
    secret_cohort = not record and terms.trust == "central"
    fixed_cohort = secret_cohort and cohorts.fixed and cohorts.rate < 1
    replaces = not record and (local or fixed_cohort)

    # How far one unit can move its client's message, and then whatever gets the noise.
    in_message = np.full(clients, 2.0 * clip if replaces else clip)
    if record:
        in_message /= batches.divisors
    in_sum = in_message * cohorts.weights
    # For a record only its batch is secret: the client's other rows show when it took part.
    rates = batches.rates if record else np.full(clients, cohorts.rate if secret_cohort else 1.0)
    # A sample of fixed size holds one client in place of another, so a light one is no safer.
    alike = local or fixed_cohort
    exposures = Exposures.of(
        rates, np.ones(clients) if alike else in_sum, steps if record else np.ones_like(steps)
    )
    release = Release(terms.mechanism, 0.0, population=clients if fixed_cohort else None)
    account = Account(release, exposures, choose_delta(terms, batches.sizes))

    def cap(rounds: int) -> int:
        return rounds if secret_cohort else participation_cap(cohorts, rounds)

    budget = math.inf if terms.epsilon is None else terms.epsilon
    if terms.noise_multiplier is None:
        account = account.calibrated(budget, cap(rounds))
    else:
        account = account.with_multiplier(terms.noise_multiplier)
        paid = affordable(account.spent, budget, cap(rounds))
        if not paid:
            raise BudgetError(
                f"one round at noise_multiplier = {terms.noise_multiplier:g} spends ε = "
                f"{account.spent(1):.3g}, more than privacy.epsilon = {budget:g}. Raise either, "
                "or leave noise_multiplier out to have it calibrated."
            )
        rounds = bisect.bisect_right(range(1, rounds + 1), paid, key=cap)

    z = account.release.multiplier
    stage, central = None, 0.0
    if local:
        stage = _local_stage(terms, z, in_message, clip, size)
    elif terms.trust == "central":
        central = z * float(in_sum.max())
    else:
        stage = Stage(Gaussian(), z * in_sum.max() / math.sqrt(cohorts.quorum) / cohorts.weights)
    return Mechanism(
        terms, clip, account, stage, central, rounds, cap(rounds), secret_cohort, replaces
    )


def _local_stage(terms: Privacy, z: float, reach: Floats, clip: float, size: int) -> Stage | None:
    if terms.mechanism == "duchi":
        return Stage(Duchi(1 / z), np.full(len(reach), clip)) if z else None
    if terms.mechanism == "laplace":
        return Stage(Laplace(), z * reach * math.sqrt(size))  # ‖x‖₁ ≤ √d ‖x‖₂
    return Stage(Gaussian(), z * reach)

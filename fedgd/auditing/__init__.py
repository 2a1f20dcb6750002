"""The verb `audit`. It can expose a wrong mechanism, and cannot prove a right one."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from fedgd.auditing.attack import epsilon_from, lower_bound, tau_from
from fedgd.auditing.canary import Canary
from fedgd.errors import InputError
from fedgd.promise import strict
from fedgd.randomness import Floats, Randomness
from fedgd.reporting.findings import Summary
from fedgd.scenario.files import Source, load_scenario
from fedgd.simulation import prepare

NANOSECONDS = 2e9
"""Roughly what the canary runs may cost. A long run is audited over its first rounds."""
MAX_RUNS, MIN_RUNS = 10_000, 400
STANDARD_ERRORS = 4


def audit(scenario: Source = None, set: Mapping[str, Any] | None = None) -> Summary:
    """Try a private scenario's clip, sampling and noise with canaries."""
    loaded = load_scenario(scenario, set)
    plan = prepare(loaded)[0]
    privacy = plan.privacy
    if privacy is None or privacy.epsilon == math.inf:
        raise InputError("this scenario claims no finite ε, so there is nothing to audit")
    canary = Canary(plan, privacy)
    rounds = int(min(privacy.cap, max(2, NANOSECONDS / (2 * MAX_RUNS * canary.cost)), 500))
    runs = int(np.clip(NANOSECONDS / (2 * rounds * canary.cost), MIN_RUNS, MAX_RUNS))
    seeds = Randomness(loaded.seed).stream("audit")
    signs = np.where(np.argsort(seeds.uniform(rounds)) % 2, -1.0, 1.0)
    # A check that is tight errs up to one time in twenty, so a failure must repeat on fresh draws.
    for _ in range(2):
        worlds = [
            canary.observe(present, signs, runs, Randomness(seeds.seed()))
            for present in (False, True)
        ]
        checks = _checks(canary, plan.model.size, *worlds)
        if all(check["passed"] for check in checks):
            break
    found: Summary = strict(
        {
            "passed": all(check["passed"] for check in checks),
            "epsilon": privacy.epsilon,
            "epsilon_lower_bound": max(check["found"] for check in checks[:2]),
            "delta": privacy.delta,
            "unit": privacy.terms.unit,
            "trust": privacy.terms.trust,
            "rounds": rounds,
            "runs": runs,
            "checks": checks,
        }
    )
    return found


def _checks(canary: Canary, size: int, absent: Floats, present: Floats) -> list[Summary]:
    privacy, release, steps = canary.privacy, canary.release, canary.exposure.steps
    rounds, z, rate = len(absent), release.multiplier, release.rate
    gaussian = release.noise == "gaussian"

    def scores(y: Floats) -> Floats:
        if gaussian and rate < 1 and steps == 1:  # the log-likelihood ratio
            sampled = math.log(rate) + (2 * y - 1) / (2 * z * z)
            return np.asarray(np.logaddexp(math.log1p(-rate), sampled))
        return y

    def at_most(name: str, found: float, claimed: float) -> Summary:
        return {"name": name, "found": found, "claimed": claimed, "passed": found <= claimed}

    each, epsilon = (scores(absent), scores(present)), partial(epsilon_from, delta=privacy.delta)
    whole = [y.sum(axis=0) for y in each]
    over_all = lower_bound(whole[0], whole[1], epsilon)
    in_one = lower_bound(each[0].ravel(), each[1].ravel(), epsilon)
    checks = [
        at_most(f"ε over {rounds} rounds", over_all, privacy.account.spent(rounds)),
        at_most("ε of one round", in_one, privacy.account.spent(1)),
    ]
    if gaussian and rate == 1:
        tau = lower_bound(whole[0], whole[1], tau_from)
        checks.append(at_most("separation √T/z", tau, math.sqrt(rounds * steps) / z))
    shift = present - absent
    error = STANDARD_ERRORS * float(shift.std()) / math.sqrt(shift.size)
    checks.append(at_most("the canary's mean effect", float(shift.mean()) - error, rate * steps))
    if release.noise != "duchi":
        variance = steps * z * z * (1 if gaussian else 2 * size)
        sums = absent.sum(axis=0) / math.sqrt(rounds)
        for name, noise in (("in a round", absent), ("over the rounds", sums)):
            squares = (noise - noise.mean()) ** 2
            most = squares.mean() + STANDARD_ERRORS * squares.std() / math.sqrt(squares.size)
            shortfall = math.sqrt(variance / max(float(most), 1e-300))
            checks.append(at_most(f"claimed over actual noise, {name}", shortfall, 1.0))
    return checks

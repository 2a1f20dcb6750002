"""A node's side of the bargain: it plans the server's scenario itself, holds that plan to its own
terms, and pays for each answer before giving it."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgd.data.federation import Facts, Rows
from fedgd.deployment.folders import NodeFolder, Terms
from fedgd.deployment.ledger import UNPROTECTED, Ledger, Uses
from fedgd.errors import InputError
from fedgd.gradient.cohorts import ABSENT
from fedgd.models import build_model
from fedgd.node.block import Block
from fedgd.planning import Plan, make_plan
from fedgd.privacy.accounting import Release
from fedgd.privacy.mechanism import Mechanism
from fedgd.privacy.statement import neighbours
from fedgd.randomness import Ints, Randomness
from fedgd.rounds.stack import Stack
from fedgd.scenario import Scenario


def deployed(scenario: Scenario) -> Scenario:
    """One repeat, which is what ε is for, and no seed behind a private run's noise or samples."""
    if scenario.privacy and scenario.privacy.trust == "distributed":
        raise InputError(
            'privacy.trust = "distributed" cannot be deployed: it needs a secure sum, and the '
            "masks of Flower's secure aggregation come from a 32-bit seed, which cannot back the "
            'claim. Use "local", or "central" with a server that the nodes trust'
        )
    seed = None if scenario.privacy else scenario.seed
    return scenario.model_copy(update={"repeats": 1, "seed": seed})


def deployed_plan(scenario: Scenario, facts: Facts) -> Plan:
    scenario = deployed(scenario)
    return make_plan(scenario, facts, build_model(scenario, facts))


def protection(plan: Plan) -> Mechanism | None:
    """The plan's mechanism, unless it adds no noise."""
    return plan.privacy if plan.privacy and plan.privacy.account.release.multiplier else None


def landmarks(plan: Plan) -> list[float]:
    """What server and node must agree on, since each plans for itself."""
    privacy, weights = plan.privacy, plan.estimator.cohorts.weights
    mechanism = [privacy.account.release.multiplier, privacy.clip] if privacy else [0, 0]
    return [
        plan.model.size,
        float(weights @ np.arange(1, len(weights) + 1)),
        *map(float, mechanism),
    ]


def uses_per_round(privacy: Mechanism, clients: range) -> Uses:
    exposures = privacy.account.exposures
    group_of = exposures.group_of[clients.start : clients.stop]
    uses: dict[Release, Ints] = {}
    for group in np.unique(group_of):
        release = privacy.account.release_of(exposures.groups[group])
        uses[release] = uses.get(release, 0) + (group_of == group) * exposures.groups[group].steps
    return uses


def check_terms(plan: Plan, terms: Terms) -> None:
    privacy = protection(plan)
    if privacy is None:
        if not terms.no_privacy:
            raise InputError("the run promises no privacy, and its terms.no_privacy is not true")
        return
    multiplier = privacy.account.release.multiplier
    if privacy.terms.trust != "local" and not terms.central_noise:
        raise InputError("the server is to add the noise, and its terms.central_noise is not true")
    if privacy.terms.unit != terms.unit:
        raise InputError(
            f'the run protects each {privacy.terms.unit}, and its terms.unit is "{terms.unit}"'
        )
    if multiplier < terms.min_noise_multiplier * (1 - 1e-6):
        raise InputError(
            f"the run's noise multiplier is {multiplier:.4g}, below its "
            f"terms.min_noise_multiplier of {terms.min_noise_multiplier:.4g}"
        )


class GuardedBlock:
    def __init__(self, folder: NodeFolder, run: str, plan: Plan, rows: Rows) -> None:
        settings = folder.settings()
        self.clients, self._size = settings.hosted, plan.model.size
        check_terms(plan, settings.terms)
        self._privacy = protection(plan)
        if privacy := self._privacy:
            self._per_round = uses_per_round(privacy, self.clients)
            planned = {release: n * privacy.cap for release, n in self._per_round.items()}
        else:
            planned = {Release("gaussian", 0.0): np.zeros(len(self.clients), np.int64)}
            self._per_round = {release: n + 1 for release, n in planned.items()}
        hidden = neighbours(privacy) if privacy else UNPROTECTED
        self._ledger = Ledger(folder.ledger, settings.terms, run, hidden, planned)
        # Its own key, and its own count of answers: no seed, and no round asked for twice, can
        # make a batch or a noise vector known or come again.
        unseeded = replace(plan, scenario=plan.scenario.model_copy(update={"seed": None}))
        self._block = Block(Stack([unseeded]), rows, self.clients, Randomness(None))
        self._answers = itertools.count(1)

    def answer(self, round: int, w: NDArray[Any], members: Ints | None) -> NDArray[Any]:
        if w.shape != (1, self._size) or not np.isfinite(w).all():
            raise InputError("the request's model is not one finite vector of the planned size")
        asked = self._asked(members)
        uses = {release: n * asked for release, n in self._per_round.items()}
        # In a secret sample a client pays for rounds that it never hears of, so for all at once.
        self._ledger.charge(round, None if self._privacy and self._privacy.hides_cohort else uses)
        return self._block.answer(next(self._answers), w, members)

    def _asked(self, members: Ints | None) -> Ints:
        """1 for each hosted client that is in the cohort."""
        if members is None:
            return np.ones(len(self.clients), np.int64)
        named = members[members != ABSENT] - self.clients.start
        fits = members.dtype == np.int64 and members.shape[:-1] == (1,)
        fits = fits and members.size <= len(self.clients)
        if not (fits and ((named >= 0) & (named < len(self.clients))).all()):
            raise InputError("the request's cohort is not a list of its own clients")
        asked = np.bincount(named, minlength=len(self.clients))
        if asked.max() > 1:
            raise InputError("the request's cohort names a client twice")
        return asked

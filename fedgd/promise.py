"""The part of a run's summary that is known beforehand. `fedgd plan --json` prints it."""

import math
from importlib.metadata import version
from typing import Any

import numpy as np

from fedgd.data.federation import Federation
from fedgd.folder import FORMAT
from fedgd.planning import Plan
from fedgd.privacy.statement import neighbours, statement
from fedgd.reporting.findings import Summary
from fedgd.theory.bounds import BOUNDS, Bound, finite_second_moment, second_moment_bound, tightest
from fedgd.theory.optimum import Optimum
from fedgd.theory.problem import Problem


def strict(value: Any) -> Any:
    """As strict JSON holds it: what is not finite is null."""
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def promise(plan: Plan, federation: Federation) -> Summary:
    scenario, facts, p = plan.scenario, plan.facts, plan.problem
    source = scenario.data.source
    no_second_moment = finite_second_moment(p)
    extended = tightest(p, extended=True)
    summary: Summary = strict(
        {
            "format": FORMAT,
            "version": version("fedgd"),
            "title": scenario.title,
            "rounds": plan.rounds,
            "rounds_planned": plan.rounds,
            "rounds_asked": None if scenario.rounds == "auto" else scenario.rounds,
            "repeats": plan.repeats,
            "seed": scenario.seed,
            "seconds_per_round": None,
            "stopped": None,
            "data": {
                "source": f"{len(source)} files" if isinstance(source, tuple) else str(source),
                "shape": facts.shape,
                "labels": facts.labels,
                "credit": federation.credit,
                "notes": federation.notes,
            },
            "clients": {
                "names": facts.clients,
                "sizes": facts.sizes,
                "per_round": plan.estimator.cohorts.size,
                "dropout": scenario.clients.dropout,
                "batch": None if plan.estimator.batches.full else scenario.clients.batch,
            },
            "model": {
                "name": plan.model.name,
                "parameters": plan.model.size,
                "gradients": plan.model.method,
                "l2": p.l2,
                "saved": "averaged iterate" if plan.iterate_weights.any() else "last iterate",
            },
            "noise": scenario.noise.kind if scenario.noise else None,
            "server": {
                "optimizer": scenario.server.optimizer,
                "step": p.step,
                "schedule": p.schedule,
                "radius": p.radius,
            },
            "constants": {
                "gradient_bound": plan.model.constants(p.radius).gradient_bound,
                "smoothness": p.smoothness,
                "strong_convexity": p.strong_convexity,
                "distance": p.distance,
                "starting_gap": p.starting_gap,
                "variance": p.variance,
                "second_moment": p.second_moment,
            },
            "final": {"objective": None, "test_accuracy": None},
            "optimum": describe_optimum(plan.optimum),
            "second_moment": {
                "bound": p.second_moment,
                "measured": None,
                "verdict": "not applicable" if no_second_moment else None,
                "reason": no_second_moment,
            },
            "guarantee": _guarantee(plan),
            "second_moment_guarantee": _entry(second_moment_bound(p), p),
            "extended_bound": _entry(extended, p) if extended else None,
            "bounds": [_entry(b, p) for b in BOUNDS if p.clipping or not b.extended],
            "privacy": _privacy(plan),
        }
    )
    return summary


def describe_optimum(optimum: Optimum | None) -> Summary:
    keys = ("objective", "lower_bound", "on_boundary")
    return {key: getattr(optimum, key) if optimum else None for key in keys}


def _entry(bound: Bound, p: Problem) -> Summary:
    obstacle = bound.obstacle(p)
    on_gap = not obstacle and bound.quantity.measure == "gap"
    return {
        "name": bound.name,
        "formula": bound.formula,
        "quantity": bound.quantity.words,
        "bound": None if obstacle else bound.final(p),
        "measured": None,
        "verdict": "not applicable" if obstacle else None,
        "reason": obstacle,
        # C is at least the starting gap. Whether a lower bound is under that too, the run tells.
        "informative": False if on_gap and bound.final(p) >= p.starting_gap > 0 else None,
    }


def _guarantee(plan: Plan) -> Summary:
    p = plan.problem
    if plan.guarantee:
        return _entry(plan.guarantee, p)
    return _entry(second_moment_bound(p), p) | dict.fromkeys(("name", "formula", "quantity"))


def _privacy(plan: Plan) -> Summary | None:
    privacy = plan.privacy
    if privacy is None:
        return None
    terms, account, cohorts = privacy.terms, privacy.account, plan.estimator.cohorts
    releases = [account.release_of(exposure) for exposure in account.exposures.worst]
    # A secret cohort is thinned by dropouts too, which the account does not count on.
    thinned = privacy.secret_cohort and cohorts.survival < 1
    uses = privacy.cap * max(exposure.steps for exposure in account.exposures.worst)
    tight = all(r.is_tight(uses, account.delta) for r in releases) and not (
        account.exposures.merged or thinned
    )
    seeded = plan.scenario.seed is not None
    return {
        "epsilon": privacy.epsilon,
        "target": terms.epsilon,
        "delta": privacy.delta,
        "unit": terms.unit,
        "trust": terms.trust,
        "mechanism": terms.mechanism,
        "noise_multiplier": account.release.multiplier,
        "clip": privacy.clip,
        "clip_rule": terms.clip if isinstance(terms.clip, str) else None,
        "neighbours": neighbours(privacy),
        "sampling_rate": max(release.rate for release in releases),
        "rounds_cap": privacy.cap,
        "min_clients": cohorts.quorum or None,
        "accounting": "tight" if tight else "upper bound",
        "simulated": seeded,
        "statement": statement(privacy, seeded, plan.repeats, cohorts.quorum),
    }

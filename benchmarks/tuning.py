"""The automatic settings against the best of a 100-point grid, in test accuracy or R².

    python benchmarks/tuning.py [--data FOLDER] [--cache FILE] [CASE ...]

FOLDER holds heart/flamby-split.csv and tables/{adult-train,adult-test,abalone,horse-colic}.csv,
all from the UCI repository; without it, the cases that need them are left out. The grid's winner
is measured again, as the rule is, on a seed that did not choose it.
"""

import argparse
import csv
import itertools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedgd import load_scenario
from fedgd.data import load_federation
from fedgd.data.federation import Rows
from fedgd.models import build_model
from fedgd.observer.trace import Trace
from fedgd.outcome import Outcome
from fedgd.planning import make_plan
from fedgd.randomness import Randomness
from fedgd.rounds.descent import Descent
from fedgd.rounds.stack import Stack, stackable
from fedgd.studies.batch import descend
from fedgd.theory import tuning

EPSILONS = (0.5, 1.0, 4.0)
ROUNDS = (10, 30, 100, 300, 1000)
CLIPS = (1, 1 / 3, 1 / 10, 1 / 30)
"""Over the longest gradient at the start."""
RADII = (1, 1 / 2, 1 / 4, 1 / 10)
"""Over the widest automatic radius."""
PACES = {"accurate": (0.05, 0.15, 0.5, 1.5, 5), "unbiased": (0.05, 0.2, 0.8, 3, 12)}
"""The step, times M and the clip's share."""


def table(path, target, columns, ranges, **keys):
    """Every column without a range is a category, with the levels of the public file."""
    with path.open() as file:
        rows = [row for row in csv.reader(file, skipinitialspace=True) if row]
    levels = {name: sorted(set(cells) - {"?"}) for name, cells in zip(columns, zip(*rows))}  # noqa: B905
    plain = {*ranges, *keys.get("ignore", ()), *[target] * ("positive" in keys)}
    categories = {name: levels[name] for name in columns if name not in plain}
    data = {"source": str(path), "target": target, "columns": columns, "ranges": ranges}
    return {**data, "categories": categories, **keys}


def files(folder):
    hospitals = {
        "source": str(folder / "heart/flamby-split.csv"), "target": "disease", "positive": [1],
        "client_column": "hospital", "split_column": "split",
        "ranges": {"age": [25, 80], "trestbps": [80, 200], "chol": [0, 600], "thalach": [60, 210],
                   "oldpeak": [-3, 6], "sex": [0, 1], "fbs": [0, 1], "exang": [0, 1]},
        "categories": {"cp": [1, 2, 3, 4], "restecg": [0, 1, 2]},
    }  # fmt: skip
    adult = table(
        folder / "tables/adult-train.csv", "income",
        ["age", "workclass", "fnlwgt", "education", "years", "marital", "occupation",
         "relationship", "race", "sex", "gain", "loss", "hours", "country", "income"],
        {"age": [17, 90], "years": [1, 16], "gain": [0, 20000], "loss": [0, 4000],
         "hours": [1, 99]},
        ignore=["fnlwgt"], positive=[">50K", ">50K."], test=str(folder / "tables/adult-test.csv"),
    )  # fmt: skip
    sizes = {
        "length": [0, 0.9], "diameter": [0, 0.7], "height": [0, 0.3], "whole": [0, 2.5],
        "shucked": [0, 1.2], "viscera": [0, 0.6], "shell": [0, 0.8], "rings": [1, 25],
    }  # fmt: skip
    abalone = table(folder / "tables/abalone.csv", "rings", ["sex", *sizes], sizes)
    sexes = table(folder / "tables/abalone.csv", "sex", ["sex", *sizes], sizes)
    signs = {"c3": [35, 41], "c4": [30, 150], "c5": [8, 80], "c18": [25, 75], "c19": [3, 90]}
    colic = table(
        folder / "tables/horse-colic.csv", "c23", [f"c{i}" for i in range(28)], signs,
        ignore=["c2", "c15", "c21", "c22", "c24", "c25", "c26", "c27"],
    )  # fmt: skip
    return {
        "hospitals": {"data": hospitals, "privacy.delta": 1e-4},
        "adult": {"data": adult},
        "abalone-sex": {"data": sexes},
        "horse-colic": {"data": colic, "clients.count": 3},
        "abalone": {"data": abalone},
    }


def cases(folder):
    cancer, by_client = {"data.source": "breast-cancer"}, {"privacy.unit": "client"}
    diabetes = {"data.source": "diabetes", "clients.count": 3}
    return (files(folder) if folder else {}) | {
        "breast-cancer": cancer,
        "digits": {"data.source": "digits"},
        "wine": {"data.source": "wine", "clients.count": 3},
        "l2": cancer | {"model.l2": 0.03},
        "hinge": cancer | {"model.name": "hinge"},
        "sigmoid": cancer | {"model.name": "sigmoid"},
        "least-squares": diabetes,
        "huber": diabetes | {"model.name": "huber"},
        "central": cancer | {"privacy.trust": "central"},
        "laplace": cancer | {"privacy.mechanism": "laplace", "clients.count": 2},
        "batches": cancer | {"clients.batch": 16, "clients.count": 3},
        "sampled": cancer | {"clients.per_round": 3},
        "client-central": cancer | by_client | {"clients.count": 100, "privacy.trust": "central"},
        "client-local": cancer | by_client | {"clients.count": 455},
        "duchi": cancer | by_client | {"clients.count": 455, "privacy.mechanism": "duchi"},
    }


class Case:
    def __init__(self, keys):
        base = {"data": {}, "rounds": "auto", "observe_every": 0, "privacy": {"epsilon": 1.0}}
        self.scenario = load_scenario(base, keys)
        self.federation = load_federation(self.scenario)
        # Without training rows the observer spends nothing on f and f*.
        self.test_only = replace(self.federation, train=Rows(np.empty(0), np.empty(0)))
        self.model = build_model(self.scenario, self.federation.facts)
        work = len(self.federation.train) * self.model.outputs
        self.repeats = int(np.clip(6000 / work, 1, 4))

    def plan(self, keys):
        return make_plan(load_scenario(self.scenario, keys), self.federation.facts, self.model)

    def scores(self, settings, seed, repeats):
        """Each setting's mean score."""
        plans = [self.plan(keys | {"seed": seed, "repeats": repeats}) for keys in settings]
        found = np.empty(len(plans))
        for group in stackable(plans):
            descent = Descent(Stack([plans[i] for i in group]), Randomness(seed))
            descend(descent, self.federation, lambda: None)
            for index, i in enumerate(group):
                final = Outcome(descent, index, Trace(plans[i], self.test_only)).scores()
                names = ("mean_client_accuracy", "test_accuracy", "test_r2")
                found[i] = next(final[name] for name in names if final[name] is not None).mean()
        return 100 * found

    def grid(self, epsilon, clip):
        longest, smoothness = tuning.scales(self.model)
        radius, terms = tuning.wide_radius(self.model), {"privacy.epsilon": epsilon}
        for rounds, pace, share in itertools.product(
            ROUNDS, PACES[clip], CLIPS if clip == "accurate" else RADII
        ):
            keys = terms | {"rounds": rounds, "server.step": pace / smoothness}
            if clip == "accurate":
                step = pace / smoothness / share
                yield keys | {"privacy.clip": share * longest, "server.step": step}
            elif self.plan(keys := keys | {"server.radius": share * radius}).guarantee:
                yield keys

    def winners(self, clip):
        """For each ε, the best setting of the grid."""
        grids = [list(self.grid(epsilon, clip)) for epsilon in EPSILONS]
        if not all(grids):
            return None
        # A first pass keeps the likely winners, and a second with more repeats picks among them.
        for seed, repeats, kept in ((1, self.repeats, 6), (2, 6 * self.repeats, 1)):
            found = self.scores([keys for grid in grids for keys in grid], seed, repeats)
            parts = np.split(found, np.cumsum([len(grid) for grid in grids])[:-1])
            grids = [
                [g[i] for i in np.argsort(-p)[:kept]] for g, p in zip(grids, parts, strict=True)
            ]
        return [grid[0] for grid in grids]

    def measure(self, settings):
        return self.scores(settings, 3, 40 if len(self.federation.train) < 10_000 else 5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CASE")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--cache", type=Path, help="keeps the grids' winners between calls")
    options = parser.parse_args()
    known = cases(options.data)
    cache = options.cache
    winners = json.loads(cache.read_text()) if cache and cache.exists() else {}
    print("| case | clip |", *(f"ε = {epsilon:g} |" for epsilon in EPSILONS))
    print("|---" * (2 + len(EPSILONS)) + "|")
    for name in options.names or known:
        case = Case(known[name])
        for clip in PACES:
            if (key := f"{name} {clip}") not in winners:
                winners[key] = case.winners(clip)
                if cache:
                    cache.write_text(json.dumps(winners))
            if winners[key]:
                rule = [{"privacy.epsilon": epsilon, "privacy.clip": clip} for epsilon in EPSILONS]
                pairs = zip(case.measure(rule), case.measure(winners[key]), strict=True)
                cells = (f"{own:.1f} ({own - best:+.1f}) |" for own, best in pairs)
                print(f"| {name} | {clip} |", *cells, flush=True)


if __name__ == "__main__":
    main()

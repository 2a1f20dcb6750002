"""Where a run's time goes: each model, mechanism and verb, and each size grown tenfold.

    python benchmarks/scaling.py [WORD ...]      the cases whose names have any of these words

Each case is one change to a run on random rows, in a process of its own. Figures are CPU seconds on
one thread, which other work on the machine disturbs least. commands.py has the start-up.
"""

import collections
import multiprocessing
import pkgutil
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import fedgd

PHASES = {
    "load": ["simulation.load_federation"],
    "plan": ["simulation.make_plan"],
    "optimum": ["theory.optimum._solve"],
    "rounds": ["training.Training.run"],
    "observer": ["observer.trace.Trace.see"],
    "checks": ["outcome.Outcome.summary", "outcome.Outcome.history"],
    "folder": ["result.Result.save", "training.Training._save"],
}
BASE = {"rows": 5000, "columns": 20, "clients.count": 20, "rounds": 200, "repeats": 10}
PRIVATE = {"privacy.epsilon": 2.0}
SAMPLED = PRIVATE | {"clients.batch": 16}
CASES = {"base": {"noise.scale": 0.1}, "exact": {"repeats": 1}, "private": PRIVATE}
CASES |= {"sampled": SAMPLED, "opacus": SAMPLED | {"privacy.backend": "opacus"}}
for name in ("least-squares", "huber", "softmax", "hinge", "sigmoid"):
    CASES[f"model {name}"] = CASES["base"] | {"model.name": name}
for kind in ("laplace", "uniform", "sphere", "rand-k", "qsgd"):
    CASES[f"noise {kind}"] = {"noise.kind": kind}
for unit in ("record", "client"):
    for trust in ("local", "central", "distributed"):
        CASES[f"{unit} {trust}"] = SAMPLED | {"privacy.unit": unit, "privacy.trust": trust}
        CASES[f"{unit} {trust}"] |= {"clients.per_round": 10, "clients.partition": "quantity"}
        if unit == "client":
            CASES[f"{unit} {trust}"] |= {"clients.batch": None}
CASES["client fixed"] = CASES["client central"] | {"clients.sampling": "fixed"}
CASES["client duchi"] = CASES["client local"] | {"privacy.mechanism": "duchi"}
CASES["record laplace"] = CASES["record local"] | {"privacy.mechanism": "laplace"}
CASES["automatic rounds"] = CASES["record central"] | {"rounds": "auto"}
for verb in ("plan", "audit", "sweep", "predict"):
    CASES[f"verb {verb}"] = SAMPLED | {"verb": verb}
for name in [*CASES]:
    if name in ("base", "exact", "sampled", "model softmax", "model hinge") or "verb" in name:
        CASES |= {f"{name}, 10x {key}": CASES[name] | {key: 10 * BASE[key]} for key in BASE}


def scenario(changes):
    rng, keys = np.random.default_rng(0), BASE | changes
    x = rng.uniform(-1, 1, (keys.pop("rows"), keys.pop("columns")))
    scores = x @ rng.normal(size=(x.shape[1], 5)) + rng.normal(size=(len(x), 5))
    name = keys.setdefault("model.name", "logistic")
    data = {"ranges": {"*": [-1, 1]}}
    if name in ("least-squares", "huber"):
        data["source"] = (x, np.tanh(scores[:, 0]))
    else:
        classes = 5 if name == "softmax" else 2
        data |= {
            "source": (x, scores[:, :classes].argmax(1)),
            "categories": {"y": [*range(classes)]},
        }
    return fedgd.load_scenario({"data": data}, keys), x


def time_phases(spent):
    """Time spent in a phase within another counts for the inner one."""
    stack, since = ["other"], [time.process_time()]

    def switch():
        spent[stack[-1]] += time.process_time() - since[0]
        since[0] = time.process_time()

    def timed(phase, function):
        def call(*args, **kwargs):
            switch()
            stack.append(phase)
            try:
                return function(*args, **kwargs)
            finally:
                switch()
                stack.pop()

        return call

    for phase, places in PHASES.items():
        for owner, name in (place.rsplit(".", 1) for place in places):
            found = pkgutil.resolve_name(f"fedgd.{owner}")
            setattr(found, name, timed(phase, getattr(found, name)))
    return switch


def measure(name):
    changes, spent = dict(CASES[name]), collections.Counter()
    verb = changes.pop("verb", "run")
    loaded, x = scenario(changes)
    trained = fedgd.run(loaded, {"rounds": 1}) if verb == "predict" else None
    with tempfile.TemporaryDirectory() as folder:
        out, stop = Path(folder, "out"), time_phases(spent)
        {
            "run": lambda: fedgd.run(loaded, out=out),
            "plan": lambda: fedgd.plan(loaded, forecast=True),
            "audit": lambda: fedgd.audit(loaded),
            "sweep": lambda: fedgd.sweep(loaded, {"privacy.epsilon": [0.5, 2, 8]}, out=out),
            "predict": lambda: fedgd.predict(trained, x),
        }[verb]()
        stop()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    figures = [sum(spent.values()), *(spent[phase] for phase in (*PHASES, "other")), peak]
    print(f"{name:34}" + "".join(f"{figure:9.2f}" for figure in figures), flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:  # so that no case pays for an import
        fedgd.run(scenario(SAMPLED | {"rounds": 3})[0], out=Path(folder, "out"))
    print(" " * 34 + "".join(f"{title:>9}" for title in ("all", *PHASES, "other", "peak GB")))
    for case in CASES:
        if any(word in case for word in sys.argv[1:] or [""]):
            process = multiprocessing.get_context("fork").Process(target=measure, args=(case,))
            process.start()
            process.join()

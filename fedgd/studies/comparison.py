"""Finished runs side by side: what differs in their scenarios, and what came of it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes

from fedgd import checkpoint, folder
from fedgd.errors import InputError
from fedgd.reporting.figures import Columns, known, logarithmic
from fedgd.reporting.findings import Summary, number, upward, verdict
from fedgd.studies import plots
from fedgd.studies.conclusions import MAX_LINES, NAMES, SPENDING, shown
from fedgd.studies.settings import label
from fedgd.studies.study import RECORDS, SCORES


@dataclass(frozen=True)
class Run:
    name: str
    scenario: dict[str, Any]
    """By dotted key."""
    summary: Summary
    columns: Columns

    def score(self, name: str) -> float | None:
        found: float | None = self.summary["final"].get(name)
        return found


def read_runs(paths: list[Path]) -> list[Run]:
    """Each is named by as much of its path as tells it from the others."""
    whole = [path.resolve() for path in paths]
    if len(set(whole)) < len(whole):
        raise InputError(f"{max(whole, key=whole.count)} is named twice")
    distinct = len({path.name for path in whole}) == len(whole)
    runs = []
    for path, resolved in zip(paths, whole, strict=True):
        if (path / RECORDS).exists():
            raise InputError(f"{path} is a sweep, which has its own report; compare run folders")
        name = resolved.name if distinct else str(resolved.relative_to(os.path.commonpath(whole)))
        summary, scenario = folder.read_summary(path), checkpoint.stored_scenario(path)
        runs.append(Run(name, checkpoint.flat(scenario), summary, folder.read_history(path)))
    return runs


def _differing(runs: list[Run]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.scenario)
    first = runs[0].scenario
    return [
        key
        for key in keys
        if not key.startswith(("title", "sweep."))
        and any(run.scenario.get(key) != first.get(key) for run in runs)
    ]


def _epsilon(run: Run) -> str:
    epsilon = (run.summary["privacy"] or {}).get("epsilon")
    return "no privacy" if epsilon is None else f"ε = {upward(epsilon)}"


def findings(runs: list[Run]) -> list[str]:
    quality = ("mean_client_accuracy", *SCORES[2:], "objective")
    score = next((s for s in quality if all(run.score(s) is not None for run in runs)), None)
    if score is None:
        return ["These runs have no score in common."]
    ranked = sorted(runs, key=lambda run: run.score(score) or 0, reverse=score != "objective")
    best, worst = (
        f"{run.name} ({shown(score, run.score(score) or 0)}, {_epsilon(run)})"
        for run in (ranked[0], ranked[-1])
    )
    if ranked[0].score(score) == ranked[-1].score(score):
        return [f"Every run has the {NAMES[score]} {shown(score, runs[0].score(score) or 0)}."]
    return [f"The {NAMES[score]} is best in {best} and worst in {worst}."]


def notes(runs: list[Run]) -> list[str]:
    found, keys = [], _differing(runs)
    if any(key.startswith("data.") for key in keys):
        found.append("The runs' [data] tables differ, so their scores may not be comparable.")
    if any(key.startswith(("model.", "clients.weights", "server.radius")) for key in keys):
        found.append("The runs minimise different objectives; each excess loss is over its own f*.")
    if len(runs) > MAX_LINES:
        found.append(f"The figure shows the first {MAX_LINES} of {len(runs)} runs.")
    return found + [SPENDING] * any(run.summary["privacy"] for run in runs)


def table(runs: list[Run]) -> list[list[str]]:
    """A column for each run: its results, then the keys that differ."""

    def row(name: str, cell: Callable[[Run], str]) -> list[str]:
        return [name, *map(cell, runs)]

    def scores(name: str) -> list[str]:
        return row(NAMES[name], lambda r: "" if (v := r.score(name)) is None else shown(name, v))

    def values(key: str) -> list[str]:
        return row(key, lambda run: label(run.scenario.get(key, "left out")))

    return [
        row("", lambda run: run.name),
        row("spent", _epsilon),
        *(cells for cells in map(scores, SCORES) if any(cells[1:])),
        row("guarantee", lambda run: verdict(run.summary)),
        row("bound", lambda run: number(run.summary["guarantee"]["bound"])),
        row("rounds done", lambda run: f"{run.summary['rounds']:,}"),
        row("step", lambda run: number(run.summary["server"]["step"])),
        *map(values, _differing(runs)),
    ]


def curves(runs: list[Run], path: Path) -> plots.Picture | None:
    runs = runs[:MAX_LINES]
    loss = "gap" if all("gap" in run.columns for run in runs) else "objective"
    titles = {loss: NAMES[loss], "test_accuracy": "test accuracy", "epsilon": "ε spent"}
    names = [name for name in titles if any(name in run.columns for run in runs)]

    def draw(panels: list[Axes]) -> plots.Legend:
        for plot, name in zip(panels, names, strict=True):
            for index, run in enumerate(runs):
                if name in run.columns:
                    plot.plot(*known(run.columns, name), **plots.look(index), markevery=0.25)
            plot.set(xlabel="round", ylabel=titles[name])
            logarithmic(plot, "xy" if name == loss else "x")
        return [(run.name, plots.look(index)) for index, run in enumerate(runs)]

    caption = "Each round's iterate, before any averaging: means over each run's repeats."
    return plots.publish(path, "comparison", caption, len(names), draw) if names else None

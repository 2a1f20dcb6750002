"""The verb `sweep`: every setting of a scenario, with repeats, sharing all that they can."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedgd import checkpoint, folder
from fedgd.data import fingerprint, load_federation
from fedgd.data.federation import Federation
from fedgd.errors import FedgdError, InputError
from fedgd.models import build_model
from fedgd.models.linear import Linear
from fedgd.observer.trace import Trace
from fedgd.outcome import Outcome
from fedgd.planning import Plan, make_plan, pooled_objective
from fedgd.reporting import findings
from fedgd.scenario import Scenario
from fedgd.scenario.data import InMemory
from fedgd.scenario.files import Source, to_toml
from fedgd.studies import conclusions, reports
from fedgd.studies.batch import Batcher
from fedgd.studies.settings import Setting, expand
from fedgd.studies.study import RECORDS, SCORES, TABLE, Record, Study, read_records
from fedgd.theory.bounds import LAST_GAP
from fedgd.theory.objective import Objective
from fedgd.theory.optimum import Optimum, find_optimum
from fedgd.theory.verdict import REPEATS_FOR_A_VERDICT

if TYPE_CHECKING:
    import pandas

OnProgress = Callable[[float, int], object]
"""Told how many settings' worth of work is done, and of how many."""
CURVE_POINTS = 80


def sweep(
    scenario: Source = None,
    over: Mapping[str, Iterable[Any]] | None = None,
    set: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    on_progress: OnProgress | None = None,
) -> "pandas.DataFrame":  # noqa: UP037 (unquoted, it breaks inspect.signature)
    """Run every combination of the values in `over`, such as {"privacy.epsilon": [0.5, 1, 2]}.

    The table has a row for each setting and repeat. A setting that failed has one row, with its
    `error`. `table.attrs["findings"]` holds the report's sentences. With `out` it writes a folder.
    """
    import pandas

    path = None if out is None else Path(out)
    study, settings = conduct(scenario, over or {}, set or {}, path, resume, on_progress)
    table = pandas.DataFrame([settings[record.number].values | row for record, row in study.rows()])
    table.attrs["findings"] = conclusions.findings(study)
    return table


def conduct(
    source: Source, over: Mapping[str, Iterable[Any]], fixed: Mapping[str, Any], path: Path | None,
    resume: bool, on_progress: OnProgress | None,
) -> tuple[Study, list[Setting]]:  # fmt: skip
    begun = checkpoint.begun(path, resume)
    if resume and path and source is None and not over:
        source = checkpoint.stored_scenario(path)
    whole, settings = expand(source, over, fixed)
    scenarios = [s.scenario for s in settings if isinstance(s.scenario, Scenario)]
    if all(scenario.seed is None and scenario.privacy is None for scenario in scenarios):
        whole, settings = expand(source, over, {**fixed, "seed": checkpoint.kept_seed(begun)})
    if begun:
        checkpoint.check_unchanged(begun, whole)
    elif path and (path / RECORDS).exists() and not (path / TABLE).exists():
        raise InputError(f"{path} holds an unfinished sweep; add --resume, or choose another --out")
    elif path:
        folder.refuse_if_used(path)

    with folder.held(path, resume) if path else contextlib.nullcontext():
        sweeper = Sweeper(settings, path, on_progress)
        if path:
            folder.write(path / folder.SCENARIO, to_toml(whole))
            (path / RECORDS).touch()
        sweeper.run()
        study = Study(whole.title, [sweeper.records[n] for n in range(len(settings))])
        if not any(record.asked for record in study.done):
            if path:  # nothing is worth keeping, and the mended command may use the same folder
                folder.remove(path, RECORDS, folder.SCENARIO, folder.CHECKPOINT)
            raise sweeper.errors[min(sweeper.errors)]
        if path:
            reports.write_study(study, path)
            folder.remove(path, folder.CHECKPOINT)
    return study, settings


class Sweeper:
    """Runs the settings that have no result yet. One federation is in memory at a time."""

    def __init__(
        self, settings: list[Setting], path: Path | None, on_progress: OnProgress | None
    ) -> None:
        self.settings, self.path, self.on_progress = settings, path, on_progress
        stored = read_records(path) if path else {}
        self.records = {number: record for number, record in stored.items() if not record.error}
        self.errors: dict[int, FedgdError] = {}

    def run(self) -> None:
        groups: list[tuple[object, dict[int, Scenario]]] = []
        for number, setting in enumerate(self.settings):
            if isinstance(setting.scenario, InputError):
                self._fail(number, setting.scenario)
                continue
            rows = _rows_of(setting.scenario)
            if (group := next((group for key, group in groups if key == rows), None)) is None:
                groups.append((rows, group := {}))
            group[number] = setting.scenario
        for _, group in groups:
            try:
                federation = load_federation(next(iter(group.values())))
            except FedgdError as error:
                for number in group.keys() - self.records.keys():
                    self._fail(number, error)
            else:
                self._run_on(federation, group)

    def _run_on(self, federation: Federation, scenarios: dict[int, Scenario]) -> None:
        model = next(iter(scenarios.values())).model
        data = fingerprint(federation) + checkpoint.code_hash(model) if self.path else ""
        kept = [self.records[number] for number in scenarios if number in self.records]
        if any(record.facts["data"] != data for record in kept):
            raise InputError(f"cannot resume {self.path}: its data or model file have changed")
        planner, plans = Planner(federation), {}
        for number in sorted(scenarios.keys() - self.records.keys()):
            try:
                plans[number] = planner.plan(scenarios[number])
            except FedgdError as error:
                self._fail(number, error)
        once = {number: _once(plan) for number, plan in plans.items() if _deterministic(plan)}
        for outcomes in Batcher(federation, self.path, data, self._tell).outcomes(plans | once):
            for number, outcome in outcomes.items():
                if isinstance(outcome, FedgdError):
                    self._fail(number, outcome)
                else:
                    copies = plans[number].repeats if number in once else 1
                    self._keep(_record(number, self.settings[number], outcome, copies, data))

    def _fail(self, number: int, error: FedgdError) -> None:
        setting, self.errors[number] = self.settings[number], error
        self._keep(Record(number, setting.labels, setting.asked, str(error)))

    def _keep(self, record: Record) -> None:
        self.records[record.number] = record
        if self.path:
            record.append_to(self.path)
        self._tell(0)

    def _tell(self, under_way: float) -> None:
        if self.on_progress:
            self.on_progress(len(self.records) + under_way, len(self.settings))


class Planner:
    """Plans on one federation. Those with the same objective and ball share one f*."""

    def __init__(self, federation: Federation) -> None:
        self.federation = federation
        self._optima: dict[object, Optimum | None] = {}

    def plan(self, scenario: Scenario) -> Plan:
        facts, rows = self.federation.facts, self.federation.train
        model = build_model(scenario, facts)

        def solve(objective: Objective, radius: float) -> Optimum | None:
            key = (scenario.model, objective.weights.tobytes(), radius)
            if key not in self._optima:
                self._optima[key] = find_optimum(objective, radius)
            return self._optima[key]

        if isinstance(model, Linear) and not scenario.repeats:
            scenario = scenario.model_copy(update={"repeats": REPEATS_FOR_A_VERDICT})
        plan = make_plan(scenario, facts, model, rows, solve)
        if not isinstance(model, Linear):
            return plan
        # The plan is complete, so the observer's f* can no longer shape a private run.
        optimum = solve(pooled_objective(scenario, facts, model, rows), plan.problem.radius)
        return replace(plan, optimum=optimum)


def _deterministic(plan: Plan) -> bool:
    return plan.problem.exact and isinstance(plan.model, Linear)


def _once(plan: Plan) -> Plan:
    """Every repeat would be the same. Its bound is checked in each round, so it needs no looks."""
    looks = {"observe_every": 0} if plan.guarantee and plan.optimum else {}
    return replace(plan, repeats=1, scenario=plan.scenario.model_copy(update=looks))


def _rows_of(scenario: Scenario) -> object:
    """All that decides how a scenario's rows are read, coded and dealt."""
    data = {key: id(v.value) if isinstance(v, InMemory) else v for key, v in scenario.data}
    dealing = scenario.clients.dealing
    # The model and its loss decide whether the target is coded as classes or as a number.
    return data, dealing, scenario.model.model_copy(update={"l2": 0.0}), scenario.privacy is None


def _record(number: int, setting: Setting, outcome: Outcome, copies: int, data: str) -> Record:
    plan, summary = outcome.plan, outcome.summary(probe=False)
    privacy, entry = summary["privacy"] or {}, summary["extended_bound"] or summary["guarantee"]
    facts = {
        # The summary's ε is that of the first repeat's cohorts; the plan's covers every repeat.
        "epsilon": plan.privacy.epsilon
        if plan.privacy and privacy["epsilon"] is not None
        else None,
        **{key: privacy.get(key) for key in ("delta", "noise_multiplier", "clip", "unit", "trust")},
        "rounds_run": summary["rounds"],
        "step": summary["server"]["step"],
        "radius": summary["server"]["radius"],
        "bound": entry["bound"],
        "bound_on": None if entry["bound"] is None else entry["quantity"],
        "measured": entry["measured"],
        "informative": entry["informative"],
        "extended": summary["extended_bound"] is not None,
        "verdict": findings.verdict(summary),
        "optimum": summary["optimum"]["objective"],
        "subject": conclusions.subject(summary),
        "credit": summary["data"]["credit"],
        "notes": summary["data"]["notes"],
        "seed": summary["seed"],
        "data": data,
    }
    found = outcome.scores()
    scores = {key: v.tolist() * copies for key in SCORES if (v := found[key]) is not None}
    curve = _curve(outcome.trace)
    return Record(number, setting.labels, setting.asked, None, facts, scores, curve)


def _curve(trace: Trace) -> dict[str, list[float]]:
    if trace.optimum and trace.bounds:
        rounds, gaps = trace.curve(LAST_GAP)
        objectives = gaps + trace.optimum.lower_bound
    else:
        rounds, objectives = (part[1:] for part in trace.at_looks("objective"))
    kept = _thinned(len(rounds))
    curve = {"round": rounds[kept], "objective": objectives[kept].mean(axis=1)}
    if trace.optimum:
        curve["gap"] = np.maximum(curve["objective"] - trace.optimum.lower_bound, 0)
    return {name: values.tolist() for name, values in curve.items()}


def _thinned(count: int) -> list[int]:
    """Places spread evenly on a logarithmic axis."""
    if count <= CURVE_POINTS:
        return list(range(count))
    return sorted({round(count ** (i / CURVE_POINTS)) - 1 for i in range(CURVE_POINTS + 1)})

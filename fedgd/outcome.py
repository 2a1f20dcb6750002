"""A run's summary and history: its promise, filled in with what happened."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np

from fedgd.models.linear import Linear
from fedgd.observer.bias import Probe
from fedgd.observer.trace import Trace
from fedgd.planning import Plan
from fedgd.promise import describe_optimum, promise, strict
from fedgd.randomness import Floats, Ints
from fedgd.reporting.findings import Summary
from fedgd.rounds.descent import Descent
from fedgd.rounds.server import Fault
from fedgd.theory.bounds import BY_NAME, Bound, second_moment_bound
from fedgd.theory.verdict import Verdict, judge_repeats, judge_rounds

Columns = dict[str, Floats]
"""One value a round, NaN where there is none."""

OBSERVED_KEYS = (
    "start", "final", "optimum", "guarantee", "second_moment_guarantee", "extended_bound", "bounds",
    "estimate", "unbiasedness", "clipping", "clients.label_counts",
)  # fmt: skip
OBSERVED_COLUMNS = {
    "objective": "objective",
    "gap": "gap",
    "gradient_norm_sq": "gradient",
    "test_accuracy": "test_accuracy",
    "update_cosine": "cosine",
}
MAX_CLIENTS_DESCRIBED = 200


@dataclass(frozen=True, eq=False)
class Outcome:
    """Of one plan of a stack."""

    descent: Descent
    index: int
    trace: Trace
    faults: Sequence[Fault] = ()
    missed: Ints | int = 0
    """For each client, the rounds in which its reply was lost."""

    @property
    def plan(self) -> Plan:
        return self.descent.stack.plans[self.index]

    @property
    def runs(self) -> slice:
        return self.descent.stack.runs_of(self.index)

    @property
    def models(self) -> Floats:
        """[repeats, size]"""
        return self.descent.models()[self.runs]

    @property
    def _second_moments(self) -> Floats:
        return self.descent.second_moments[: self.descent.round, self.runs]

    def summary(self, probe: bool = True) -> Summary:
        """`probe` also draws gradients at frozen points, to measure bias and clipping."""
        plan, trace = self.plan, self.trace
        summary = promise(plan, trace.federation)
        summary["rounds"] = self.descent.round
        summary["start"] = {"objective": trace.table["objective"][0, 0]}
        summary["final"] = {key: _mean(values) for key, values in self.scores().items()}
        summary["optimum"] = describe_optimum(trace.optimum) | {
            "price_of_ball": trace.price_of_ball()
        }
        summary["clients"] |= self._clients()
        # A lost reply shows who was asked in its round.
        shown = () if plan.privacy and plan.privacy.hides_cohort else self.faults
        summary["faults"] = [asdict(f) | {"clients": [*f.clients[:100]]} for f in shown]
        summary["second_moment"] |= self._second_moment(summary["second_moment"])
        summary |= self._probe() if probe else {"unbiasedness": None, "clipping": None}
        doubt = self._doubt(summary["unbiasedness"])
        named = (summary[key] for key in ("guarantee", "second_moment_guarantee", "extended_bound"))
        for entry in (*named, *summary["bounds"]):
            if entry and entry["bound"] is not None:
                entry |= self._check(BY_NAME[entry["name"]], doubt)
        summary["estimate"] = self._estimate()
        if plan.privacy:
            spent = plan.privacy.account.spent_by_client(self._charged())
            summary["privacy"] |= {
                "epsilon": spent.max(),
                "by_client": spent,
                "outside_epsilon": [*OBSERVED_KEYS, *["second_moment"] * (plan.repeats > 1)],
                "outside_epsilon_columns": [
                    *OBSERVED_COLUMNS,
                    *("measured", "measured_low", "measured_high"),
                    *["second_moment"] * (plan.repeats > 1),
                    *["clients"] * plan.privacy.hides_cohort,
                ],
            }
        filled: Summary = strict(summary)
        return filled

    def scores(self) -> dict[str, Floats | None]:
        """Of each repeat's final model, on all the rows."""
        models, data, model = self.models, self.trace.federation, self.plan.model
        scores: dict[str, Floats | None] = dict.fromkeys(
            ("objective", "gap", "train_accuracy", "test_accuracy", "commonest_class",
             "mean_client_accuracy", "test_r2")
        )  # fmt: skip
        if self.trace.pooled:
            scores["objective"] = objective = self.trace.pooled.value(models)
            if self.trace.optimum:
                scores["gap"] = np.maximum(objective - self.trace.optimum.lower_bound, 0)
            if data.facts.labels and not len(data.test):
                scores["train_accuracy"] = (
                    model.predict(models, data.train.x) == data.train.y
                ).mean(1)
        if not len(data.test):
            return scores
        predicted, truth = model.predict(models, data.test.x), data.test.y
        if not data.facts.labels:
            if truth.ndim == 1 and truth.var() > 0:
                scores["test_r2"] = 1 - ((predicted - truth) ** 2).mean(axis=1) / truth.var()
            return scores
        right = predicted == truth
        scores["test_accuracy"] = right.mean(axis=1)
        commonest = np.unique(truth, return_counts=True)[1].max() / len(truth)
        scores["commonest_class"] = np.full(len(models), commonest)
        if data.test_clients is not None:
            _, owner, counts = np.unique(data.test_clients, return_inverse=True, return_counts=True)
            scores["mean_client_accuracy"] = right @ (1 / counts[owner]) / len(counts)
        return scores

    def _clients(self) -> Summary:
        data, counts = self.trace.federation, None
        sizes, labels = data.facts.sizes, data.facts.labels
        if labels and len(data.train) and len(sizes) <= MAX_CLIENTS_DESCRIBED:
            parts = np.split(data.train.y, sizes.cumsum()[:-1])
            counts = [np.bincount(part, minlength=len(labels)) for part in parts]
        if self.plan.privacy and self.plan.privacy.hides_cohort:
            return {"rounds_taken": None, "rounds_asked": None, "label_counts": counts}
        asked = self.descent.rounds_taken(self.runs.start)
        return {"rounds_taken": asked - self.missed, "rounds_asked": asked, "label_counts": counts}

    def _charged(self) -> Ints:
        """The rounds that each client of the saved repeat pays for."""
        taken = self.descent.rounds_taken(self.runs.start)
        secret = self.plan.privacy is not None and self.plan.privacy.secret_cohort
        return np.full_like(taken, self.descent.released) if secret else taken

    def _second_moment(self, promised: Summary) -> Summary:
        values = self._second_moments
        values = values[~np.isnan(values[:, 0])]
        if not len(values):
            return {}
        found: Summary = {"measured": values.mean()}
        if promised["bound"] is None:
            return found
        # The clip and the sums are rounded, and one record can attain the bound.
        bound = promised["bound"] * (1 + 100 * float(np.finfo(self.plan.dtype).eps))
        if self.plan.problem.exact:
            verdict = judge_rounds(np.arange(len(values)) + 1, values[:, 0], np.array(bound))
        else:
            verdict = judge_repeats(values.mean(axis=0), bound)
        if verdict.outcome == "inconclusive" and self.trace.pooled is None:
            verdict = replace(verdict, reason="a deployment is one run, too few for a verdict")
        return found | {"verdict": verdict.outcome, "reason": verdict.reason}

    def _probe(self) -> Summary:
        plan, pooled = self.plan, self.trace.pooled
        found: Summary = dict.fromkeys(("unbiasedness", "clipping"))
        if pooled is None or plan.scenario.clients.trains_locally:
            return found
        linear, clips = isinstance(plan.model, Linear), plan.estimator.clip < np.inf
        if not (linear or clips):
            return found
        probe = Probe(plan, pooled.rows)
        points = {"start": plan.model.start(), "end": self.descent.w[self.runs.start]}
        if clips:
            found["clipping"] = asdict(probe.clipping([*points.values()]))
            found["clipping"]["bias_bound"] = plan.problem.bias
        if linear and probe.obstacle:
            found["unbiasedness"] = {"verdict": "not tested", "reason": probe.obstacle}
        elif linear:
            tests = {name: probe.unbiasedness(pooled, w) for name, w in points.items()}
            detected = any(test.detected for test in tests.values())
            found["unbiasedness"] = {name: asdict(test) for name, test in tests.items()}
            found["unbiasedness"]["verdict"] = "bias detected" if detected else "no bias detected"
        return found

    def _doubt(self, unbiasedness: Summary | None) -> Verdict | None:
        """What happened in the run that keeps it from testing its bounds."""
        if lost := sum(fault.lost * fault.rounds for fault in self.faults):
            count = "some" if self.plan.privacy and self.plan.privacy.hides_cohort else lost
            return Verdict("not applicable", f"{count} lost replies void E g = ∇f")
        if forfeited := int(np.isnan(self._second_moments[:, 0]).sum()):
            return Verdict(
                "not applicable", f"{forfeited} rounds were paid for and lost in a crash"
            )
        if self.trace.pooled is None:
            return Verdict("not applicable", "no one holds all the rows, so f cannot be measured")
        if (
            unbiasedness
            and unbiasedness["verdict"] == "bias detected"
            and not self.plan.problem.clipping
        ):
            return Verdict("not applicable", "a bias was detected, so E g = ∇f fails")
        if self.descent.round < self.plan.rounds:
            return Verdict("inconclusive", f"the run ended before round {self.plan.rounds}")
        return None

    def _check(self, bound: Bound, doubt: Verdict | None) -> Summary:
        if doubt:
            return {"verdict": doubt.outcome, "reason": doubt.reason}
        problem, quantity = self.plan.problem, bound.quantity
        rounds, values = self.trace.curve(quantity)
        limits = self.trace.allowing(quantity, bound.value(problem, rounds))
        if problem.exact:
            verdict = judge_rounds(rounds, values[:, 0], limits)
        else:
            verdict = judge_repeats(values[-1], limits[-1])
        start = self.trace.starting(quantity)
        return {
            "measured": values[-1].mean(),
            "allowance": limits[-1] - bound.final(problem),
            "verdict": verdict.outcome,
            "reason": verdict.reason,
            "informative": bound.final(problem) < start if start else None,
        }

    def _estimate(self) -> Summary | None:
        """A network has no certified M, so the non-convex bound takes one seen along the run."""
        plan, trace = self.plan, self.trace
        rounds, gradients = trace.at_looks("gradient")
        secants = trace.at_looks("smoothness")[1]
        if isinstance(plan.model, Linear) or plan.problem.departure or np.isnan(secants).all():
            return None
        certified = plan.problem.second_moment < np.inf
        problem = replace(
            plan.problem,
            rounds=int(rounds[-1]),
            smoothness=float(np.nanmax(secants)),
            starting_gap=float(trace.table["objective"][0, 0]),
        )
        if not certified:
            problem = replace(
                problem, l2=0.0, loss_second_moment=float(np.nanmean(self._second_moments))
            )
        if problem.schedule != "constant":
            return None
        bound = second_moment_bound(problem)
        return {
            "formula": bound.formula,
            "quantity": bound.quantity.words,
            "smoothness": problem.smoothness,
            "bound": bound.final(problem),
            "measured": np.trapezoid(gradients.mean(axis=1), rounds) / rounds[-1],
        }

    def history(self) -> Columns:
        plan, trace, done = self.plan, self.trace, self.descent.round
        rounds = np.arange(1, done + 1)
        columns: Columns = {
            "round": rounds.astype(np.float64),
            "step": plan.problem.steps()[:done],
            "clients": self.descent.heard[:done],
            "second_moment": self._second_moments.mean(axis=1),
        }

        def add(name: str, at: Ints, values: Floats) -> None:
            if not np.isnan(values[at > 0]).all():
                columns[name] = np.full(done, np.nan)
                columns[name][at[at > 0] - 1] = values[at > 0]

        if plan.privacy and done:
            account, charged = plan.privacy.account, self._charged()
            busiest = self.descent.busiest[:done, self.runs.start].astype(np.int64)
            curve = account.curve(rounds if plan.privacy.secret_cohort else busiest)
            columns["epsilon"] = np.minimum(curve, account.spent_by_client(charged).max())
        for name, source in OBSERVED_COLUMNS.items():
            at, values = trace.at_looks(source)
            add(name, at, values.mean(axis=1))
        shown = {"": plan.shown_bound, "basic_": second_moment_bound(plan.problem)}
        for prefix, bound in shown.items():
            if bound is None or bound.obstacle(plan.problem) or not done:
                continue
            add(f"{prefix}bound", rounds, bound.value(plan.problem, rounds))
            if trace.pooled and not prefix:
                at, values = trace.curve(bound.quantity)
                add("measured", at, values.mean(axis=1))
                add("measured_low", at, np.quantile(values, 0.1, axis=1))
                add("measured_high", at, np.quantile(values, 0.9, axis=1))
        return columns


def _mean(values: Floats | None) -> float | None:
    return None if values is None else float(values.mean())

"""A study in plain words. The terminal and the page say the same sentences."""

import math
from pathlib import PurePath

import numpy as np

from fedgd.errors import count
from fedgd.reporting.findings import Summary, number, upward
from fedgd.studies.settings import EPSILON
from fedgd.studies.study import Line, Record, Study, describe, short

NAMES = {
    "gap": "excess loss",
    "objective": "objective",
    "test_accuracy": "test accuracy",
    "mean_client_accuracy": "mean client accuracy",
    "train_accuracy": "training accuracy",
    "test_r2": "test R²",
}
POINT = 0.01
MAX_LINES = 8
"""More cannot be told apart in a figure, nor read as sentences."""
SPENDING = (
    "Each ε is for one run, with its settings fixed beforehand. On real data the repeats and the "
    "settings add up, so choosing among these runs spends more than any ε shown. Losses and "
    "accuracies are computed without noise and are outside ε."
)


def subject(summary: Summary) -> str:
    return f"{summary['model']['name']} on {PurePath(summary['data']['source']).name}"


def headline(study: Study) -> str:
    asked = [record for record in study.records if record.asked]
    subjects = list(dict.fromkeys(record.facts["subject"] for record in study.done))
    repeats = sorted({len(record.scores["objective"]) for record in study.done})
    each = count(repeats[-1], "repeat") if len(repeats) == 1 else f"up to {repeats[-1]} repeats"
    named = ", ".join(subjects[:3]) + ", …" * (len(subjects) > 3)
    return f"{named}: {count(len(asked), 'setting')} of {', '.join(study.keys)}, with {each} each"


def shown(score: str, value: float) -> str:
    if score.endswith("accuracy"):
        return f"{value:.1%}"
    return f"{value:.3f}" if score == "test_r2" else number(value)


def findings(study: Study) -> list[str]:
    """What each line shows, then how the lines compare."""
    found = []
    for line in study.lines[:MAX_LINES]:
        scores = [study.loss] * _same_loss(study, line) + list(filter(None, [study.quality]))
        price = _price(study, line)
        parts = [price] if price else [_best(study, line, score) for score in scores]
        parts = parts or ["the settings minimise different objectives and share no score to rank"]
        parts[0] = f"with {line.name}, {parts[0]}" if line.name else parts[0]
        found.append(" ".join(f"{part[0].upper()}{part[1:]}." for part in parts))
    return found + list(filter(None, [_across(study)]))


def _same_loss(study: Study, line: Line) -> bool:
    """Whether the line's losses are of one objective, and so can be ranked."""
    if study.loss == "gap" and not study.key.startswith("data."):
        return _one_optimum(line.points)
    return not study.key.startswith(("data", "model", "clients.weights"))


def _one_optimum(records: list[Record]) -> bool:
    optima = [record.facts["optimum"] for record in records]
    return None not in optima and math.isclose(min(optima), max(optima), rel_tol=1e-3, abs_tol=1e-9)


def _price(study: Study, line: Line) -> str | None:
    """The least ε that costs no more than a point."""
    score, baseline = study.quality, line.baseline
    if baseline is None or score is None:
        return None
    step = "0.01" if score == "test_r2" else "a point"
    level = f"{shown(score, baseline.mean(score))} with no noise and all else equal"
    near = f"within {step} of the baseline's {NAMES[score]} ({level})"
    enough = baseline.mean(score) - POINT - 1e-12
    passing = [record for record in line.points if record.mean(score) >= enough]
    named = passing[0] if passing else max(line.points, key=lambda record: record.mean(score))
    text = f"the smallest ε tried that comes {near} is"
    if not passing:
        text = f"no ε tried comes {near}; the nearest is"
    unsure = abs(named.mean(score) - enough) < named.margin(score)
    doubt = ", though that is too close to call with these repeats" * unsure
    return f"{text} {named.labels[EPSILON]} ({_with_margin(named, score)}){doubt}"


def _best(study: Study, line: Line, score: str) -> str:
    ranked = sorted(line.points, key=lambda r: r.mean(score), reverse=score == study.quality)
    best, worst = ranked[0], ranked[-1]
    if len(ranked) == 1:
        return f"the {NAMES[score]} at {describe(best, [study.key])} is {_with_margin(best, score)}"
    text = (
        f"the {NAMES[score]} is best at {describe(best, [study.key])} "
        f"({_with_margin(best, score)}) and worst at {worst.labels[study.key]} "
        f"({_with_margin(worst, score)})"
    )
    level = [r.labels[study.key] for r in ranked[1:] if not _differ(best, r, score)]
    if len(level) == len(ranked) - 1:
        about = f"about {shown(score, ranked[len(ranked) // 2].mean(score))}"
        return f"the {NAMES[score]} is {about}, and these repeats cannot tell the settings apart"
    if level:
        return f"{text}; within the noise of the best: {', '.join(level[:8])}"
    return text


def _differ(one: Record, other: Record, score: str) -> bool:
    apart = abs(one.mean(score) - other.mean(score))
    return apart > math.hypot(one.margin(score), other.margin(score))


def _with_margin(record: Record, score: str) -> str:
    mean, margin = shown(score, record.mean(score)), record.margin(score)
    if margin <= 1e-6 * abs(record.mean(score)):
        return mean
    return f"{mean} ± {100 * margin:.1f}" if "%" in mean else f"{mean} ± {margin:.2g}"


def _across(study: Study) -> str | None:
    """The lines side by side, at the ε nearest to 1."""
    lines, score = study.lines[:MAX_LINES], study.quality or study.loss
    if study.key != EPSILON or not study.numeric or len(lines) < 2:
        return None
    tables = [{study.position(record): record for record in line.points} for line in lines]
    if not (shared := set(tables[0]).intersection(*tables)):
        return None
    at = min(sorted(shared), key=lambda epsilon: abs(math.log(epsilon)))
    parts = [
        f"{shown(score, table[at].mean(score))} with {line.name}"
        for line, table in zip(lines, tables, strict=True)
    ]
    return f"At ε = {at:g} the {NAMES[score]} is {'; '.join(parts)}."


def slope(study: Study, line: Line, of: str = "gap") -> float | None:
    """Of the mean excess loss, or of a fact, if logarithmic axes show a straight line."""
    if study.loss != "gap" or not study.numeric or len(line.points) < 3:
        return None
    pairs = np.array(
        [(study.position(r), r.mean(of) if of in r.scores else r.facts[of]) for r in line.points],
        np.float64,
    )
    if not (pairs > 0).all():
        return None
    x, y = np.log(pairs.T)
    straight = np.ptp(y) > 0.1 and abs(np.corrcoef(x, y)[0, 1]) > 0.97
    return float(np.polyfit(x, y, 1)[0]) if straight else None


def notes(study: Study) -> list[str]:
    """What a reader must know besides."""
    found, done = [], study.done
    limited = [*dict.fromkeys(filter(None, (record.facts["bound_on"] for record in done)))]
    if limited:
        found.append(f"The measured value is what each bound limits: the {' or '.join(limited)}.")
    for of, name in {"gap": NAMES["gap"], "bound": "bound"}.items():
        slopes = [(line.name, slope(study, line, of)) for line in study.lines[:MAX_LINES]]
        if fits := [f"{fit:.2f}{on and f' with {on}'}" for on, fit in slopes if fit is not None]:
            axes = f"On logarithmic axes, the slope of the {name} in {short(study.key)}"
            found.append(f"{axes} is {'; '.join(fits)}.")
    if len(study.lines) > MAX_LINES:
        found.append(f"The figures show the first {MAX_LINES} of {len(study.lines)} lines.")
    if study.loss == "gap" and not _one_optimum(done):
        found.append("The settings' optima f* differ, and each excess loss is over its own.")
    if all(len(record.scores["objective"]) == 1 for record in done):
        found.append("One repeat gives no confidence band; add --set repeats=10.")
    if any(line.baseline for line in study.lines):
        found.append(
            "The baseline keeps the private run's public ranges, clip and ball, and its rule for "
            "the step. A run without [privacy] may read the rows for these, and can do better."
        )
    if study.private:
        found.append(SPENDING)
        if any(record.facts["seed"] is not None for record in done):
            found.append("With a seed the noise can be recomputed, so these runs only simulate ε.")
    return found + list(dict.fromkeys(note for record in done for note in record.facts["notes"]))


def table(study: Study) -> list[list[str]]:
    """A header, and a row for each setting that ran."""
    scores = [study.loss, *filter(None, [study.quality])]
    spent = ["ε spent"] * study.private
    checked = ["η", "measured", "bound", "guarantee"]
    rows = [[*map(short, study.keys), *spent, *(NAMES[s] for s in scores), *checked]]
    for record in study.done:
        facts = record.facts
        idle = facts["verdict"] == "holds" and facts["informative"] is False
        rows.append(
            [
                *record.labels.values(),
                *["∞" if facts["epsilon"] is None else upward(facts["epsilon"])] * study.private,
                *(_with_margin(record, score) for score in scores),
                number(facts["step"]),
                number(facts["measured"]),
                number(facts["bound"]) + " (extended)" * facts["extended"],
                facts["verdict"] + ", not informative" * idle,
            ]
        )
    return rows

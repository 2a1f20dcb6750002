"""A summary in plain words. The terminal and the page say the same sentences."""

import math
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from fedgd.errors import count

Summary = dict[str, Any]


@dataclass(frozen=True)
class Finding:
    topic: str
    text: str
    verdict: str | None = None
    observed: bool = False
    """Whether it rests on the observer, and so is outside ε."""


def number(value: float | None) -> str:
    if value is None:
        return "none"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"


def upward(epsilon: float) -> str:
    """Three digits, rounded up: a printed ε is never less than the one spent."""
    unit = 10.0 ** (math.floor(math.log10(epsilon)) - 2) if epsilon else 1.0
    return number(math.ceil(epsilon / unit - 1e-9) * unit)


def verdict(s: Summary) -> str:
    """The guarantee's, unless the run broke the limit on E‖g‖² that it rests on."""
    broken = s["second_moment"]["verdict"] == "violated"
    return "violated" if broken else str(s["guarantee"]["verdict"])


def headline(s: Summary) -> str:
    sizes = s["clients"]["sizes"]
    amounts = {
        "client": len(sizes),
        "row": sum(sizes),
        "round": s["rounds"],
        "repeat": s["repeats"],
    }
    counted = ", ".join(count(amount, noun) for noun, amount in amounts.items())
    return f"{s['model']['name']} on {PurePath(s['data']['source']).name}: {counted}"


def settings(s: Summary) -> list[Finding]:
    server, clients, model = s["server"], s["clients"], s["model"]
    heard = f"{clients['per_round']:,} of {len(clients['sizes']):,} a round"
    dropout = f", {clients['dropout']:.0%} drop out" if clients["dropout"] else ""
    batch = f"batches of {clients['batch']}" if clients["batch"] else "full batches"
    noise = f", {s['noise']} on each message" if s["noise"] else ""
    schedule = "" if server["schedule"] == "constant" else f" × {server['schedule']}"
    ball = f", in the ball of radius {number(server['radius'])}" if server["radius"] else ""
    return [
        Finding("Clients", f"{heard}{dropout}, {batch}{noise}"),
        Finding(
            "Model",
            f"{count(model['parameters'], 'parameter')}, l2 = {model['l2']:g}; "
            f"gradients: {model['gradients']}",
        ),
        Finding("Server", f"{server['optimizer']}, step {number(server['step'])}{schedule}{ball}"),
    ]


CONSTANTS = {
    "gradient_bound": ("G", "longest record gradient"),
    "smoothness": ("M", "smoothness"),
    "strong_convexity": ("μ", "strong convexity"),
    "distance": ("B", "distance from w₀ to w*"),
    "starting_gap": ("C", "starting gap"),
    "variance": ("σ²", "variance of g"),
    "second_moment": ("L²", "second moment of g"),
}


def constants(s: Summary) -> Finding:
    known = {CONSTANTS[key][0]: value for key, value in s["constants"].items() if value is not None}
    return Finding("Constants", ", ".join(f"{key} = {number(v)}" for key, v in known.items()))


def findings(s: Summary) -> list[Finding]:
    """For a plan or a finished run, the verdicts first."""
    found = [_bound("Guarantee", s["guarantee"])]
    basic = s["second_moment_guarantee"]
    if s["guarantee"]["name"] not in (None, basic["name"]):
        found.append(_bound("L² bound", basic))
    if s["extended_bound"]:
        found.append(_bound("Extended", s["extended_bound"]))
    if estimate := s.get("estimate"):
        text = (
            f"{estimate['quantity']} {number(estimate['measured'])}, against "
            f"{estimate['formula']} = {number(estimate['bound'])} with "
            f"M ≈ {number(estimate['smoothness'])} seen along the run. "
            "This is an estimate, not a guarantee."
        )
        found.append(Finding("Estimate", text, observed=True))
    found.append(_second_moment(s["second_moment"], s["repeats"]))
    found += filter(None, (_bias(s), _clipping(s), _privacy(s), _model(s), _forecast(s)))
    return found


def _bound(topic: str, entry: Summary) -> Finding:
    if entry["bound"] is None:
        return Finding(topic, f"{entry['reason']}.", entry["verdict"])
    formula = f"{number(entry['bound'])} = {entry['formula']}"
    idle = " Not informative: an untrained model meets it." * (entry["informative"] is False)
    if entry["measured"] is None:
        reason = f" Not checked: {entry['reason']}." if entry["reason"] else ""
        text = f"expected {entry['quantity']} ≤ {formula}.{idle}{reason}"
        return Finding(topic, text, entry["verdict"])
    text = f"{entry['quantity']} {number(entry['measured'])}, bound {formula}"
    if entry["allowance"] > entry["bound"] / 100:
        text += f", plus {number(entry['allowance'])} for the precision of f*"
    elif entry["bound"]:
        text += f" (ratio {entry['measured'] / entry['bound']:.2g})"
    if entry["verdict"] != "holds":
        text += f"; {entry['reason']}"
    return Finding(topic, f"{text}.{idle}", entry["verdict"], observed=True)


def _second_moment(entry: Summary, repeats: int) -> Finding:
    measured = "" if entry["measured"] is None else f"mean ‖g‖² {number(entry['measured'])}"
    if entry["bound"] is None:
        text = f"{measured}{'; ' * bool(measured)}{entry['reason']}."
    else:
        reason = f"; {entry['reason']}" if entry["verdict"] not in ("holds", None) else ""
        text = f"{measured}{', ' * bool(measured)}L² = {number(entry['bound'])}{reason}."
    return Finding("E‖g‖² ≤ L²", text, entry["verdict"], observed=bool(measured) and repeats > 1)


def _forecast(s: Summary) -> Finding | None:
    if not (forecast := s.get("forecast")):
        return None
    text = f"none: {forecast['reason']}."
    if forecast["gap"] is not None:
        text = (
            f"final gap about {forecast['gap']:.2g}. This is the observer's estimate from a "
            "quadratic model of f, not a bound."
        )
    return Finding("Forecast", text, observed=forecast["observed"])


def _bias(s: Summary) -> Finding | None:
    if not (test := s.get("unbiasedness")):
        return None
    if "reason" in test:
        return Finding("E g = ∇f", f"{test['verdict']}: {test['reason']}.")
    error = max(test[point]["standard_error"] for point in ("start", "end"))
    precision = f"standard error {error:.2g}" if s["constants"]["variance"] != 0 else "g is exact"
    text = f"{test['verdict']}, testing at the start and the end ({precision})."
    return Finding("E g = ∇f", text, observed=True)


def _clipping(s: Summary) -> Finding | None:
    clipping = s.get("clipping")
    if not clipping or clipping["bias_bound"] == 0:
        return None
    text = (
        f"{clipping['share']:.0%} of gradients were clipped, over the start and the end; "
        f"the bias at the end is {number(clipping['bias'])}"
    )
    limit = f" (at most {number(clipping['bias_bound'])})" if clipping["bias_bound"] else ""
    return Finding("Clipping", f"{text}{limit}.", observed=True)


def _privacy(s: Summary) -> Finding | None:
    if not (privacy := s["privacy"]):
        return None
    if privacy["epsilon"] is None:
        return Finding("Privacy", " ".join(privacy["statement"]))
    bound = " (an upper bound)" if privacy["accounting"] != "tight" else ""
    amount = (
        f"ε = {upward(privacy['epsilon'])}{bound}, δ = {privacy['delta']:g}, by {privacy['trust']} "
        f"{privacy['mechanism'].title()} noise (multiplier {number(privacy['noise_multiplier'])}, "
        f"clip {number(privacy['clip'])})."
    )
    return Finding("Privacy", " ".join([amount, *privacy["statement"]]))


def _model(s: Summary) -> Finding | None:
    final, parts = s["final"], []
    if final["test_accuracy"] is not None:
        parts.append(
            f"test accuracy {final['test_accuracy']:.1%} "
            f"(the commonest class: {final['commonest_class']:.1%})"
        )
    others = {
        "mean_client_accuracy": "mean of the clients' accuracies {:.1%}",
        "train_accuracy": "training accuracy {:.1%}",
        "test_r2": "test R² {:.3f}",
    }
    parts += [text.format(final[key]) for key, text in others.items() if final.get(key) is not None]
    if final["objective"] is not None:
        best = s["optimum"]["objective"]
        where = " on the ball's surface" if s["optimum"]["on_boundary"] else ""
        if price := s["optimum"].get("price_of_ball"):
            where += f", {number(price)} above the free minimum"
        optimum = "" if best is None else f", f* = {round(best, 20):.4g}{where}"
        parts.append(
            f"objective {final['objective']:.4g} from {s['start']['objective']:.4g}{optimum}"
        )
    if not parts:
        return None
    return Finding("Result", f"{s['model']['saved']}: {'; '.join(parts)}.", observed=True)


def lines(s: Summary, with_settings: bool = False) -> list[tuple[str, str, str, str]]:
    """For plain text: each topic, its verdict, its words, and its mark if it is outside ε."""
    listed = [*settings(s), constants(s)] if with_settings else []
    listed += [*findings(s), *(Finding("Note", note) for note in notes(s))]
    outside = " [outside ε]" if s["privacy"] else ""
    return [
        (f.topic, f"{f.verdict}: " if f.verdict else "", f.text, outside * f.observed)
        for f in listed
    ]


def as_text(s: Summary) -> str:
    return "\n".join([headline(s), *(f"{topic:12}{''.join(rest)}" for topic, *rest in lines(s))])


def notes(s: Summary) -> list[str]:
    """What the user should know besides, and what to try."""
    found, privacy, final = [], s["privacy"], s["final"]
    if s["stopped"]:
        found.append(s["stopped"])
    elif s["rounds"] < s["rounds_planned"]:
        found.append(f"The run ended in round {s['rounds']}, before a client passed its budget.")
    if s["rounds_planned"] < (s["rounds_asked"] or 0):
        found.append(
            f"The budget pays for {s['rounds_planned']:,} of {s['rounds_asked']:,} rounds."
        )
    if final["objective"] and final["objective"] > s["start"]["objective"] and not s["stopped"]:
        found.append("The model is worse than its start: try a lower server.step, or less noise.")
    if (final.get("test_r2") or 0) < 0 and not s["stopped"]:
        held = " The ball holds it back: raise server.radius." * bool(s["optimum"]["on_boundary"])
        found.append(f"The model predicts worse than a constant.{held}")
    if s["guarantee"]["informative"] is False and s["server"]["radius"]:
        found.append(
            "The bound grows with the ball and the noise. For one that says something, try a "
            f"server.radius well under {number(s['server']['radius'])}, or less noise."
        )
    if privacy and privacy["clip_rule"] == "unbiased" and privacy["epsilon"] is not None:
        found.append(
            'privacy.clip = "accurate" often gives a better model at this ε, without the guarantee.'
        )
    faults = s.get("faults", [])
    for fault in faults[:5]:
        names = ", ".join(s["clients"]["names"][index] for index in fault["clients"][:3])
        first, last = fault["round"], fault["round"] + fault["rounds"] - 1
        when = f"Rounds {first} to {last}" if last > first else f"Round {first}"
        effect = ", which voids E g = ∇f there" if fault["lost"] else ""
        found.append(f"{when}: from {names or 'a node'}, {fault['reason']}{effect}.")
    if len(faults) > 5:
        found.append(f"summary.json lists {len(faults) - 5:,} more such replies.")
    return found + list(s["data"]["notes"])

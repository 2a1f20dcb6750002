"""report.html: one self-contained page."""

from typing import Any

from fedgd.reporting import figures, findings
from fedgd.reporting.figures import Columns
from fedgd.reporting.findings import Summary

MAX_CLIENT_ROWS = 30


def fill(template: str, **values: Any) -> str:
    """Every value is escaped, so users' names stay text."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("fedgd.reporting"), autoescape=True, undefined=StrictUndefined,
        trim_blocks=True, lstrip_blocks=True,
    )  # fmt: skip
    environment.filters |= {"number": findings.number, "upward": findings.upward}
    environment.filters |= {"inline": figures.inline, "as_address": figures.as_address}
    return environment.get_template(template).render(colours=figures.COLOURS, **values)


def render(s: Summary, columns: Columns) -> str:
    checked = figures.convergence(s, columns)
    unchecked = None if checked else figures.simple(columns, "objective", "objective f")
    gradient = figures.simple(columns, "gradient_norm_sq", "‖∇f‖²", "y") if s["estimate"] else None
    accuracy = figures.simple(columns, "test_accuracy", "test accuracy")
    drawn = [
        ("Convergence against the bound", checked, True),
        ("The objective", unchecked, True),
        ("The true gradient", gradient, True),
        ("‖g‖² against L²", figures.second_moment(s, columns), s["repeats"] > 1),
        ("Accuracy of each round's iterate", accuracy, True),
        ("The update's cosine with −∇f", figures.simple(columns, "update_cosine", "cosine"), True),
        ("Privacy spent", figures.simple(columns, "epsilon", "ε"), False),
    ]  # fmt: skip
    return fill(
        "run.html",
        s=s,
        headline=findings.headline(s),
        findings=findings.findings(s),
        settings=findings.settings(s),
        notes=findings.notes(s),
        constants=findings.CONSTANTS,
        figures=[figure for figure in drawn if figure[1]],
        clients=_clients(s),
    )


def _clients(s: Summary) -> list[Summary]:
    """The largest, in their own order."""
    clients, spent = s["clients"], (s["privacy"] or {}).get("by_client")
    sizes = clients["sizes"]
    shown = sorted(sorted(range(len(sizes)), key=lambda i: -sizes[i])[:MAX_CLIENT_ROWS])
    return [
        {
            "name": clients["names"][i],
            "rows": sizes[i],
            "rounds": clients["rounds_taken"][i] if clients["rounds_taken"] else "secret",
            "epsilon": spent[i] if spent else None,
            "labels": clients["label_counts"][i] if clients["label_counts"] else [sizes[i]],
        }
        for i in shown
    ]

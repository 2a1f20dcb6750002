"""What the commands print. Text is never read as markup, so users' names stay as they are."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from fedgd.training import Progress

STYLES = {"holds": "bold green", "violated": "bold red", "inconclusive": "bold yellow"}


def table(title: str, rows: Iterable[tuple[str, str | Text]]) -> None:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for topic, text in rows:
        grid.add_row(Text(topic), Text.assemble(text))
    console = Console(highlight=False)
    console.print(Text(title, "bold"), soft_wrap=True)
    # Outside a terminal each row is one line, which other programs can search.
    width = console.width if console.is_terminal else 10_000
    for line in console.render_lines(grid, console.options.update(width=width), pad=False):
        text = Text.assemble(*((part.text, part.style or "") for part in line))
        text.rstrip()
        console.print(text, soft_wrap=True)


def columns(rows: list[list[str]]) -> None:
    """A header and its rows, aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())


def show(summary: dict[str, Any], with_settings: bool = False, report: Path | None = None) -> None:
    from fedgd.reporting import findings

    rows = [
        (topic, Text.assemble((verdict, STYLES.get(verdict[:-2], "bold")), text, (outside, "dim")))
        for topic, verdict, text, outside in findings.lines(summary, with_settings)
    ]
    table(findings.headline(summary), rows)
    if report:
        print(f"Report: {report}")


@contextlib.contextmanager
def bar() -> Iterator[Callable[..., None] | None]:
    """A bar on standard error, if that is a terminal, and the function that updates its fields."""
    from rich import progress as bars

    console = Console(stderr=True)
    if not console.is_terminal:
        yield None
        return
    columns = (
        bars.TextColumn("{task.description}"), bars.BarColumn(24), bars.MofNCompleteColumn(),
        bars.TextColumn("{task.fields[loss]}"), bars.TimeRemainingColumn(), "left",
    )  # fmt: skip
    with bars.Progress(*columns, console=console, transient=True) as shown:
        yield partial(shown.update, shown.add_task("preparing", total=None, loss=""))


def show_round(update: Callable[..., None], now: Progress) -> None:
    stage = "round" if now.round < now.rounds else "checking"
    update(description=stage, completed=now.round, total=now.rounds)
    if now.objective is not None:
        update(loss=f"loss {now.objective:.4g}{' (outside ε)' * now.private}")


def show_settings(update: Callable[..., None], done: float, total: int) -> None:
    update(description="setting" if done < total else "drawing", completed=done, total=total)

"""The look that all figures share, and a run's figures as inline SVG."""

import base64
import contextlib
import io
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from fedgd.reporting.findings import Summary

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colours, which the colour-blind can tell apart. Dashes do the same in grey.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "fedgd",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "legend.fontsize": 9,
}
MAX_POINTS = 400
Columns = Mapping[str, Any]


@contextlib.contextmanager
def axes(x_label: str, y_label: str) -> Iterator[Axes]:
    """One figure, in the shared style, which lasts only inside the block."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        plot = Figure((4.6, 3.4)).add_axes((0.17, 0.14, 0.8, 0.69))
        plot.set(xlabel=x_label, ylabel=y_label)
        yield plot


def logarithmic(plot: Axes, which: str) -> None:
    """Call it after drawing. Ticks are plain text: typeset powers would double a report's time."""
    from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

    for name in which:
        axis = getattr(plot, f"{name}axis")
        low, high = axis.get_minpos(), axis.get_data_interval()[1]
        if not 3 * low < high:
            continue
        plot.set(**{f"{name}scale": "log"})
        few = (1.0, 2.0, 5.0) if high < 60 * low else (1.0,)
        axis.set_major_locator(LogLocator(subs=few, numticks=7))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_locator(NullLocator())


def svg(plot: Axes) -> str:
    """With the legend above the plot, where it hides nothing."""
    if plot.get_legend_handles_labels()[0]:
        plot.legend(loc="lower left", bbox_to_anchor=(-0.18, 1.01), ncols=2, columnspacing=1)
    text, figure = io.StringIO(), plot.get_figure(root=True)
    assert figure is not None
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
    )
    return text.getvalue()


def inline(file: str) -> str:
    """Inside a page an SVG needs no namespaces, and the page then names no address at all."""
    return re.sub(r' xmlns(:\w+)?="[^"]*"', "", file[file.index("<svg") :])


def as_address(file: str) -> str:
    """For a link that saves the figure, with no file beside the page."""
    return f"data:image/svg+xml;base64,{base64.b64encode(file.encode()).decode()}"


def known(columns: Columns, name: str) -> tuple[Any, Any]:
    """The rounds that have a value, thinned evenly on both linear and logarithmic axes."""
    rows = np.flatnonzero(np.isfinite(columns[name]))
    if len(rows) > MAX_POINTS:
        spaced = [space(1, len(rows), MAX_POINTS // 2) for space in (np.linspace, np.geomspace)]
        rows = rows[np.unique(np.concatenate(spaced).round().astype(int)) - 1]
    return columns["round"][rows], columns[name][rows]


def _line(plot: Axes, columns: Columns, name: str, label: str, look: int) -> None:
    if name in columns:
        rounds, values = known(columns, name)
        dashes, marker = ("-", "--", ":")[look], "o" if len(rounds) < 4 else ""
        plot.plot(rounds, values, dashes, marker=marker, color=COLOURS[look], label=label)


def convergence(s: Summary, columns: Columns) -> str | None:
    entry = s["extended_bound"] or s["guarantee"]
    if "measured" not in columns:
        return None
    with axes("round", entry["quantity"]) as plot:
        _line(plot, columns, "measured", "measured", 0)
        rounds, low = known(columns, "measured_low")
        high = known(columns, "measured_high")[1]
        if (high > low).any():
            plot.fill_between(
                rounds, low, high, color=COLOURS[0], alpha=0.2, lw=0, label="10–90% of repeats"
            )
        _line(
            plot, columns, "bound", "extended bound" if s["extended_bound"] else "tightest bound", 1
        )
        basic = s["second_moment_guarantee"]
        if basic["name"] != entry["name"] and ("gap" in basic["quantity"]) == (
            "gap" in entry["quantity"]
        ):
            _line(plot, columns, "basic_bound", "L² bound", 2)
        logarithmic(plot, "xy")
        if plot.get_yscale() == "log":  # a bound may fall far below what float64 can measure
            plot.set_ylim(bottom=max(plot.get_ylim()[0], plot.get_ylim()[1] * 1e-18))
        return svg(plot)


def second_moment(s: Summary, columns: Columns) -> str | None:
    with axes("round", "‖g‖²") as plot:
        # L² bounds an expectation: single rounds may pass it, and the verdict is on their mean.
        rounds, values = known(columns, "second_moment")
        plot.plot(rounds, values, color=COLOURS[0], alpha=0.3, lw=1, label="each round")
        sums, counts = np.nancumsum(each := columns["second_moment"]), np.isfinite(each).cumsum()
        _line(plot, {**columns, "so far": sums / counts.clip(1)}, "so far", "mean so far", 0)
        if (bound := s["second_moment"]["bound"]) is not None and len(columns["round"]):
            plot.plot([1, columns["round"][-1]], [bound, bound], "--", color=COLOURS[1], label="L²")
        logarithmic(plot, "y")
        return svg(plot)


def simple(columns: Columns, name: str, label: str, log: str = "") -> str | None:
    if name not in columns or not np.isfinite(columns[name]).any():
        return None
    with axes("round", label) as plot:
        _line(plot, columns, name, "", 0)
        logarithmic(plot, log)
        return svg(plot)

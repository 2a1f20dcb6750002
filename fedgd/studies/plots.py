"""Figures for a paper. Every line has its own dashes and marker, so that they read in grey."""

import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter

from fedgd import folder
from fedgd.reporting.figures import COLOURS, STYLE, inline, logarithmic
from fedgd.studies.conclusions import MAX_LINES, NAMES
from fedgd.studies.settings import EPSILON
from fedgd.studies.study import Line, Record, Study, describe, short

FIGURES = "figures"
FORMATS: dict[str, dict[str, Any]] = {
    "svg": {"metadata": dict.fromkeys(("Date", "Creator", "Format", "Type"))},
    "pdf": {"metadata": {"CreationDate": None}},
    "png": {"dpi": 200, "pil_kwargs": {"compress_level": 3}},
}
MARKERS = "os^Dv<>P"
DASHES = ("-", (0, (5, 1.5)), (0, (5, 1.5, 1, 1.5)), (0, (2.5, 1.2)))
PANEL = (3.9, 2.7)
"""Inches, with the labels."""
MAX_PANELS = 6
GREY = "#555555"


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    svg: str
    """To stand inside a page."""
    inches: float


def look(index: int) -> dict[str, Any]:
    return {
        "color": COLOURS[index % len(COLOURS)],
        "marker": MARKERS[index % len(MARKERS)],
        "linestyle": DASHES[index % len(DASHES)],
        "markersize": 4.5,
        "linewidth": 1.5,
    }


Legend = list[tuple[str, dict[str, Any]]]


def publish(
    path: Path, name: str, caption: str, panels: int, draw: Callable[[list[Axes]], Legend]
) -> Picture:
    """Save what `draw` puts on the panels as figures/NAME in each format, the legend above."""
    (path / FIGURES).mkdir(exist_ok=True)
    columns = panels if panels <= 3 else math.ceil(panels / 2)
    rows = math.ceil(panels / columns)
    # Type 42 embeds the PDF's fonts as journals ask.
    with matplotlib.rc_context(STYLE | {"pdf.fonttype": 42, "axes.axisbelow": True}):  # type: ignore[arg-type]
        figure = Figure()
        plots = [figure.add_subplot(rows, columns, index + 1) for index in range(panels)]
        legend = [(text[:60], style) for text, style in draw(plots)]
        width = max(columns * PANEL[0], 5.0)
        across = _columns([len(text) for text, _ in legend], width)
        top = 0.15 + 0.22 * math.ceil(len(legend) / across) + 0.25 * bool(plots[0].get_title())
        height = rows * PANEL[1] + top + 0.3 * (rows - 1)
        figure.set_size_inches(width, height)
        # Fixed margins: measuring the labels would draw every figure once more.
        figure.subplots_adjust(0.85 / width, 0.55 / height, 1 - 0.2 / width, 1 - top / height)
        figure.subplots_adjust(wspace=0.3, hspace=0.45)
        handles = [Line2D([], [], **style) for text, style in legend]
        texts = [text for text, _ in legend]
        figure.legend(handles, texts, loc="upper center", ncols=across, handlelength=3)
        files = {}
        for suffix, options in FORMATS.items():
            figure.savefig(content := io.BytesIO(), format=suffix, **options)
            files[suffix] = content.getvalue()
            folder.write(path / FIGURES / f"{name}.{suffix}", files[suffix])
    return Picture(name, caption, inline(files["svg"].decode()), width)


def _columns(lengths: list[int], inches: float) -> int:
    """The most columns in which a legend with texts of these lengths fits."""
    for count in range(len(lengths), 1, -1):
        if sum(0.72 + 0.07 * part.max() for part in np.array_split(lengths, count)) < inches:
            return count
    return 1


def frontier(study: Study, path: Path) -> Picture:
    scores = [study.loss, *filter(None, [study.quality])]
    lines = study.lines[:MAX_LINES]

    def draw(plots: list[Axes]) -> Legend:
        legend: Legend = [(line.name or "final model", look(i)) for i, line in enumerate(lines)]
        extras: dict[str, dict[str, Any]] = {}
        for plot, score in zip(plots, scores, strict=True):
            for index, line in enumerate(lines):
                _measured(plot, study, line, score, index)
            extras |= _bounds(plot, study, lines) if score == "gap" else {}
            _frame(plot, study, score)
            extras |= _baselines(plot, lines, score)
        return legend + list(extras.items())

    caption = (
        f"{' and '.join(NAMES[score] for score in scores)} of the final model against "
        f"{short(study.key)}: means over the repeats, with 95% confidence intervals."
    )
    return publish(path, "frontier", caption[0].upper() + caption[1:], len(scores), draw)


def _measured(plot: Axes, study: Study, line: Line, score: str, index: int) -> None:
    x = np.array([study.position(record) for record in line.points], np.float64)
    mean = np.array([record.mean(score) for record in line.points])
    margin = np.array([record.margin(score) for record in line.points])
    low, high, style = mean - margin, mean + margin, look(index)
    if score == study.loss:  # a loss is never negative, and a logarithmic axis could not show it
        low = np.where(low > 0, low, [min(record.scores[score]) for record in line.points])
    elif score.endswith("accuracy"):
        low, high = low.clip(0, 1), high.clip(0, 1)
    if study.numeric and len(x) > 1:
        plot.fill_between(x, low, high, color=style["color"], alpha=0.18, linewidth=0)
    else:
        x += 0 if study.numeric else 0.08 * (index - (len(study.lines[:MAX_LINES]) - 1) / 2)
        plot.vlines(x, low, high, style["color"])
        style["linestyle"] = "none"
    plot.plot(x, mean, **style)


def _bounds(plot: Axes, study: Study, lines: Sequence[Line]) -> dict[str, dict[str, Any]]:
    """Those on the gap, which cover the final model."""
    drawn = {}
    for index, line in enumerate(lines):
        points = [record for record in line.points if "gap" in (record.facts["bound_on"] or "")]
        if points:
            style = look(index)
            style.update(linestyle=":" * study.numeric, markerfacecolor="white", linewidth=1.1)
            bounds = [record.facts["bound"] for record in points]
            plot.plot([study.position(record) for record in points], bounds, **style)
            key = style | ({"color": GREY, "marker": "o"} if len(lines) > 1 else {})
            drawn["theory's bound"] = key
    return drawn


def _baselines(plot: Axes, lines: Sequence[Line], score: str) -> dict[str, dict[str, Any]]:
    levels = {i: line.baseline.mean(score) for i, line in enumerate(lines) if line.baseline}
    if not levels:
        return {}
    style: dict[str, Any] = {"color": GREY, "linewidth": 1, "linestyle": (0, (9, 3)), "zorder": 1.5}
    one = math.isclose(min(levels.values()), max(levels.values()), rel_tol=1e-3)
    # An exact run can end many decades under the rest, which would flatten them.
    floor = plot.get_ylim()[0] / 100 if plot.get_yscale() == "log" else -math.inf
    shown = {i: level for i, level in list(levels.items())[: 1 if one else None] if level >= floor}
    for index, level in shown.items():
        own = {} if one else {key: look(index)[key] for key in ("color", "marker", "markersize")}
        plot.axhline(level, **style | own)
    if hidden := [level for level in levels.values() if level < floor]:
        text = f"no noise: {max(hidden):.1g}, below the axis"
        plot.text(0.03, 0.03, text, transform=plot.transAxes, color=GREY, size=8)
    plot.autoscale(axis="y")
    return {"no noise (ε = ∞)": style}


def _frame(plot: Axes, study: Study, score: str) -> None:
    name = "privacy budget ε" if study.key == EPSILON else short(study.key)
    plot.set(xlabel=name, ylabel="excess loss f − f*" if score == "gap" else NAMES[score])
    points = [record for line in study.lines for record in line.points]
    ticks = {study.position(record): record.labels[study.key][:24] for record in points}
    if study.numeric and min(ticks) > 0:
        logarithmic(plot, "x")
    if not study.numeric or len(ticks) <= 8:
        plot.set_xticks(list(ticks), list(ticks.values()), size=9 if len(ticks) <= 6 else 8)
    if not study.numeric:
        plot.set_xlim(-0.5, max(ticks) + 0.5)
    if score == study.loss:
        logarithmic(plot, "y")
    elif score.endswith("accuracy"):
        plot.yaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:.4g}%"))


def convergence(study: Study, path: Path) -> Picture:
    lines, score = study.lines[:MAX_PANELS], study.loss
    ordered = sorted((r for line in lines for r in line.points), key=study.position)
    values = list(dict.fromkeys(record.labels[study.key] for record in ordered))
    places = np.unique(np.linspace(0, len(values) - 1, MAX_LINES).round().astype(int))
    looks = {values[place]: look(index) for index, place in enumerate(places)}
    noiseless = {"color": GREY, "linewidth": 1, "linestyle": (0, (9, 3))}

    def curve(plot: Axes, record: Record, style: dict[str, Any]) -> None:
        every = 0.25 if len(record.curve["round"]) > 6 else 1
        plot.plot(record.curve["round"], record.curve[score], **style, markevery=every)

    def draw(plots: list[Axes]) -> Legend:
        legend = {}
        for plot, line in zip(plots, lines, strict=True):
            for record in line.points:
                if style := looks.get(record.labels[study.key]):
                    curve(plot, record, style)
                    legend[describe(record, [study.key])] = style
            plot.set(xlabel="round", ylabel=NAMES[score] if plot is plots[0] else "")
            plot.set_title(line.name[:48], size=10)
        for plot in plots[1:]:
            plot.sharey(plots[0])
            plots[0].update_datalim(plot.dataLim.get_points(), updatex=False)
        for plot in plots:
            logarithmic(plot, "x")
        logarithmic(plots[0], "y")
        # A run without noise may fall for many more decades, which would flatten the rest.
        floor = plots[0].get_ylim()[0] / 10 if plots[0].get_yscale() == "log" else -math.inf
        for plot, line in zip(plots, lines, strict=True):
            if line.baseline:
                curve(plot, line.baseline, noiseless)
        plots[0].set_ylim(bottom=max(plots[0].get_ylim()[0], floor))
        free = [("no noise (ε = ∞)", noiseless)] * any(line.baseline for line in lines)
        return [*legend.items(), *free]

    caption = f"The mean {NAMES[score]} of each round's iterate, before any averaging."
    return publish(path, "convergence", caption, len(lines), draw)

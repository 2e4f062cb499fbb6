"""Line charts, for a report's page and for image files."""

import io
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullLocator, StrMethodFormatter
from numpy.typing import ArrayLike

from beer_flwr.fleet.storage import write_atomically

# Okabe and Ito's colours, which stay apart under colour blindness, and three more.
COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"),
    *("#56b4e9", "#7b52ab", "#8c6d31", "#6b7280", "#a6b800"),
)
GREY = COLOURS.index("#6b7280")
DASHES = ("solid", "dashed", "dotted", "dashdot")
INK, GRID, ALARM = "#57606a", "#e4e7eb", "#cf222e"
_LARGEST = 1e100  # past this, an axis's own arithmetic may overflow


@dataclass(frozen=True)
class Line:
    """One line of a chart, with an optional band around it.

    `colour` and `dash` index COLOURS and DASHES. By default they follow the line's position.
    """

    label: str
    x: ArrayLike
    y: ArrayLike
    band: tuple[ArrayLike, ArrayLike] | None = None
    colour: int | None = None
    dash: int | None = None

    @property
    def band_only(self) -> bool:
        return self.band is not None and bool(np.isnan(self.y).all())


@dataclass(frozen=True)
class Chart:
    """Lines over shared axes."""

    lines: Sequence[Line]
    x_label: str = "round"
    y_label: str = ""
    title: str = ""
    log_x: bool = False
    log_y: bool = False
    x_in_bytes: bool = False
    y_in_bytes: bool = False
    y_limits: tuple[float | None, float | None] | None = None
    marks: Sequence[float] = ()  # faults, as positions along x
    changes: Sequence[float] = ()  # of the schedule, likewise


def save_figure(path: Path, charts: Sequence[Chart], *, columns: int = 3) -> None:
    """Writes the charts in a grid, as PNG, SVG or PDF by the suffix. Equal legends are merged."""
    columns = min(columns, len(charts))
    rows = math.ceil(len(charts) / columns)
    shared = len({tuple(line.label for line in chart.lines) for chart in charts}) == 1
    with styled():
        figure = Figure((4.4 * columns, 3.2 * rows + 0.3), layout="constrained")
        for position, chart in enumerate(charts, 1):
            axes = figure.add_subplot(rows, columns, position)
            draw(axes, chart)
            axes.set_title(chart.title)
            labels = [line.label for line in chart.lines]
            handles = axes.get_lines()[: len(labels)]
            if not shared:
                axes.legend(handles, labels)
        if shared and any(labels):
            figure.legend(handles, labels, loc="outside lower center", ncols=2 * columns + 1)
        write_atomically(path, encode(figure, path.suffix.lstrip(".").lower()))


def inline_svg(chart: Chart, inches: tuple[float, float]) -> str:
    """The chart as an SVG element. The page supplies its title, legend and the axes' colours."""
    width, height = inches
    with styled():
        figure = Figure(inches)
        # Fixed margins line the charts up, and take half the time of a layout engine.
        axes = figure.add_axes((0.66 / width, 0.48 / height, 1 - 0.91 / width, 1 - 0.6 / height))
        draw(axes, chart)
        svg = encode(figure, "svg", transparent=True).decode()
    shapes = re.sub(r"<style.*</style>|(?<=<g) id=\"[^\"]*\"", "", svg.split("<svg", 1)[1])
    shapes = re.sub(r"\s+", " ", shapes.split(">", 1)[1])
    for colour, name in ((INK, "ink"), (GRID, "grid"), (ALARM, "alarm"), (COLOURS[0], "accent")):
        shapes = shapes.replace(colour, f"var(--{name})")
    return f'<svg class="chart" viewBox="0 0 {72 * width:g} {72 * height:g}">{shapes}'


@contextmanager
def styled() -> Iterator[None]:
    """Applies our style, whatever the user's matplotlibrc says. A `$` in a label stays a `$`."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # a missing glyph, a chart with no extent
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(
            {
                "font.size": 9.5,
                "text.parse_math": False,
                "text.color": INK,
                "axes.labelcolor": INK,
                "axes.edgecolor": INK,
                "axes.spines.top": False,
                "axes.spines.right": False,
                "axes.grid": True,
                "axes.axisbelow": True,
                "axes.titlesize": 10.5,
                "axes.formatter.useoffset": False,
                "grid.color": GRID,
                "xtick.color": INK,
                "ytick.color": INK,
                "legend.frameon": False,
                "path.simplify_threshold": 0.3,
                "svg.fonttype": "none",
                "svg.hashsalt": "beer",  # the same run gives the same file
            }
        )
        yield


def encode(figure: Figure, format_: str, *, transparent: bool = False) -> bytes:
    buffer = io.BytesIO()
    blank = dict.fromkeys(["Date", "Creator", "Format", "Type"]) if format_ == "svg" else None
    figure.savefig(buffer, format=format_, dpi=130, metadata=blank, transparent=transparent)
    return buffer.getvalue()


def style_of(line: Line, position: int) -> tuple[str, str]:
    """The colour and the dash of a chart's line."""
    lap, colour = divmod(position if line.colour is None else line.colour, len(COLOURS))
    return COLOURS[colour], DASHES[(lap if line.dash is None else line.dash) % len(DASHES)]


def draw(axes: Axes, chart: Chart) -> None:
    def drawable(values: ArrayLike) -> ArrayLike:
        array = np.asarray(values, np.float64)
        usable = (np.abs(array) < _LARGEST) & ((array > 1 / _LARGEST) | (not chart.log_y))
        return np.where(usable, array, np.nan)

    for position, line in enumerate(chart.lines):
        colour, dash = style_of(line, position)
        x, y = np.asarray(line.x), drawable(line.y)
        marker = "o" if np.isfinite(y).sum() <= 3 else ""
        axes.plot(x, y, color=colour, linestyle=dash, linewidth=1.5, marker=marker, markersize=4)
        if line.band:
            low, high = map(drawable, line.band)
            axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
    for mark in chart.marks:
        axes.axvline(mark, color=ALARM, linewidth=0.8, linestyle="dotted")
    for change in chart.changes:
        axes.axvline(change, color=INK, linewidth=0.8, linestyle="dashed")

    axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
    drawn = [np.asarray(line.x)[np.isfinite(drawable(line.y))] for line in chart.lines]
    log_y = chart.log_y and any(x.size for x in drawn)
    axes.set_yscale("log" if log_y else "linear")
    axes.set_ylim(*chart.y_limits or ())
    if log_y:
        _plain_log_labels(axes.yaxis, (1, 2, 5))
    else:
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:.5g}"))
    if chart.log_x and any((x > 0).any() for x in drawn):
        axes.set_xscale("log", nonpositive="mask")
        _plain_log_labels(axes.xaxis, (1, 3))
    else:
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 2.5, 5, 10]))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    if chart.x_in_bytes:
        axes.xaxis.set_major_formatter(EngFormatter("B"))
    if chart.y_in_bytes:
        axes.yaxis.set_major_formatter(EngFormatter("B"))


def _plain_log_labels(axis: Axis, multiples: tuple[int, ...]) -> None:
    """Labels a log axis in plain text. Over a short range it ticks these multiples of 10^n."""
    low, high = axis.get_view_interval()
    wide = LogLocator(subs=multiples) if high < 100 * low else LogLocator(numticks=7)
    axis.set_major_locator(MaxNLocator(5) if high < 8 * low else wide)
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(lambda value, _: re.sub(r"e\+?(-?)0?", r"e\1", f"{value:.4g}"))

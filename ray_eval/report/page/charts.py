"""Line charts as SVG."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

COLOURS = ("#2563c9", "#e08a00", "#14936f", "#9a55c7", "#00a0c6", "#8a6a4f")
_ALARM, _GREY = "#c62f2f", "#667085"
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ray-eval",
    "font.size": 9.5,
    "axes.edgecolor": "#c9ced8",
    "axes.labelcolor": _GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.color": _GREY,
    "ytick.color": _GREY,
}
_MOST_POINTS, _MOST_DOTS = 300, 30

Numbers = Sequence[float | None]
Scale = Literal["linear", "log", "doubling"]


@dataclass(frozen=True)
class Line:
    x: Numbers
    y: Numbers
    colour: str
    band: tuple[Numbers, Numbers] | None = None
    is_dashed: bool = False
    has_dots: bool = True


@dataclass(frozen=True)
class Level:
    """A horizontal line of reference."""

    label: str
    y: float
    colour: str = _GREY


def draw(
    lines: Sequence[Line],
    x: tuple[str, Scale],
    y: tuple[str, Scale],
    levels: Sequence[Level] = (),
    alarms: Sequence[tuple[float, float]] = (),
) -> str:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure((4.7, 2.9))
        axes = figure.add_axes((0.135, 0.15, 0.84, 0.82), xlabel=x[0], ylabel=y[0])
        for line in lines:
            _plot(axes, line)
        for level in levels:
            axes.axhline(level.y, color=level.colour, linewidth=0.8, linestyle=(0, (4, 3)))
            place = axes.get_yaxis_transform()
            axes.text(
                1, level.y, level.label, transform=place, ha="right", va="bottom", size=8.5, c=_GREY
            )
        if alarms:
            axes.plot(*zip(*alarms, strict=True), "o", ms=10, mfc="none", mec=_ALARM, mew=1.5)
        _scale(axes, x[1], y[1])
        axes.grid(axis="y", color="#eceef2")
        axes.set_axisbelow(True)
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(drawn := io.StringIO(), format="svg", transparent=True, metadata=metadata)
    return drawn.getvalue()[drawn.getvalue().index("<svg") :]


def _plot(axes: Axes, line: Line) -> None:
    x, y, *band = np.array([line.x, line.y, *(line.band or ())], float)
    dots = "o" if line.has_dots and len(x) <= _MOST_DOTS else ""
    style = "--" if line.is_dashed else "-"
    axes.plot(x, y, color=line.colour, linestyle=style, linewidth=1.6, marker=dots, markersize=3.5)
    if band:
        some = np.unique(np.linspace(0, len(x) - 1, _MOST_POINTS).astype(int))
        axes.fill_between(
            x[some], band[0][some], band[1][some], color=line.colour, alpha=0.13, lw=0
        )


def _scale(axes: Axes, x: Scale, y: Scale) -> None:
    if x == "doubling":
        axes.set_xscale("log", base=2)
    elif axes.dataLim.width >= 2:  # steps are whole
        axes.xaxis.set_major_locator(ticker.MaxNLocator(7, steps=[1, 2, 5, 10], integer=True))
    if y == "log":
        axes.set_yscale("log")
        axes.margins(y=0.1)
        low, high = axes.get_ylim()
        steps = (1, 2, 5) if high / low < 300 else (1,)
        is_narrow = high / low < 8
        axes.yaxis.set_major_locator(
            ticker.MaxNLocator(6) if is_narrow else ticker.LogLocator(subs=steps)
        )
    axes.minorticks_off()
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(lambda value, _: _brief(value))


def _brief(value: float) -> str:
    for size, letter in (1e6, "M"), (1e3, "k"):
        if size <= abs(value) < 1e9:
            return f"{value / size:.4g}{letter}"
    return f"{value:.4g}"

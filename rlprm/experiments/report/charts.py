"""The figures of reports. Shares come in as fractions, and are drawn out of 100."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from rlprm.experiments.report.document import Measure
from rlprm.files.text import printable

_MARKERS = "osD^vP<X>*"


@dataclass(frozen=True)
class Curve:
    x: Sequence[float]
    y: Sequence[float]
    low: Sequence[float]
    high: Sequence[float]


@dataclass(frozen=True)
class Priced:
    accuracy: Measure
    minutes: float
    least_minutes: float
    """With its one-off cost spread over its runs."""


def curves(lines: Mapping[str, Curve], x_label: str, y_label: str) -> Figure:
    figure, axes = _canvas(4, xlabel=x_label, ylabel=y_label)
    for index, (name, line) in enumerate(lines.items()):
        style: dict[str, Any] = _style(index) | {"markersize": 4 if len(line.x) < 20 else 0}
        axes.plot(line.x, _percent(line.y), label=_literal(name), **style)
        axes.fill_between(line.x, _percent(line.low), _percent(line.high), color=style["color"], alpha=0.12, lw=0)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    return _with_legend(figure)


def intervals(measures: Mapping[str, Measure], x_label: str, scale: float = 100) -> Figure:
    figure, axes = _canvas(1 + 0.35 * len(measures), xlabel=x_label, ylim=(len(measures) - 0.5, -0.5))
    axes.axvline(0, color="black", linewidth=0.8)
    for place, measure in enumerate(measures.values()):
        if measure.value is not None:
            axes.plot(scale * np.array(measure.interval or []), [place] * len(measure.interval or []), color="C0")
            axes.plot(scale * measure.value, place, "o", color="C0")
    axes.set_yticks(range(len(measures)), list(map(_literal, measures)))
    return figure


def accuracy_against_cost(points: Mapping[str, Priced], before: float | None, x_label: str) -> Figure:
    figure, axes = _canvas(4.4, xlabel=x_label, ylabel="Held-out accuracy (%)")
    if before is not None:
        axes.axhline(100 * before, color="grey", linestyle="--", linewidth=1, label="before RL")
    for index, (name, point) in enumerate(points.items()):
        style, height = _style(index), 100 * (point.accuracy.value or 0)
        if span := point.accuracy.interval:
            axes.plot([point.minutes] * 2, _percent(span), color=style["color"], alpha=0.6, linewidth=1.2)
        if point.least_minutes < 0.99 * point.minutes:
            axes.plot([point.least_minutes, point.minutes], [height] * 2, ":", color=style["color"], linewidth=1)
            axes.plot(point.least_minutes, height, markerfacecolor="white", **style)
        axes.plot(point.minutes, height, linestyle="none", markersize=7, label=_literal(name), **style)
    axes.set_xlim(left=0)
    return _with_legend(figure)


def reliability(scorers: Mapping[str, Sequence[Mapping[str, float]]], y_label: str) -> Figure:
    figure, axes = _canvas(4, xlabel="Score (%)", ylabel=y_label, xlim=(-2, 102), ylim=(-2, 102), aspect="equal")
    axes.plot([0, 100], [0, 100], color="grey", linestyle="--", linewidth=1, label="perfect")
    for index, (name, bins) in enumerate(scorers.items()):
        scores, right, sizes = (np.array([each[key] for each in bins]) for key in ("score", "right", "steps"))
        style = _style(index)
        axes.plot(100 * scores, 100 * right, color=style["color"], linewidth=0.8, label=_literal(name))
        axes.scatter(100 * scores, 100 * right, 8 + 200 * sizes / sizes.sum(), **style)
    return _with_legend(figure)


def _canvas(height: float, **settings: Any) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(8.5, height), layout="constrained")
    axes = figure.subplots()
    axes.set(**settings)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return figure, axes


def _with_legend(figure: Figure) -> Figure:
    figure.legend(loc="outside right center", frameon=False)
    return figure


def _style(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "marker": _MARKERS[(index + index // 10) % 10]}


def _percent(shares: Sequence[float]) -> np.ndarray:
    return 100 * np.array(shares)


def _literal(name: str) -> str:
    """Matplotlib reads dollars as mathematics, and hides a label that starts with an underscore."""
    return " " * name.startswith("_") + printable(name)[:48].replace("$", r"\$")

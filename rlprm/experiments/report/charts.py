"""The charts of reports. Shares come in as fractions, and are drawn out of 100."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rlprm.experiments.report.document import Measure
from rlprm.files.text import printable

_MARKERS = "osD^vP<X>*"
_WIDTH = 8.5


class Panel(NamedTuple):
    title: str
    accuracies: Mapping[str, Measure]
    before: float | None


class Price(NamedTuple):
    minutes: float
    amortised_minutes: float
    """With the one-off cost shared among the arm's runs."""


def curves(lines: Mapping[str, Any], y_label: str) -> Figure:
    """Each line is a list of points: sampled tokens, accuracy, and the low and high edges of its band."""
    figure, (axes,) = _canvas(4, xlabel="Sampled tokens", ylabel=y_label)
    for index, (name, points) in enumerate(lines.items()):
        (x, y, low, high), style = np.transpose(points), _style(index)
        axes.plot(x, 100 * y, label=_literal(name), markersize=4 if len(x) < 20 else 0, **style)
        axes.fill_between(x, 100 * low, 100 * high, color=style["color"], alpha=0.12, lw=0)
    axes.xaxis.set_major_formatter("{x:,.10g}")
    return _with_legend(figure)


def intervals(measures: Mapping[str, Measure], x_label: str, scale: float = 100) -> Figure:
    figure, (axes,) = _canvas(1 + 0.35 * len(measures), xlabel=x_label, ylim=(len(measures) - 0.5, -0.5))
    axes.axvline(0, color="black", linewidth=0.8)
    for place, measure in enumerate(measures.values()):
        if measure.value is not None:
            axes.plot(scale * np.array(measure.interval or []), [place] * len(measure.interval or []), color="C0")
            axes.plot(scale * measure.value, place, "o", color="C0")
    axes.set_yticks(range(len(measures)), list(map(_literal, measures)))
    return figure


def accuracy_against_cost(panels: Sequence[Panel], prices: Mapping[str, Price], x_label: str) -> Figure:
    figure, column = _canvas(1.4 + 3 * len(panels), len(panels), ylabel="Held-out accuracy (%)")
    for axes, panel in zip(column, panels, strict=True):
        if panel.before is not None:
            axes.axhline(100 * panel.before, color="grey", linestyle="--", linewidth=1, label="before RL")
        for index, (name, price) in enumerate(prices.items()):
            if name in panel.accuracies:
                _mark(axes, _literal(name), panel.accuracies[name], price, _style(index))
        axes.set(title=panel.title, ylim=_view(panel))
    column[-1].set(xlabel=x_label, xlim=(0, None))
    return _with_legend(figure)


def reliability(scorers: Mapping[str, Sequence[Mapping[str, float]]], y_label: str) -> Figure:
    figure, (axes,) = _canvas(4, xlabel="Score (%)", ylabel=y_label, xlim=(-2, 102), ylim=(-2, 102), aspect="equal")
    axes.plot([0, 100], [0, 100], color="grey", linestyle="--", linewidth=1, label="perfect")
    for index, (name, bins) in enumerate(scorers.items()):
        scores, right, sizes = (np.array([each[key] for each in bins]) for key in ("score", "right", "steps"))
        style = _style(index)
        axes.plot(100 * scores, 100 * right, color=style["color"], linewidth=0.8, label=_literal(name))
        axes.scatter(100 * scores, 100 * right, 8 + 200 * sizes / sizes.sum(), **style)
    return _with_legend(figure)


def _mark(axes: Axes, label: str, accuracy: Measure, price: Price, style: dict[str, Any]) -> None:
    height = 100 * (accuracy.value or 0)
    if span := accuracy.interval:
        axes.plot([price.minutes] * 2, 100 * np.array(span), color=style["color"], alpha=0.6, linewidth=1.2)
    if price.amortised_minutes < 0.99 * price.minutes:
        axes.plot([price.amortised_minutes, price.minutes], [height] * 2, ":", color=style["color"], linewidth=1)
        axes.plot(price.amortised_minutes, height, markerfacecolor="white", **style)
    axes.plot(price.minutes, height, linestyle="none", markersize=7, label=label, **style)


def _view(panel: Panel) -> tuple[float, float]:
    """An interval over twice the usual width runs off the panel, since it would flatten the other arms."""
    spans = [each.interval for each in panel.accuracies.values() if each.interval]
    widest = 2 * median([high - low for low, high in spans] or [0])
    ends = [end for low, high in spans if high - low <= widest for end in (low, high)]
    means = [panel.before, *(each.value for each in panel.accuracies.values())]
    heights = 100 * np.array([*ends, *(mean for mean in means if mean is not None)])
    margin = max(0.05 * np.ptp(heights), 0.5)
    return heights.min() - margin, heights.max() + margin


def _canvas(height: float, panels: int = 1, **settings: Any) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(_WIDTH, height), layout="constrained")
    figure.subplots(panels, sharex=True, subplot_kw=settings)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure, figure.axes


def _with_legend(figure: Figure) -> Figure:
    lines = [line for axes in figure.axes for line in axes.lines if not str(line.get_label()).startswith("_")]
    distinct = {(line.get_label(), line.get_color()): line for line in lines}
    figure.legend(handles=list(distinct.values()), loc="outside right center", frameon=False)
    return figure


def _style(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "marker": _MARKERS[(index + index // 10) % 10]}


def _literal(name: str) -> str:
    """Matplotlib reads dollars as mathematics, and hides a label that starts with an underscore."""
    return " " * name.startswith("_") + printable(name)[:48].replace("$", r"\$")

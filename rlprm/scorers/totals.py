"""One score for a whole trace, from its steps' scores."""

from collections.abc import Callable, Sequence
from math import exp, log, prod
from statistics import fmean
from typing import Literal

from rlprm.types import Verdict

Total = Literal["min", "product", "last", "mean", "geometric_mean", "sum", "mean_and_trajectory"]


def geometric_mean(scores: Sequence[float]) -> float:
    return exp(fmean(log(max(score, 1e-10)) for score in scores)) if scores else 0.0


_RULES: dict[str, Callable[[Sequence[float]], float]] = {
    "min": min,
    "product": prod,
    "last": lambda scores: scores[-1],
    "mean": fmean,
    "geometric_mean": geometric_mean,
    "sum": sum,
}


def total_score(verdict: Verdict | None, rule: Total) -> float | None:
    """0 for a trace without steps, and None for one with a step that has no score."""
    if verdict is None or None in verdict.scores:
        return None
    if not (scores := [score or 0.0 for score in verdict.scores]):
        return 0.0
    if rule == "mean_and_trajectory":  # Fin-PRM's ranking score
        return fmean(scores) + (verdict.trajectory or 0.0)
    return _RULES[rule](scores)

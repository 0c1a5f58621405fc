"""Step scorers, for inference only."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import exp, log, prod
from statistics import fmean
from typing import Literal, Protocol

from rlprm.types import Trace, Verdict


class StepScorer(Protocol):
    """Anything that gives a verdict on each trace."""

    def score(self, traces: Sequence[Trace]) -> Sequence[Verdict | None]:
        """A verdict for each trace, in order; None where there is none to give."""


LastStepScorer = Callable[[Sequence[Trace]], Sequence[Verdict | None]]
"""Gives a verdict on only the last step of each trace. It may keep what it has computed for the earlier ones."""


def last_step_scorer(scorer: StepScorer) -> LastStepScorer:
    """The scorer's own follower. One that has none reads each trace from its start again."""
    if hasattr(scorer, "follow"):
        return scorer.follow()
    return lambda traces: [verdict and _last(verdict) for verdict in scorer.score(traces)]


def _last(verdict: Verdict) -> Verdict:
    by_step = ("scores", "evidence", "critiques", "searched")
    return replace(verdict, **{name: getattr(verdict, name)[-1:] for name in by_step})


Aggregation = Literal["min", "product", "last", "mean", "geometric_mean", "sum", "mean_and_trajectory"]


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


def aggregate_scores(verdict: Verdict | None, rule: Aggregation) -> float | None:
    """0 for a trace without steps, and None for one with a step that has no score."""
    if verdict is None or None in verdict.scores:
        return None
    if not (scores := [score or 0.0 for score in verdict.scores]):
        return 0.0
    if rule == "mean_and_trajectory":  # Fin-PRM's ranking score
        return fmean(scores) + (verdict.trajectory or 0.0)
    return _RULES[rule](scores)

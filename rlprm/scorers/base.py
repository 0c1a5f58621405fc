"""The interface of step scorers, and functions of any scorer's verdicts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from math import exp, log, prod
from statistics import fmean
from typing import Any, Literal, Protocol

from rlprm.types import Trace, Verdict

_BY_STEP = ("scores", "evidence", "critiques", "searched")

Aggregation = Literal["min", "product", "last", "mean", "geometric_mean", "sum", "mean_and_trajectory"]
LastStepScorer = Callable[[Sequence[Trace]], Sequence[Verdict | None]]
"""Gives a verdict on only the last step of each trace. It may cache what it has computed for the earlier ones."""


class StepScorer(Protocol):
    """Anything that gives a verdict on each trace."""

    def score(self, traces: Sequence[Trace]) -> Sequence[Verdict | None]:
        """A verdict for each trace, in order; None where there is none to give."""


def last_step_scorer(scorer: StepScorer) -> LastStepScorer:
    """For traces that grow a step at a time. A scorer without one of its own reads each from its start again."""
    if hasattr(scorer, "last_step_scorer"):
        return scorer.last_step_scorer()
    return lambda traces: [
        verdict and replace(verdict, **{name: getattr(verdict, name)[-1:] for name in _BY_STEP})
        for verdict in scorer.score(traces)
    ]


def prefixes(trace: Trace) -> list[Trace]:
    """The trace up to each of its steps."""
    return [Trace(trace.query, trace.steps[: end + 1]) for end in range(len(trace.steps))]


def join_steps(keys: Iterable[Sequence[Any]], steps: Mapping[Any, Verdict]) -> list[Verdict]:
    """A verdict for each trace, given the keys of its steps' verdicts. A shared step's tokens are counted once."""
    unpaid, verdicts = {key: step.tokens for key, step in steps.items()}, []
    for own in keys:
        by_step: dict[str, Any] = {name: sum((getattr(steps[key], name) for key in own), ()) for name in _BY_STEP}
        verdicts.append(Verdict(**by_step, tokens=sum(unpaid.pop(key, 0) for key in own)))
    return verdicts


def geometric_mean(scores: Sequence[float]) -> float:
    return exp(fmean(log(max(score, 1e-10)) for score in scores)) if scores else 0.0


def aggregate_scores(verdict: Verdict | None, rule: Aggregation) -> float | None:
    """One score for a whole trace: 0 if it has no steps, and None if one of them has no score."""
    if verdict is None or None in verdict.scores:
        return None
    if not (scores := [score or 0.0 for score in verdict.scores]):
        return 0.0
    if rule == "mean_and_trajectory":  # Fin-PRM's ranking score
        return fmean(scores) + (verdict.trajectory or 0.0)
    rules: dict[str, Any] = {"min": min, "product": prod, "mean": fmean, "geometric_mean": geometric_mean, "sum": sum}
    return scores[-1] if rule == "last" else rules[rule](scores)

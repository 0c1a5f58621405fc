"""Scoring traces as they grow, a step at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from rlprm.scorers import StepScorer
from rlprm.types import Trace, Verdict

Follower = Callable[[Sequence[Trace]], Sequence[Verdict | None]]
"""Gives a verdict on only the last step of each trace. It may keep what it has computed for the earlier ones."""


def follow(scorer: StepScorer) -> Follower:
    """The scorer's own follower. One that has none reads each trace from its start again."""
    if hasattr(scorer, "follow"):
        return scorer.follow()
    return lambda traces: [verdict and _last(verdict) for verdict in scorer.score(traces)]


def _last(verdict: Verdict) -> Verdict:
    by_step = ("scores", "evidence", "critiques", "searched")
    return replace(verdict, **{name: getattr(verdict, name)[-1:] for name in by_step})

"""How well a score tells right solutions from wrong ones, beside two baselines that need no model."""

from collections.abc import Sequence
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple

from more_itertools import map_reduce

from rlprm.metrics.estimates import mean_interval
from rlprm.metrics.steps import BinaryScores, Metrics, with_interval

BASELINES = ("length", "majority")


class Solution(NamedTuple):
    question: str
    correct: bool
    score: float
    length: float
    """Minus its length, since shorter solutions are more often right."""
    majority: float
    """The share of its question's solutions that give its answer."""


def evaluate_solutions(solutions: Sequence[Solution]) -> Metrics:
    """A pooled AUROC also rewards telling easy questions from hard ones, which is of no use to RL or to search."""
    by_question = map_reduce(solutions, attrgetter("question"))
    mixed = [own for own in by_question.values() if len({each.correct for each in own}) > 1]

    def measure(name: str) -> Metrics:
        pooled, within = _binary(solutions, name), [_binary(own, name).auroc() or 0.0 for own in mixed]
        return {
            **_mean("auroc_within_question", within),
            **_mean("best_of_n", [best_is_right(own, name) for own in by_question.values()]),
            **with_interval("auroc_pooled", pooled.auroc(), pooled.resampled_auroc, [s.question for s in solutions]),
        }

    counts = {"solutions": len(solutions), "mixed_questions": len(mixed)}
    return counts | measure("score") | {"baselines": {name: measure(name) for name in BASELINES}}


def best_is_right(solutions: Sequence[Solution], name: str) -> float:
    """The chance that the solution with the highest `name` is right. A tie is broken at random."""
    best = max(getattr(each, name) for each in solutions)
    return fmean(each.correct for each in solutions if getattr(each, name) == best)


def _mean(name: str, values: Sequence[float]) -> Metrics:
    return {name: fmean(values) if values else None, f"{name}_interval": mean_interval(values)}


def _binary(solutions: Sequence[Solution], name: str) -> BinaryScores:
    return BinaryScores([(getattr(each, name), each.correct) for each in solutions])

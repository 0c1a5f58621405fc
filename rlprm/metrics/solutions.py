"""How well a score tells right solutions from wrong ones, beside two baselines that need no model."""

from collections.abc import Sequence
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple

import numpy as np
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
    within = {name: np.array([_binary(own, name).auroc() for own in mixed]) for name in ("score", *BASELINES)}

    def measure(name: str) -> Metrics:
        pooled = _binary(solutions, name)
        return {
            **_mean("auroc_within_question", within[name].tolist()),
            **_mean("best_of_n", [best_is_right(own, name) for own in by_question.values()]),
            **with_interval("auroc_pooled", pooled.auroc(), pooled.resampled_auroc, [s.question for s in solutions]),
        }

    baselines = {
        name: measure(name) | _mean("prm_lead", (within["score"] - within[name]).tolist()) for name in BASELINES
    }
    return {"solutions": len(solutions), "mixed_questions": len(mixed), **measure("score"), "baselines": baselines}


def best_is_right(solutions: Sequence[Solution], name: str) -> float:
    """The chance that the solution with the highest `name` is right. A tie is broken at random."""
    best = max(getattr(each, name) for each in solutions)
    return fmean(each.correct for each in solutions if getattr(each, name) == best)


def _mean(name: str, values: Sequence[float]) -> Metrics:
    return {name: fmean(values) if values else None, f"{name}_interval": mean_interval(values)}


def _binary(solutions: Sequence[Solution], name: str) -> BinaryScores:
    return BinaryScores([(getattr(each, name), each.correct) for each in solutions])

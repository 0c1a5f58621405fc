"""One advantage for a whole rollout, as in GRPO."""

from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from pydantic import Field

from rlprm.credit.base import ScoredSteps, spread, standardise
from rlprm.settings import Settings

Scores = Sequence[float | None]
_EPSILON = 1e-4  # TRL's


class Outcome(Settings):
    """Collapses step scores to their minimum: the control for whether credit by step matters."""

    rule: Literal["outcome"] = "outcome"
    min_spread: float = Field(default=0.1, ge=0)

    def rewards(self, group: Sequence[ScoredSteps]) -> list[list[float]]:
        return [[0.0] * (len(rollout.scores) - 1) + [min(rollout.scores)] for rollout in group]

    def advantages(self, group: Sequence[ScoredSteps]) -> list[list[float]]:
        values = standardise([min(rollout.scores) for rollout in group], self.min_spread)
        return [[value] * len(rollout.scores) for value, rollout in zip(values, group, strict=True)]


def rollout_advantages(
    batch: Sequence[Sequence[Scores]],
    weights: Sequence[float],
    scale: str = "group",
    aggregation: str = "sum_then_normalize",
) -> list[list[float]]:
    """TRL's advantages, (group, rollout), from scores shaped (group, rollout, reward). An unscored rollout gets 0.

    `scale` and `aggregation` are its `scale_rewards` and `multi_objective_aggregation`.
    """
    if aggregation == "normalize_then_sum":
        totals = [[weighted_sum(row, weights) for row in _normalise_rewards(group)] for group in batch]
        pooled = iter(_normalise([total for group in totals for total in group]))
        return [[next(pooled) or 0.0 for _ in group] for group in totals]

    totals = [[weighted_sum(row, weights) for row in group] for group in batch]
    batch_spread = spread([total for group in totals for total in group if total is not None])
    divisor = {"group": None, "batch": batch_spread + _EPSILON, "none": 1.0}[scale]
    return [[value or 0.0 for value in _normalise(group, divisor)] for group in totals]


def weighted_sum(scores: Scores, weights: Sequence[float]) -> float | None:
    terms = [score * weight for score, weight in zip(scores, weights, strict=True) if score is not None]
    return sum(terms) if terms else None


def _normalise(scores: Scores, divisor: float | None = None) -> list[float | None]:
    known = [score for score in scores if score is not None]
    if len(set(known)) < 2:  # exactly zero, whatever rounding would make of the mean
        return [None if score is None else 0.0 for score in scores]
    mean, divisor = fmean(known), divisor or spread(known) + _EPSILON
    return [None if score is None else (score - mean) / divisor for score in scores]


def _normalise_rewards(group: Sequence[Scores]) -> list[Scores]:
    columns = [_normalise(column) for column in zip(*group, strict=True)]
    return [[column[rollout] for column in columns] for rollout in range(len(group))]

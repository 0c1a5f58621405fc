"""Clip and Delta (arXiv 2410.15115)."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import Literal

from rlprm.credit.base import ScoredSteps, suffix_sums
from rlprm.settings import Settings


class ClipDelta(Settings):
    """Clip keeps only a score's shortfall below a threshold. Delta makes the return from a step its own score."""

    rule: Literal["clip_delta"] = "clip_delta"
    clip: bool = True
    delta: bool = True
    threshold: float | None = None
    """Clip's eta; by default the group's mean score."""

    def shape(self, scores: Sequence[float], threshold: float) -> list[float]:
        rewards = [min(score - threshold, 0.0) for score in scores] if self.clip else list(scores)
        if self.delta:  # the last step is left to the outcome reward
            rewards = [reward - following for reward, following in pairwise([*rewards[:-1], 0.0, 0.0])]
        return rewards

    def rewards(self, group: Sequence[ScoredSteps]) -> list[list[float]]:
        threshold = fmean(s for rollout in group for s in rollout.scores) if self.threshold is None else self.threshold
        return [self.shape(rollout.scores, threshold) for rollout in group]

    def advantages(self, group: Sequence[ScoredSteps]) -> list[list[float]]:
        returns = [suffix_sums(rewards) for rewards in self.rewards(group)]
        baseline = fmean(value for rollout in returns for value in rollout)  # stands in for the paper's critic
        return [[value - baseline for value in rollout] for rollout in returns]

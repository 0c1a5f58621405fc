"""PURE's min-form credit."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import Field
from scipy.special import softmax

from rlprm.credit.base import ScoredSteps, suffix_sums
from rlprm.settings import Settings


class MinForm(Settings):
    """Weights step rewards so that their sum is close to the worst, less the other rollouts' reward per token."""

    rule: Literal["min_form"] = "min_form"
    temperature: float = Field(default=0.1, gt=0)

    def shape(self, scores: Sequence[float]) -> list[float]:
        rewards = 2 * np.asarray(scores) - 1
        return (softmax(-rewards / self.temperature) * rewards).tolist()

    def rewards(self, group: Sequence[ScoredSteps]) -> list[list[float]]:
        return [self.shape(rollout.scores) for rollout in group]

    def advantages(self, group: Sequence[ScoredSteps]) -> list[list[float]]:
        rewards = self.rewards(group)
        total_reward = sum(map(sum, rewards))
        total_tokens = sum(sum(rollout.lengths) for rollout in group)
        advantages = []
        for own, rollout in zip(rewards, group, strict=True):
            baseline = (total_reward - sum(own)) / (total_tokens - sum(rollout.lengths))
            advantages.append(suffix_sums([r - baseline * n for r, n in zip(own, rollout.lengths, strict=True)]))
        return advantages

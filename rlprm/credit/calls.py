"""Credit for tool calls, which lands on their tokens alone. Scores and advantages are (rollout, call)."""

from abc import abstractmethod
from collections.abc import Sequence
from statistics import mean
from typing import Literal

from rlprm.credit.base import AdditiveRule, ScoredRollout


class CallRule(AdditiveRule):
    scope = "tool calls"

    @abstractmethod
    def advantages(self, group: Sequence[Sequence[float]]) -> list[list[float]]: ...

    @abstractmethod
    def shape(self, scores: Sequence[float]) -> list[float]:
        """One rollout's rewards without the baseline, for a trainer that has a critic."""

    def credit(self, group: Sequence[ScoredRollout]) -> list[list[float]]:
        scored = [_scores(member) for member in group if member.is_scored]
        found = iter(self.advantages(scored) if scored else ())
        return [next(found) if member.is_scored else _scores(member) for member in group]

    def shaped_rewards(self, group: Sequence[ScoredRollout]) -> list[list[float]]:
        return [self.shape(_scores(member)) if member.is_scored else _scores(member) for member in group]


class ToolPo(CallRule):
    """ToolPO (arXiv 2510.21618): every call gets its rollout's count of good calls, less the group's mean count."""

    rule: Literal["toolpo"] = "toolpo"

    def shape(self, scores: Sequence[float]) -> list[float]:
        return list(scores)

    def advantages(self, group: Sequence[Sequence[float]]) -> list[list[float]]:
        baseline = mean(map(sum, group))
        return [[sum(scores) - baseline] * len(scores) for scores in group]


class PerCall(CallRule):
    """Each call gets its own score, less the mean over the group's calls."""

    rule: Literal["per_call"] = "per_call"

    def shape(self, scores: Sequence[float]) -> list[float]:
        """Only a call's shortfall from 1, so that making more calls cannot pay."""
        return [min(score - 1, 0.0) for score in scores]

    def advantages(self, group: Sequence[Sequence[float]]) -> list[list[float]]:
        baseline = mean([score for scores in group for score in scores] or [0.0])
        return [[score - baseline for score in scores] for scores in group]


def _scores(member: ScoredRollout) -> list[float]:
    return [score or 0.0 for score in member.scores]

"""Credit for tool calls, which lands on their tokens alone. Scores and advantages are (rollout, call)."""

from collections.abc import Sequence
from statistics import mean
from typing import Literal

from rlprm.settings import Settings


class ToolPo(Settings):
    """ToolPO (arXiv 2510.21618): every call gets its rollout's count of good calls, less the group's mean count."""

    rule: Literal["toolpo"] = "toolpo"

    def shape(self, scores: Sequence[float]) -> list[float]:
        return list(scores)

    def advantages(self, group: Sequence[Sequence[float]]) -> list[list[float]]:
        baseline = mean(map(sum, group))
        return [[sum(scores) - baseline] * len(scores) for scores in group]


class PerCall(Settings):
    """Each call gets its own score, less the mean over the group's calls."""

    rule: Literal["per_call"] = "per_call"

    def shape(self, scores: Sequence[float]) -> list[float]:
        """Only a call's shortfall from 1, so that making more calls cannot pay."""
        return [min(score - 1, 0.0) for score in scores]

    def advantages(self, group: Sequence[Sequence[float]]) -> list[list[float]]:
        baseline = mean([score for scores in group for score in scores] or [0.0])
        return [[score - baseline for score in scores] for scores in group]

"""Process supervision as in DeepSeekMath (arXiv 2402.03300, section 4.1.3)."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from rlprm.credit.base import ScoredSteps, standardise, suffix_sums
from rlprm.settings import Settings


class ProcessGrpo(Settings):
    """Standardises all the group's step scores together; a step is credited with its own and all later ones."""

    rule: Literal["process_grpo"] = "process_grpo"
    min_spread: float = Field(default=0.1, ge=0)

    def advantages(self, group: Sequence[ScoredSteps]) -> list[list[float]]:
        pooled = iter(standardise([score for rollout in group for score in rollout.scores], self.min_spread))
        return [suffix_sums([next(pooled) for _ in rollout.scores]) for rollout in group]

"""Step rewards from a process reward model."""

from collections.abc import Sequence
from typing import Any

from rlprm.credit import DEFAULT_RULE
from rlprm.rewards.base import StepReward
from rlprm.scorers import StepScorer
from rlprm.types import Group, Trace, Verdict


class ProcessReward(StepReward):
    """Has a step scorer judge each rollout. The scorer sees the query and the steps, never the reference."""

    def __init__(self, scorer: StepScorer, credit: Any = DEFAULT_RULE) -> None:
        self.name = "process"
        self.scorer = scorer
        self.credit = credit

    def score(self, groups: Sequence[Group]) -> Sequence[Verdict | None]:
        return self.scorer.score([Trace(g.problem.query, rollout.step_texts) for g in groups for rollout in g.rollouts])

"""Step rewards from a process reward model."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from rlprm.credit import DEFAULT_RULE
from rlprm.rewards.base import StepReward
from rlprm.rewards.outcome import OutcomeReward
from rlprm.scorers import StepScorer
from rlprm.scorers.calibration import Calibration
from rlprm.settings import Settings
from rlprm.types import Group, Problem, Trace, Verdict


class UpkeepSettings(Settings):
    """How a PRM follows the policy, from the outcomes of recent rollouts."""

    mode: Literal["recalibrate", "refresh"] = "recalibrate"
    every: int = Field(default=10, gt=0)
    """Rounds of sampling."""
    learning_rate: float = Field(default=2e-5, gt=0)
    """For `refresh`, which trains a classifier's weights."""


class ProcessReward(StepReward):
    """Has a step scorer judge each rollout. The scorer sees the query and the steps, never the reference."""

    upkeep: UpkeepSettings | None = None

    def __init__(self, scorer: StepScorer, credit: Any = DEFAULT_RULE, upkeep: UpkeepSettings | None = None) -> None:
        self.name = "process"
        self.scorer = scorer
        self.credit = credit
        self.upkeep, self.calibration = upkeep, Calibration()

    def check(self, problems: Sequence[Problem]) -> None:
        if self.upkeep:
            OutcomeReward().check(problems)

    def score(self, groups: Sequence[Group]) -> Sequence[Verdict | None]:
        traces = [Trace(group.problem.query, rollout.step_texts) for group in groups for rollout in group.rollouts]
        verdicts = self.scorer.score(traces)
        return [verdict and self.calibration.apply(verdict) for verdict in verdicts] if self.upkeep else verdicts

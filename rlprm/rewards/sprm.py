"""Step scores from a head on the policy, which the trainer teaches from outcomes alone."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from pydantic import Field

from rlprm.rewards.base import StepReward
from rlprm.rewards.outcome import OutcomeReward
from rlprm.scorers.causal import Row
from rlprm.scorers.sprm import SelfPRM
from rlprm.settings import Settings
from rlprm.types import Group, Problem, Rollout, Verdict


class SprmSettings(Settings):
    learning_rate: float = Field(default=1e-5, gt=0)
    dropout: float = Field(default=0.5, ge=0, lt=1)
    backbone_share: float = Field(default=1e-4, ge=0, le=1)
    """Of the head's gradient, which enters the policy."""
    balance: bool = True
    """Weigh the classes as the authors' code does. Otherwise the loss is the paper's."""


class SprmReward(StepReward):
    """Keywords are `SprmSettings`. At a weight of 0 the head is trained and logged, and gives the policy no credit."""

    scorer: SelfPRM
    """The trainer supplies it."""

    def __init__(self, **options: Any) -> None:
        self.name, self.settings = "sprm", SprmSettings(**options)

    def check(self, problems: Sequence[Problem]) -> None:
        OutcomeReward().check(problems)

    def score(self, groups: Sequence[Group]) -> list[Verdict]:
        return self.scorer.score_rows([as_row(group, rollout) for group in groups for rollout in group.rollouts])


def as_row(group: Group, rollout: Rollout) -> Row:
    markers = tuple(len(group.prompt_ids) + last - 1 for last in last_tokens(rollout))
    return Row((*group.prompt_ids, *rollout.ids), markers)


def last_tokens(rollout: Rollout) -> list[int]:
    """Where each scorable step ends."""
    ends = list(accumulate(len(step.ids) for step in rollout.steps))
    return [ends[index] - 1 for index in rollout.scorable]

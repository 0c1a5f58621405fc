"""The three kinds of reward."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from rlprm.credit import DEFAULT_RULE
from rlprm.types import Group, Problem, Verdict


class BaseReward:
    credit: Any = None
    """The rule that turns scores into advantages: a name, or a mapping with `rule` and its settings."""

    @property
    def name(self) -> str:
        """Its series in the logs."""
        return getattr(self, "_name", type(self).__name__)

    @name.setter
    def name(self, name: str) -> None:
        self._name = name

    def check(self, problems: Sequence[Problem]) -> None:
        """Raise `UserError` if the reward cannot apply to these problems. Called before the policy loads."""


class Reward(BaseReward, ABC):
    """Scores whole rollouts. Its `credit` may be a rule for trees."""

    @abstractmethod
    def score(self, groups: Sequence[Group]) -> Sequence[float | None]:
        """A score for each rollout of each group, in order; None where there is none to give."""


class StepReward(BaseReward, ABC):
    """Scores steps."""

    credit: Any = DEFAULT_RULE

    @abstractmethod
    def score(self, groups: Sequence[Group]) -> Sequence[Verdict | Sequence[float | None] | None]:
        """For each rollout of each group, in order, a score from 0 to 1 for each of its `step_texts`; or None."""


class CallReward(BaseReward, ABC):
    """Scores tool calls."""

    credit: Any = "toolpo"

    @abstractmethod
    def score(self, groups: Sequence[Group]) -> Sequence[Sequence[float] | None]:
        """For each rollout of each group, in order, a score for each of its `calls`; or None."""

"""The four kinds of reward, and the ways in which a reward can take part in training beyond scoring."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from rlprm.types import Group, Problem, Rollout, Verdict

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedModel
    from trl import GRPOConfig

    from rlprm.models.heads import Head
    from rlprm.rollout.chains import Chains, Strategy
    from rlprm.rollout.environments import Environments


class BaseReward:
    credit: Any = None
    """The rule that turns scores into advantages: a name, a function, or a mapping as in a recipe."""
    reads_answers: ClassVar[bool] = False
    """Whether the answer checker must be able to read every problem's gold answer."""
    runs_policy: ClassVar[bool] = False
    """Whether it scores with the policy itself, and so in the policy's mixed precision."""

    @property
    def name(self) -> str:
        """What its metrics are called."""
        return getattr(self, "_name", type(self).__name__)

    @name.setter
    def name(self, name: str) -> None:
        self._name = name

    def check(self, problems: Sequence[Problem]) -> None:
        """Raise `UserError` if the reward cannot apply to these problems. Called before the policy loads."""

    def check_setup(self, setup: "Setup") -> None:
        """Raise `UserError` if it cannot be trained on in this way."""


class Reward(BaseReward, ABC):
    """Scores whole rollouts. Its `credit` may be a rule for trees, or your own."""

    scope = "whole rollouts"
    scores_validation = True
    """Whether it also scores validation, where each group is one greedy rollout."""

    @abstractmethod
    def score(self, groups: Sequence[Group]) -> Sequence[float | None]:
        """A score for each rollout of each group, in order; None where there is none to give."""


class StepReward(BaseReward, ABC):
    """Scores steps."""

    scope = "steps"
    credit: Any = "survivor"

    @abstractmethod
    def score(self, groups: Sequence[Group]) -> Sequence[Verdict | Sequence[float | None] | None]:
        """For each rollout of each group, in order, a score from 0 to 1 for each of its `step_texts`; or None."""


class CallReward(BaseReward, ABC):
    """Scores tool calls."""

    scope = "tool calls"
    credit: Any = "toolpo"

    @abstractmethod
    def score(self, groups: Sequence[Group]) -> Sequence[Sequence[float] | None]:
        """For each rollout of each group, in order, a score for each of its `calls`; or None."""

    def check_tools(self, problems: Sequence[Problem], tools: Collection[str]) -> None:
        """Raise `UserError` if it has nothing to score with these tools."""


class TokenReward(BaseReward, ABC):
    """Scores tokens."""

    scope = "tokens"
    credit: Any = "per_token"

    @abstractmethod
    def score(self, groups: Sequence[Group]) -> Sequence[Sequence[float | None] | None]:
        """For each rollout of each group, in order, a score for each of its `ids`; or None."""


@dataclass(frozen=True)
class Setup:
    """How a run trains."""

    args: "GRPOConfig"
    rewards: Sequence[BaseReward]
    has_critic: bool
    has_tools: bool
    has_tree: bool
    environments: "Environments | None" = None


@dataclass(frozen=True)
class Phase:
    """A stretch of training: what is asked, how it is sampled, and what becomes of groups with no signal."""

    problems: Sequence[Problem]
    strategy: "Strategy"
    resamples: int = 0
    """How many times a group with no signal is replaced by one for another problem."""
    min_std: float = 0.0
    """If above 0, a group whose rewards have no greater standard deviation has no signal."""
    until: int | None = None
    """The first generation batch that is left to the next phase."""
    rests: bool = False
    """Whether a problem that is always or never solved sits out some epochs."""


class OwnsPhase(ABC):
    """A reward that trains alone, on tasks of its own making, before the other rewards."""

    @abstractmethod
    def phase(self, problems: Sequence[Problem], chains: "Chains") -> Phase: ...


class Judged(NamedTuple):
    """A rollout with one reward's verdict on it, and whether its answer is right."""

    problem: Problem
    rollout: Rollout
    verdict: Any
    correct: bool


class Learner:
    """The part of a reward that learns from outcomes while the policy trains."""

    head: "Head | None" = None
    """A module on the policy, which the trainer optimises by `loss` and saves."""

    def observe(self, batch: Sequence[Judged], generation: int) -> list[dict[str, list[float]]] | None:
        """A collective call. It may return, for each rollout, named values for each token, which `loss` then finds."""
        return None

    def loss(self, outputs: "Tensor", batch: dict[str, "Tensor"]) -> "Tensor":
        """A micro-batch's part of its generation batch's loss, from the head's outputs before each token."""
        raise NotImplementedError

    def save(self, folder: Path) -> None:
        """Whatever is not in its head."""

    def load(self, folder: Path) -> None: ...


class UsesPolicy(ABC):
    """A reward that needs the policy, its tokenizer or the trainer's state."""

    @abstractmethod
    def attach(
        self, policy: "PreTrainedModel", chains: "Chains", trainer_keywords: Callable[[], dict[str, Any]]
    ) -> Learner | None:
        """Called once, when the policy is loaded. The keywords are those that TRL adds to a reward function's."""

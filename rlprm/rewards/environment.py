"""What an environment says of an episode, and of each of its turns."""

from collections.abc import Sequence

from rlprm.errors import UserError
from rlprm.rewards.base import BaseReward, Reward, Setup, StepReward
from rlprm.rollout.environments import Environments
from rlprm.tools.environments import REWARD, TURN_REWARD
from rlprm.types import Episode, Group, Rollout


class EnvironmentReward(Reward):
    """The environment's `get_reward`. Among several environments, `only` names the class that it is taken from."""

    def __init__(self, only: str | None = None, credit: object = None) -> None:
        self.name, self.credit, self._only = only or "environment", credit, only

    def check_setup(self, setup: Setup) -> None:
        _require(self, setup, REWARD)

    def score(self, groups: Sequence[Group]) -> list[float | None]:
        episodes = [_episode(rollout) for group in groups for rollout in group.rollouts]
        return [each.reward if self._only in (None, type(each.environment).__name__) else None for each in episodes]


class TurnReward(StepReward):
    """The environment's `get_turn_reward`, which may be any number."""

    scope = "turns"

    def __init__(self, credit: object = "per_turn") -> None:
        self.name, self.credit = "turns", credit

    def check_setup(self, setup: Setup) -> None:
        _require(self, setup, TURN_REWARD)

    def score(self, groups: Sequence[Group]) -> list[list[float | None]]:
        return [
            [dict(enumerate(_episode(rollout).turn_rewards)).get(step) for step in rollout.scorable]
            for group in groups
            for rollout in group.rollouts
        ]


def own_rewards(environments: Environments) -> list[BaseReward]:
    """As in TRL, there is one for each class that has `get_reward`, under that class's name."""
    whole: list[BaseReward] = [EnvironmentReward(name) for name in environments.having(REWARD)]
    return [*whole, TurnReward()] if environments.having(TURN_REWARD) else whole


def _require(reward: BaseReward, setup: Setup, method: str) -> None:
    if not (setup.environments and setup.environments.having(method)):
        raise UserError(f"The reward '{reward.name}' needs an environment that has `{method}`. Add one, or remove it.")


def _episode(rollout: Rollout) -> Episode:
    assert rollout.episode is not None
    return rollout.episode

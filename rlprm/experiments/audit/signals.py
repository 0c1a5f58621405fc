"""The advantages that a recipe's rewards would send to the loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise, repeat, zip_longest
from statistics import fmean
from typing import Any

from rlprm.credit.base import ScoredRollout, standardise
from rlprm.experience.advantages import compute_advantages
from rlprm.rewards.base import StepReward
from rlprm.rewards.expert import likeness
from rlprm.rewards.manager import RewardManager, ScoredGroup
from rlprm.types import Group


@dataclass(frozen=True)
class Credited:
    scored: ScoredGroup
    tokens: list[list[float]]
    """Advantages, (rollout, token)."""

    def steps(self, index: int) -> list[float]:
        """For each step of a rollout, the mean over the tokens that the policy wrote."""
        rollout, values = self.scored.group.rollouts[index], self.tokens[index]
        edges = pairwise(accumulate((len(step.ids) for step in rollout.steps), initial=0))
        written = rollout.policy_mask
        return [fmean([values[t] for t in range(*span) if written[t]] or [0.0]) for span in edges]

    @property
    def is_flat(self) -> bool:
        return not any(map(any, self.tokens))


@dataclass(frozen=True)
class Signal:
    rewards: RewardManager
    trainer: dict[str, Any]

    def credit(self, groups: Sequence[Group]) -> list[Credited]:
        scored = self.rewards.score(groups)
        scale = {True: "group", False: "none"}.get(given := self.trainer.get("scale_rewards", True), given)
        aggregation = self.trainer.get("multi_objective_aggregation", "sum_then_normalize")
        return [
            Credited(each, [credit.on_every_token() for credit in own])
            for each, own in zip(scored, compute_advantages(scored, scale, aggregation), strict=True)
        ]


class ExpertLikeness(StepReward):
    """Training compares attempts at a step after a gold prefix. Here a rollout's nth step is its attempt at the nth."""

    def __init__(self) -> None:
        self.name, self.credit = "expert_step", _compare_attempts

    def score(self, groups: Sequence[Group]) -> list[list[float]]:
        return [
            list(map(likeness, rollout.step_texts, chain(group.problem.reference.solution, repeat(""))))
            for group in groups
            for rollout in group.rollouts
        ]


def _compare_attempts(group: Sequence[ScoredRollout]) -> list[list[float]]:
    """The attempts at each step are a group of GRPO's."""
    advantages = [[0.0] * len(member.scores) for member in group]
    for places in zip_longest(*(member.rollout.scorable for member in group)):
        attempts = [(index, step) for index, step in enumerate(places) if step is not None]
        scores = [group[index].scores[step] or 0.0 for index, step in attempts]
        for (index, step), value in zip(attempts, standardise(scores, 0), strict=True):
            advantages[index][step] = value
    return advantages

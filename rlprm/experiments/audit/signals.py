"""The advantages that a recipe's rewards would send to the loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise, repeat
from statistics import fmean
from typing import Any

from rlprm.credit.base import standardise
from rlprm.credit.outcome import rollout_advantages
from rlprm.experience.batches import token_advantages
from rlprm.rewards.base import StepReward
from rlprm.rewards.expert import likeness
from rlprm.rewards.panel import Credit, RewardPanel, ScoredGroup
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
    panel: RewardPanel
    trainer: dict[str, Any]

    def credit(self, groups: Sequence[Group]) -> list[Credited]:
        scored = self.panel.score(groups)
        scale = {True: "group", False: "none"}.get(given := self.trainer.get("scale_rewards", True), given)
        aggregation = self.trainer.get("multi_objective_aggregation", "sum_then_normalize")
        pooled = list(map(self.panel.pooled_scores, scored))
        wholes = rollout_advantages(pooled, self.panel.pooled_weights, scale, aggregation)
        return [
            Credited(each, list(map(token_advantages, each.group.rollouts, whole, self._by_step(each))))
            for each, whole in zip(scored, wholes, strict=True)
        ]

    def _by_step(self, scored: ScoredGroup) -> list[Credit]:
        return self.panel.credit(scored)


class ExpertLikeness(StepReward):
    """Training compares attempts at a step after a gold prefix. Here a rollout's nth step is its attempt at the nth."""

    def score(self, groups: Sequence[Group]) -> list[list[float]]:
        return [
            list(map(likeness, rollout.step_texts, chain(group.problem.reference.solution, repeat(""))))
            for group in groups
            for rollout in group.rollouts
        ]


class ExpertSignal(Signal):
    """For a panel of `ExpertLikeness` alone: each step's attempts are a group of GRPO's."""

    def _by_step(self, scored: ScoredGroup) -> list[Credit]:
        (verdicts,), rollouts = scored.results.values(), scored.group.rollouts
        credits = list(map(Credit.none, rollouts))
        for depth in range(max(len(verdict.scores) for verdict in verdicts)):
            attempts = {index: each.scores[depth] for index, each in enumerate(verdicts) if depth < len(each.scores)}
            for index, value in zip(attempts, standardise(list(attempts.values()), 0), strict=True):
                credits[index].steps[rollouts[index].scorable[depth]] = value
        return credits

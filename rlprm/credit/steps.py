"""Credit from step scores: what such rules share, and the published ones."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Literal

import numpy as np
from pydantic import Field
from scipy.special import softmax

from rlprm.credit.base import AdditiveRule, ScoredRollout, standardise, suffix_sums


@dataclass(frozen=True)
class ScoredSteps:
    """The steps of a rollout that have scores. There is at least one."""

    scores: Sequence[float]
    """The probability that each step is right."""
    lengths: Sequence[int]
    """The tokens in each step."""
    complete: bool = True
    """False if the rollout was cut off, or has a step that the scorer could not read."""
    texts: Sequence[str] = ()
    correct: bool | None = None


class StepRule(AdditiveRule):
    scope = "steps"

    @abstractmethod
    def advantages(self, group: Sequence[ScoredSteps]) -> list[list[float]]: ...

    def rewards(self, group: Sequence[ScoredSteps]) -> list[list[float]]:
        """The rule without its baseline, for a trainer that has a critic."""
        raise NotImplementedError

    def credit(self, group: Sequence[ScoredRollout]) -> list[list[float]]:
        return _on_scored_steps(self._unless_all_alike, group)

    def shaped_rewards(self, group: Sequence[ScoredRollout]) -> list[list[float]]:
        return _on_scored_steps(self.rewards, group)

    def _unless_all_alike(self, group: Sequence[ScoredSteps]) -> list[list[float]]:
        all_alike = len({(tuple(member.scores), member.complete) for member in group}) == 1
        return [[0.0] * len(member.scores) for member in group] if all_alike else self.advantages(group)


class ProcessGrpo(StepRule):
    """DeepSeekMath (arXiv 2402.03300): the group's step scores are standardised together, then summed from the end."""

    rule: Literal["process_grpo"] = "process_grpo"
    min_spread: float = Field(default=0.1, ge=0)
    """A floor under the standard deviation."""

    def advantages(self, group: Sequence[ScoredSteps]) -> list[list[float]]:
        pooled = iter(standardise([score for rollout in group for score in rollout.scores], self.min_spread))
        return [suffix_sums([next(pooled) for _ in rollout.scores]) for rollout in group]


class MinForm(StepRule):
    """PURE: step rewards are weighted to sum to nearly the worst, less the other rollouts' reward per token."""

    rule: Literal["min_form"] = "min_form"
    temperature: float = Field(default=0.1, gt=0)

    def shape(self, scores: Sequence[float]) -> list[float]:
        rewards = 2 * np.asarray(scores) - 1
        return (softmax(-rewards / self.temperature) * rewards).tolist()

    def rewards(self, group: Sequence[ScoredSteps]) -> list[list[float]]:
        return [self.shape(rollout.scores) for rollout in group]

    def advantages(self, group: Sequence[ScoredSteps]) -> list[list[float]]:
        rewards = self.rewards(group)
        total_reward = sum(map(sum, rewards))
        total_tokens = sum(sum(rollout.lengths) for rollout in group)
        advantages = []
        for own, rollout in zip(rewards, group, strict=True):
            baseline = (total_reward - sum(own)) / (total_tokens - sum(rollout.lengths))
            advantages.append(suffix_sums([r - baseline * n for r, n in zip(own, rollout.lengths, strict=True)]))
        return advantages


class ClipDelta(StepRule):
    """arXiv 2410.15115. Clip keeps a score's shortfall below a threshold; Delta makes it the step's whole return."""

    rule: Literal["clip_delta"] = "clip_delta"
    clip: bool = True
    delta: bool = True
    threshold: float | None = None
    """Clip's eta; by default the group's mean score."""

    def shape(self, scores: Sequence[float], threshold: float) -> list[float]:
        rewards = [min(score - threshold, 0.0) for score in scores] if self.clip else list(scores)
        if self.delta:  # the last step is left to the outcome reward
            rewards = [reward - following for reward, following in pairwise([*rewards[:-1], 0.0, 0.0])]
        return rewards

    def rewards(self, group: Sequence[ScoredSteps]) -> list[list[float]]:
        threshold = fmean(s for rollout in group for s in rollout.scores) if self.threshold is None else self.threshold
        return [self.shape(rollout.scores, threshold) for rollout in group]

    def advantages(self, group: Sequence[ScoredSteps]) -> list[list[float]]:
        returns = [suffix_sums(rewards) for rewards in self.rewards(group)]
        baseline = fmean(value for rollout in returns for value in rollout)  # stands in for the paper's critic
        return [[value - baseline for value in rollout] for rollout in returns]


class Outcome(StepRule):
    """Collapses step scores to their minimum: the control for whether credit by step matters."""

    rule: Literal["outcome"] = "outcome"
    min_spread: float = Field(default=0.1, ge=0)
    """A floor under the standard deviation."""

    def rewards(self, group: Sequence[ScoredSteps]) -> list[list[float]]:
        return [[0.0] * (len(rollout.scores) - 1) + [min(rollout.scores)] for rollout in group]

    def advantages(self, group: Sequence[ScoredSteps]) -> list[list[float]]:
        values = standardise([min(rollout.scores) for rollout in group], self.min_spread)
        return [[value] * len(rollout.scores) for value, rollout in zip(values, group, strict=True)]


def _on_scored_steps(
    convert: Callable[[list[ScoredSteps]], list[list[float]]], group: Sequence[ScoredRollout]
) -> list[list[float]]:
    """(rollout, step), with 0 where there is no score."""
    scored = [scored_steps(member) for member in group if any(score is not None for score in member.scores)]
    values = (value for own in (convert(scored) if scored else ()) for value in own)
    return [[0.0 if score is None else next(values) for score in member.scores] for member in group]


def scored_steps(member: ScoredRollout) -> ScoredSteps:
    rollout = member.rollout
    steps, scores = zip(
        *(pair for pair in zip(rollout.steps, member.scores, strict=True) if pair[1] is not None), strict=True
    )
    complete = not rollout.truncated and len(steps) >= len(rollout.scorable)
    return ScoredSteps(scores, [s.policy_tokens for s in steps], complete, [s.read_as for s in steps], member.correct)

"""A run's rewards together: their scores, checked, and the advantages that follow."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from rlprm.credit import credit_rule
from rlprm.credit.outcome import rollout_advantages
from rlprm.credit.steps import step_advantages
from rlprm.errors import UserError
from rlprm.rewards.base import Reward, StepReward
from rlprm.rewards.functions import FunctionReward
from rlprm.rewards.outcome import OutcomeReward
from rlprm.types import Group, Problem, Rollout, Verdict

AnyReward = Reward | StepReward | Callable[..., Any]


@dataclass(frozen=True)
class ScoredGroup:
    group: Group
    scores: list[list[float | None]]
    """(rollout, whole-rollout reward)"""
    verdicts: list[list[Verdict | None]]
    """(rollout, step reward)"""
    step_credit: list[list[float]]
    """(rollout, step): the step rewards' advantages, weighted and summed."""


class RewardPanel:
    def __init__(self, rewards: Sequence[AnyReward], weights: Sequence[float] | None = None) -> None:
        if not rewards:
            raise UserError("There is no reward to train on. Name at least one.")
        weights = [1.0] * len(rewards) if weights is None else weights
        if len(weights) != len(rewards):
            raise UserError(f"There are {len(weights)} reward weights for {len(rewards)} rewards. Give one for each.")
        weighted = list(zip(map(as_reward, rewards), weights, strict=True))
        self.rollout_rewards = [reward for reward, _ in weighted if isinstance(reward, Reward)]
        self.rollout_weights = [weight for reward, weight in weighted if isinstance(reward, Reward)]
        self.step_rewards = [reward for reward, _ in weighted if isinstance(reward, StepReward)]
        self._step_terms = [(credit_rule(r.credit), weight) for r, weight in weighted if isinstance(r, StepReward)]
        self.names = _distinct(reward.name for reward in (*self.rollout_rewards, *self.step_rewards))
        """Of the whole-rollout rewards, then of the step rewards."""
        self.grader = next((r for r in self.rollout_rewards if isinstance(r, OutcomeReward)), None) or OutcomeReward()
        """Accuracy is measured with the outcome reward's checker, so that the two cannot disagree."""

    def check(self, problems: Sequence[Problem]) -> None:
        for reward in (*self.rollout_rewards, *self.step_rewards):
            reward.check(problems)

    def score(self, groups: Sequence[Group]) -> list[ScoredGroup]:
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        scores = [[_number(reward.name, s) for s in _results(reward, groups)] for reward in self.rollout_rewards]
        verdicts = [
            [_verdict(reward.name, *pair) for pair in zip(_results(reward, groups), rollouts, strict=True)]
            for reward in self.step_rewards
        ]
        scored, start = [], 0
        for group in groups:
            rows = range(start, start + len(group.rollouts))
            own_verdicts = [[column[row] for column in verdicts] for row in rows]
            own_scores = [[column[row] for column in scores] for row in rows]
            scored.append(ScoredGroup(group, own_scores, own_verdicts, self._step_credit(group, own_verdicts)))
            start = rows.stop
        return scored

    def is_flat(self, scored: ScoredGroup) -> bool:
        """Whether no reward tells the group's rollouts apart."""
        (advantages,) = rollout_advantages([scored.scores], self.rollout_weights)
        return not any(advantages) and not any(map(any, scored.step_credit))

    def _step_credit(self, group: Group, verdicts: list[list[Verdict | None]]) -> list[list[float]]:
        credit = [[0.0] * len(rollout.steps) for rollout in group.rollouts]
        for term, (rule, weight) in enumerate(self._step_terms):
            advantages = step_advantages(rule, group.rollouts, [row[term] for row in verdicts])
            for totals, values in zip(credit, advantages, strict=True):
                for step, value in enumerate(values):
                    totals[step] += weight * value
        return credit


def as_reward(reward: AnyReward) -> Reward | StepReward:
    if isinstance(reward, Reward | StepReward):
        return reward
    if isinstance(reward, nn.Module | type) or not callable(reward):
        raise UserError(
            f"{reward!r:.80} is not a reward. Give a function, or an instance of `rlprm.Reward` or `rlprm.StepReward`; "
            "call a reward model from inside one of those."
        )
    return FunctionReward(reward)


def _distinct(names: Iterable[str]) -> list[str]:
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return distinct


def _results(reward: Reward | StepReward, groups: Sequence[Group]) -> list[Any]:
    results = reward.score(groups)
    expected = sum(len(group.rollouts) for group in groups)
    if not isinstance(results, Iterable) or len(listed := list(results)) != expected:
        found = f"{len(listed)} results" if isinstance(results, Iterable) else repr(results)
        raise UserError(f"The reward '{reward.name}' returned {found} for {expected} rollouts. Return one for each.")
    return listed


def _number(name: str, score: Any) -> float | None:
    try:
        number = math.nan if score is None else float(score)
    except (TypeError, ValueError):
        number = math.inf
    if math.isinf(number):
        raise UserError(f"The reward '{name}' returned the score {score!r:.80}. Return a finite number, or None.")
    return None if math.isnan(number) else number


def _verdict(name: str, result: Any, rollout: Rollout) -> Verdict | None:
    if result is None:
        return None
    verdict = result if isinstance(result, Verdict) else Verdict(tuple(result) if isinstance(result, Iterable) else ())
    scores = tuple(_number(name, score) for score in verdict.scores)
    if len(scores) != len(rollout.scorable) or any(score is not None and not 0 <= score <= 1 for score in scores):
        raise UserError(
            f"The reward '{name}' returned {result!r:.80} for a rollout of {len(rollout.scorable)} steps. "
            "Return a score from 0 to 1, or None, for each of its `step_texts`."
        )
    return replace(verdict, scores=scores)

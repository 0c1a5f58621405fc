"""A run's rewards together: their scores, and the credit that follows."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import pstdev
from typing import Any, get_args

from pydantic import ValidationError
from torch import nn

from rlprm.credit import CallRule, StepRule, TreeRule, credit_rule
from rlprm.credit.applying import call_advantages, step_advantages, step_rewards, tree_advantages
from rlprm.credit.outcome import Outcome, rollout_advantages, weighted_sum
from rlprm.credit.tree import TreeGrpo
from rlprm.errors import UserError
from rlprm.rewards.base import BaseReward, CallReward, Reward, StepReward
from rlprm.rewards.functions import FunctionReward
from rlprm.rewards.outcome import OutcomeReward
from rlprm.rewards.results import as_call_scores, as_score, as_verdict, one_for_each
from rlprm.types import Group, Problem, Rollout, Verdict

AnyReward = BaseReward | Callable[..., Any]

_KINDS = {Reward: ("whole rollouts", TreeRule), StepReward: ("steps", StepRule), CallReward: ("tool calls", CallRule)}


@dataclass(frozen=True)
class Term:
    name: str
    reward: Any
    weight: float
    rule: Any
    """None for a whole-rollout reward that is pooled with its like, as in TRL."""

    def results(self, groups: Sequence[Group]) -> list[Any]:
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        pairs = one_for_each(self.reward.name, self.reward.score(groups), rollouts)
        if isinstance(self.reward, Reward):
            return [as_score(self.reward.name, result) for result, _ in pairs]
        check = as_verdict if isinstance(self.reward, StepReward) else as_call_scores
        return [check(self.reward.name, *pair) for pair in pairs]


@dataclass(frozen=True)
class ScoredGroup:
    group: Group
    results: dict[str, list[Any]]
    """By reward, for each rollout: a score, a `Verdict` or a score for each call; or None."""

    @property
    def scorer_tokens(self) -> int:
        return sum(each.tokens for column in self.results.values() for each in column if isinstance(each, Verdict))


@dataclass(frozen=True)
class Credit:
    """What the rewards that have a rule give to one rollout's steps and calls, weighted and summed."""

    steps: list[float]
    calls: list[float]

    @classmethod
    def none(cls, rollout: Rollout) -> "Credit":
        return cls([0.0] * len(rollout.steps), [0.0] * len(rollout.calls))


class RewardPanel:
    def __init__(self, rewards: Sequence[AnyReward], weights: Sequence[float] | None = None) -> None:
        if not rewards:
            raise UserError("There is no reward to train on. Name at least one.")
        weights = [1.0] * len(rewards) if weights is None else weights
        if len(weights) != len(rewards):
            raise UserError(f"There are {len(weights)} reward weights for {len(rewards)} rewards. Give one for each.")
        built = list(map(as_reward, rewards))
        names = _distinct(reward.name for reward in built)
        self.terms = [Term(n, reward, w, _rule(reward)) for n, reward, w in zip(names, built, weights, strict=True)]
        self.pooled_weights = [term.weight for term in self.terms if term.rule is None]
        self.grader = next((r for r in built if isinstance(r, OutcomeReward)), None) or OutcomeReward()
        """Accuracy is measured with the outcome reward's checker, so that the two cannot disagree."""

    @property
    def credits_tokens(self) -> bool:
        """Whether advantages can differ within a rollout."""
        return any(not isinstance(term.rule, TreeGrpo | None) for term in self.terms)

    def check(self, problems: Sequence[Problem]) -> None:
        for term in self.terms:
            term.reward.check(problems)

    def score(self, groups: Sequence[Group]) -> list[ScoredGroup]:
        results = {term.name: iter(term.results(groups)) for term in self.terms}
        return [
            ScoredGroup(group, {name: [next(found) for _ in group.rollouts] for name, found in results.items()})
            for group in groups
        ]

    def pooled_scores(self, scored: ScoredGroup) -> list[list[float | None]]:
        """(rollout, whole-rollout reward that has no rule)"""
        columns = [scored.results[term.name] for term in self.terms if term.rule is None]
        return [[column[index] for column in columns] for index in range(len(scored.group.rollouts))]

    def totals(self, scored: ScoredGroup) -> list[float | None]:
        """For each rollout, the weighted sum of all whole-rollout rewards."""
        terms = [term for term in self.terms if isinstance(term.reward, Reward)]
        return [
            weighted_sum([scored.results[term.name][index] for term in terms], [term.weight for term in terms])
            for index in range(len(scored.group.rollouts))
        ]

    def credit(self, scored: ScoredGroup) -> list[Credit]:
        """Advantages, from comparing the group's rollouts."""
        rollouts = scored.group.rollouts

        def compare(rule: Any, results: list[Any]) -> list[list[float]]:
            if isinstance(rule, TreeRule):
                return tree_advantages(rule, rollouts, results)
            if isinstance(rule, StepRule):
                return step_advantages(rule, rollouts, results, self._outcomes(scored.group))
            return call_advantages(rule, rollouts, results)

        return self._summed(scored, compare)

    def shaped_rewards(self, scored: ScoredGroup) -> list[Credit]:
        """Rewards with no baseline, which a critic is to turn into advantages."""
        problem, rollouts = scored.group.problem, list(scored.group.rollouts)
        if problem.reference.answer:  # stopping without an answer must be no way to escape a step's penalty
            rollouts = [replace(r, truncated=self.grader.grade(problem, r).answer is None) for r in rollouts]

        def shape(rule: Any, results: list[Any]) -> list[list[float]]:
            if isinstance(rule, StepRule):
                return step_rewards(rule, rollouts, results, self._outcomes(scored.group))
            return [rule.shape(scores or []) for scores in results]

        return self._summed(scored, shape)

    def is_flat(self, scored: ScoredGroup, min_spread: float = 0.0) -> bool:
        """Whether no reward tells the group's rollouts apart, or their totals spread no more than `min_spread`."""
        if min_spread:
            return pstdev([total for total in self.totals(scored) if total is not None] or [0.0]) <= min_spread
        (advantages,) = rollout_advantages([self.pooled_scores(scored)], self.pooled_weights)
        return not any(advantages) and not any(any(c.steps) or any(c.calls) for c in self.credit(scored))

    def is_settled(self, scored: ScoredGroup) -> bool:
        """Whether the group is flat once having no answer counts as wrong: all right or all wrong, and nothing more."""
        outcomes = {
            term.name: [score and max(score, 0.0) for score in scored.results[term.name]]
            for term in self.terms
            if isinstance(term.reward, OutcomeReward)
        }
        return self.is_flat(replace(scored, results=scored.results | outcomes))

    def _outcomes(self, group: Group) -> list[bool]:
        return [self.grader.grade(group.problem, r).correct for r in group.rollouts if group.problem.reference.answer]

    def _summed(self, scored: ScoredGroup, apply: Callable[[Any, list[Any]], list[list[float]]]) -> list[Credit]:
        credits = list(map(Credit.none, scored.group.rollouts))
        for term in (term for term in self.terms if term.rule is not None):
            for credit, own in zip(credits, apply(term.rule, scored.results[term.name]), strict=True):
                totals = credit.calls if isinstance(term.rule, CallRule) else credit.steps
                for index, value in enumerate(own):
                    totals[index] += term.weight * value
        return credits


def as_reward(reward: AnyReward) -> BaseReward:
    if isinstance(reward, Reward | StepReward | CallReward):
        return reward
    if isinstance(reward, nn.Module | type) or not callable(reward):
        raise UserError(
            f"{reward!r:.80} is not a reward. Give a function, or an instance of `rlprm.Reward` or `rlprm.StepReward`; "
            "call a reward model from inside one of those."
        )
    return FunctionReward(reward)


def _rule(reward: BaseReward) -> Any:
    try:
        rule = None if reward.credit is None else credit_rule(reward.credit)
    except ValidationError as error:
        raise UserError(f"The reward '{reward.name}' has no valid `credit`: {error.errors()[0]['msg']}.") from None
    if isinstance(reward, Reward) and isinstance(rule, Outcome | None):
        return None
    scope, rules = next(kind for base, kind in _KINDS.items() if isinstance(reward, base))
    if not isinstance(rule, rules):
        names = ", ".join(known().rule for known in get_args(rules))
        raise UserError(f"The reward '{reward.name}' scores {scope}, so its `credit` can only be one of: {names}.")
    return rule


def _distinct(names: Iterable[str]) -> list[str]:
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name}_{seen[name]}")
    return distinct

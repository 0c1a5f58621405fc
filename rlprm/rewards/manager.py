"""A run's rewards together: calling them, and checking what they return."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import nullcontext
from copy import copy
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch
from pydantic import ValidationError
from torch import nn

from rlprm.credit import BUILT_IN_RULES, PluginRule, credit_rule
from rlprm.credit.blame import Blame, Trust
from rlprm.credit.steps import Outcome
from rlprm.errors import UserError
from rlprm.rewards.base import BaseReward, CallReward, Reward, StepReward, TokenReward
from rlprm.rewards.functions import FunctionReward, ModelReward
from rlprm.rollout.grading import Grader
from rlprm.tasks.answers import Grade
from rlprm.types import Group, Rollout, Verdict

AnyReward = BaseReward | Callable[..., Any] | str
"""A name or a module is a reward model, as in TRL."""
_KINDS = (Reward, StepReward, CallReward, TokenReward)


class TokenScores(tuple[float | None, ...]):
    """One for each token of a rollout, and None for tool output."""


@dataclass
class WeightedReward:
    name: str
    reward: Any
    weight: float
    rule: Any
    """None for a whole-rollout reward that is summed with its like and normalised, as in TRL."""
    trust: Trust = field(default_factory=Trust)

    @property
    def is_adaptive(self) -> bool:
        return isinstance(self.rule, Blame) and self.rule.adaptive

    def score(self, groups: Sequence[Group]) -> list[Any]:
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        device = "cuda" if torch.cuda.is_available() else "cpu"
        # Groups are scored while the sampler is open, and its autocast would overrule a reward model's precision.
        with nullcontext() if self.reward.runs_policy else torch.autocast(device, enabled=False):
            results = self.reward.score(groups)
        if (listed := _listed(results)) is None or len(listed) != len(rollouts):
            found = f"{results!r:.80}" if listed is None else f"{len(listed)} results"
            raise UserError(
                f"The reward '{self.name}' returned {found} for {len(rollouts)} rollouts. Return one for each."
            )
        if isinstance(self.reward, Reward):
            return [_as_score(self.name, result) for result in listed]
        checks = {StepReward.scope: _as_verdict, CallReward.scope: _as_call_scores, TokenReward.scope: _as_token_scores}
        check: Any = checks.get(self.reward.scope, partial(_as_verdict, bounded=False))  # for turns
        return [check(self.name, *pair) for pair in zip(listed, rollouts, strict=True)]


@dataclass(frozen=True)
class ScoredGroup:
    group: Group
    rewards: Sequence[WeightedReward]
    results: dict[str, list[Any]]
    """By reward, for each rollout: a score, a `Verdict`, a score for each call, or `TokenScores`; or None."""
    grades: list[Grade | None]
    """For each rollout; None where it cannot be graded."""

    @property
    def totals(self) -> list[float | None]:
        """For each rollout, the weighted sum of the whole-rollout rewards."""
        whole = [each for each in self.rewards if isinstance(each.reward, Reward)]
        return [weighted_sum(scores, [each.weight for each in whole]) for scores in self.by_rollout(whole)]

    @property
    def outcomes(self) -> list[bool]:
        return [bool(grade and grade.correct) for grade in self.grades]

    @property
    def scorer_tokens(self) -> int:
        return sum(each.tokens for column in self.results.values() for each in column if isinstance(each, Verdict))

    def by_rollout(self, rewards: Sequence[WeightedReward]) -> list[list[Any]]:
        """Their results, (rollout, reward)."""
        return [[self.results[each.name][index] for each in rewards] for index in range(len(self.grades))]


class RewardManager:
    def __init__(self, rewards: Sequence[AnyReward], weights: Sequence[float] | None = None) -> None:
        if not rewards:
            raise UserError("There is no reward to train on. Name at least one.")
        weights = [1.0] * len(rewards) if weights is None else weights
        if len(weights) != len(rewards):
            raise UserError(f"There are {len(weights)} reward weights for {len(rewards)} rewards. Give one for each.")
        built = list(map(as_reward, rewards))
        names = _distinct([reward.name for reward in built])
        outcome = next((reward for reward in built if isinstance(reward, Grader)), None)
        rules = [_rule(reward, has_outcome=outcome is not None) for reward in built]
        self._rewards = list(map(WeightedReward, names, built, weights, rules))
        self.grader: Grader = outcome or Grader()
        """Accuracy is measured with the outcome reward's own checker, if there is one."""

    def __iter__(self) -> Iterator[WeightedReward]:
        return iter(self._rewards)

    def __len__(self) -> int:
        return len(self._rewards)

    @property
    def rule_names(self) -> dict[str, str | None]:
        """By reward, what logs and reports call its credit rule."""
        return {each.name: each.rule and each.rule.rule for each in self}

    def state(self) -> dict[str, Any]:
        """JSON data, for a checkpoint."""
        return {each.name: asdict(each.trust) for each in self if each.is_adaptive}

    def restore(self, state: Mapping[str, Any]) -> None:
        for each in self:
            if each.name in state:
                each.trust = Trust(**state[each.name])
            elif each.is_adaptive and each.reward.credit is None:  # the run began when this was the default rule
                each.rule = credit_rule("survivor")

    def only(self, kept: Iterable[WeightedReward]) -> Self:
        """With the same names and the same grader."""
        fewer = copy(self)
        fewer._rewards = list(kept)
        return fewer

    def score(self, groups: Sequence[Group]) -> list[ScoredGroup]:
        seen = [part for group in groups for part in group.as_seen()]
        self.grader.prepare(seen)
        results = {each.name: iter(each.score(seen) if seen else ()) for each in self}
        scored = []
        for group in groups:
            own = {
                name: [None if r.is_lost else next(found) for r in group.rollouts] for name, found in results.items()
            }
            grades = [self.grader.grade_if_known(group.seen_by(each).problem, each) for each in group.rollouts]
            scored.append(ScoredGroup(group, self._rewards, own, grades))
        return scored


def weighted_sum(scores: Sequence[float | None], weights: Sequence[float]) -> float | None:
    terms = [score * weight for score, weight in zip(scores, weights, strict=True) if score is not None]
    return sum(terms) if terms else None


def as_reward(reward: AnyReward, tokenizer: Any = None) -> BaseReward:
    """`tokenizer` is for a reward model."""
    if isinstance(reward, _KINDS):
        return reward
    if isinstance(reward, str) or (isinstance(reward, nn.Module) and hasattr(reward, "config")):
        return ModelReward(reward, tokenizer)
    if isinstance(reward, nn.Module | type) or not callable(reward):
        raise UserError(
            f"{reward!r:.80} is not a reward. Give a function, a reward model or its name, or an instance of "
            "`rlprm.Reward` or `rlprm.StepReward`."
        )
    return FunctionReward(reward)


def _rule(reward: Any, has_outcome: bool) -> Any:
    """A PRM's is `blame` by default. That only takes credit away, so with no outcome reward it is `survivor`."""
    default = ("blame" if has_outcome else "survivor") if isinstance(reward, StepReward) else None
    try:
        rule = credit_rule(credit) if (credit := reward.credit or default) else None
    except ValidationError as error:
        raise UserError(f"The reward '{reward.name}' has no valid `credit`: {error.errors()[0]['msg']}.") from None
    if isinstance(reward, Reward) and isinstance(rule, Outcome | None):
        return None
    scope = reward.scope
    if isinstance(rule, PluginRule):
        _ = rule.function  # so that a rule that cannot be loaded is refused before any weights are
    elif rule is None or rule.scope != scope:
        names = ", ".join(name for name, kind in BUILT_IN_RULES.items() if kind.scope == scope)
        raise UserError(
            f"The reward '{reward.name}' scores {scope}, so its `credit` can only be one of: {names}; or your own."
        )
    return rule


def _distinct(names: Sequence[str]) -> Iterator[str]:
    for index, name in enumerate(names):
        earlier = names[:index].count(name)
        yield f"{name}_{earlier + 1}" if earlier else name


def _as_score(name: str, score: Any) -> float | None:
    try:
        number = math.nan if score is None else float(score)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.inf
    if math.isinf(number):
        raise UserError(f"The reward '{name}' returned the score {score!r:.80}. Return a finite number, or None.")
    return None if math.isnan(number) else number


def _as_verdict(name: str, result: Any, rollout: Rollout, bounded: bool = True) -> Verdict | None:
    if result is None:
        return None
    verdict = result if isinstance(result, Verdict) else Verdict(tuple(_listed(result) or ()))
    scores = tuple(_as_score(name, score) for score in verdict.scores)
    is_outside = bounded and any(score is not None and not 0 <= score <= 1 for score in scores)
    if len(scores) != len(rollout.scorable) or is_outside:
        raise UserError(
            f"The reward '{name}' returned {result!r:.80} for a rollout of {len(rollout.scorable)} steps. "
            "Return a score from 0 to 1, or None, for each of its `step_texts`."
        )
    return replace(verdict, scores=scores)


def _as_call_scores(name: str, result: Any, rollout: Rollout) -> list[float] | None:
    if result is None:
        return None
    scores = [None] if (listed := _listed(result)) is None else [_as_score(name, score) for score in listed]
    if len(scores) != len(rollout.calls) or None in scores:
        raise UserError(
            f"The reward '{name}' returned {result!r:.80} for a rollout of {len(rollout.calls)} calls. "
            "Return a number for each of its `calls`, or None for the whole rollout."
        )
    return [score or 0.0 for score in scores]


def _as_token_scores(name: str, result: Any, rollout: Rollout) -> TokenScores | None:
    if result is None:
        return None
    if len(listed := _listed(result) or ()) != len(rollout.ids):
        raise UserError(
            f"The reward '{name}' returned {result!r:.80} for a rollout of {len(rollout.ids)} tokens. "
            "Return a number, or None, for each of its `ids`."
        )
    return TokenScores(_as_score(name, s) if own else None for s, own in zip(listed, rollout.policy_mask, strict=True))


def _listed(values: Any) -> list[Any] | None:
    """None unless it holds values in order. An array of no dimensions passes for an `Iterable`, and is none."""
    try:
        items = iter(values)
    except TypeError:
        return None
    return None if isinstance(values, str | Mapping | Set) else list(items)

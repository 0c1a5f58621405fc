"""From scored groups to an advantage for each token. Training, the audit and reports all get theirs here."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, zip_longest
from statistics import fmean, pstdev
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object

from rlprm.credit.base import ScoredRollout, std
from rlprm.credit.blame import agreement
from rlprm.credit.survivor import Survivor
from rlprm.rewards.base import CallReward, StepReward, TokenReward
from rlprm.rewards.manager import ScoredGroup, WeightedReward, weighted_sum
from rlprm.rollout.grading import Grader
from rlprm.types import Rollout

Scores = Sequence[float | None]
_EPSILON = 1e-4  # TRL's


@dataclass(frozen=True)
class Credit:
    """A value for each of a rollout's steps, and what each of its calls and tokens has on top of its step's."""

    rollout: Rollout
    steps: list[float]
    calls: list[float]
    end: int | None = None
    """For a critic, the number of tokens after which the episode is over, if that is before the rollout ends."""
    tokens: list[float] = field(default_factory=list)
    """Empty unless a reward scores tokens."""

    @classmethod
    def even(cls, rollout: Rollout, value: float) -> "Credit":
        return cls(rollout, [value] * len(rollout.steps), [0.0] * len(rollout.calls))

    def seen_by(self, reward: WeightedReward) -> list[float]:
        if isinstance(reward.reward, TokenReward):
            return self.on_every_token()
        if not isinstance(reward.reward, CallReward):
            return list(self.steps)
        of_steps = [value for step, value in zip(self.rollout.steps, self.steps, strict=True) for _ in step.calls]
        return [step + own for step, own in zip(of_steps, self.calls, strict=True)]

    def add(self, reward: WeightedReward, values: Sequence[float]) -> None:
        totals = {CallReward.scope: self.calls, TokenReward.scope: self.tokens}.get(reward.reward.scope, self.steps)
        weight = reward.weight * reward.trust.share
        totals[:] = [total + weight * value for total, value in zip_longest(totals, values, fillvalue=0.0)]

    def ended_at(self, step: int | None) -> "Credit":
        """A critic cannot tell that a penalty has been paid, so it would reward whatever follows for escaping one."""
        if step is None:
            return self
        end = sum(len(each.ids) for each in self.rollout.steps[: step + 1])
        return replace(self, end=min(end, self.end or end))

    def on_every_token(self) -> list[float]:
        """Tool output gets none."""
        rollout = self.rollout
        values = [value for step, value in zip(rollout.steps, self.steps, strict=True) for _ in step.ids]
        values = [value + own for value, own in zip_longest(values, self.tokens, fillvalue=0.0)]
        sharers = Counter(call.tokens for call in rollout.calls)  # some templates put several calls behind one marker
        for call, own in zip(rollout.calls, self.calls, strict=True):
            for token in call.tokens:
                values[token] += own / sharers[call.tokens]
        return [value if written else 0.0 for value, written in zip(values, rollout.policy_mask, strict=True)]

    def on_last_tokens(self) -> list[float]:
        rollout = self.rollout
        values = list(self.tokens) or [0.0] * len(rollout.ids)
        ends = [*accumulate(len(step.ids) for step in rollout.steps), *(call.tokens.stop for call in rollout.calls)]
        for end, value in zip(ends, [*self.steps, *self.calls], strict=True):
            values[end - 1] += value
        return values


def compute_advantages(
    groups: Sequence[ScoredGroup],
    scale: str = "group",
    aggregation: str = "sum_then_normalize",
    across_ranks: bool = False,
) -> list[list[Credit]]:
    """(group, rollout). Whole-rollout rewards that have no rule are normalised as in TRL; then each rule has its turn.

    `scale` and `aggregation` are TRL's `scale_rewards` and `multi_objective_aggregation`. Some of their choices need
    the whole batch, so `across_ranks` makes this a collective call.
    """
    pooled = [reward for reward in groups[0].rewards if reward.rule is None]
    scores, first = [scored.by_rollout(pooled) for scored in groups], 0
    if across_ranks:
        scores, first = gather_object(scores), PartialState().process_index * len(groups)
    advantages = grpo_advantages(scores, [reward.weight for reward in pooled], scale, aggregation)
    return list(map(_apply_rules, groups, advantages[first:]))


def _apply_rules(scored: ScoredGroup, advantages: list[float]) -> list[Credit]:
    """A rule returns whole advantages, and its reward's weight scales the change that it makes."""
    credits = list(map(Credit.even, scored.group.rollouts, advantages))
    for reward in (reward for reward in scored.rewards if reward.rule is not None):
        for credit, whole in zip(credits, reward.rule(_as_rule_sees(scored, reward, credits)), strict=True):
            credit.add(reward, [new - old for new, old in zip(whole, credit.seen_by(reward), strict=True)])
    return credits


def update_trust(groups: Sequence[ScoredGroup], across_ranks: bool = False) -> dict[str, float]:
    """Checks each adaptively weighted PRM against these groups' outcomes, and returns its trust by name."""
    adaptive = [reward for reward in groups[0].rewards if reward.is_adaptive]
    for reward in adaptive:
        found = agreements(groups, reward.name)
        reward.trust.update(gather_object(found) if across_ranks else found)
    return {reward.name: reward.trust.share for reward in adaptive}


def agreements(groups: Sequence[ScoredGroup], name: str) -> list[float | None]:
    """Between a step reward's scores and the outcomes, in each group that has answers to compare."""
    return [
        agreement([verdict.scores if verdict else () for verdict in scored.results[name]], scored.outcomes)
        for scored in groups
        if len(scored.grades) > 1 and all(scored.grades)
    ]


def grpo_advantages(
    batch: Sequence[Sequence[Scores]],
    weights: Sequence[float],
    scale: str = "group",
    aggregation: str = "sum_then_normalize",
) -> list[list[float]]:
    """(group, rollout), from scores shaped (group, rollout, reward). An unscored rollout gets 0."""
    if aggregation == "normalize_then_sum":
        totals = [[weighted_sum(row, weights) for row in _normalise_rewards(group)] for group in batch]
        pooled = iter(_normalise([*chain(*totals)]))
        return [[next(pooled) or 0.0 for _ in group] for group in totals]

    totals = [[weighted_sum(row, weights) for row in group] for group in batch]
    batch_std = std([total for total in chain(*totals) if total is not None])
    divisor = {"group": None, "batch": batch_std + _EPSILON, "none": 1.0}[scale]
    return [[value or 0.0 for value in _normalise(group, divisor)] for group in totals]


def is_flat(scored: ScoredGroup, min_std: float = 0.0) -> bool:
    """Whether every advantage is 0; or, with `min_std`, whether the total rewards vary by no more than that."""
    if min_std:
        return pstdev([total for total in scored.totals if total is not None] or [0.0]) <= min_std
    return not any(any([*credit.steps, *credit.calls, *credit.tokens]) for credit in compute_advantages([scored])[0])


def is_settled(scored: ScoredGroup) -> bool:
    """Whether the group is flat once having no answer counts as wrong: all right or all wrong, and nothing more."""
    outcomes = {
        each.name: [score and max(score, 0.0) for score in scored.results[each.name]]
        for each in scored.rewards
        if isinstance(each.reward, Grader)
    }
    return is_flat(replace(scored, results=scored.results | outcomes))


def compute_rewards(scored: ScoredGroup) -> list[Credit]:
    """Rewards with no baseline, which `gae` turns into advantages. The whole-rollout reward is on the last step."""
    credits = []
    for rollout, grade in zip(scored.group.rollouts, scored.grades, strict=True):
        # Stopping with no answer, even inside the first step, must be no way to escape a step's penalty.
        is_unfinished = rollout.truncated if grade is None else grade.answer is None
        credits.append(Credit.even(replace(rollout, truncated=is_unfinished and bool(rollout.scorable)), 0.0))
    for reward in (reward for reward in scored.rewards if reward.rule is not None):
        members = _as_rule_sees(scored, reward, credits)
        for credit, own in zip(credits, reward.rule.shaped_rewards(members), strict=True):
            credit.add(reward, own)
        if isinstance(reward.rule, Survivor) and reward.weight >= 1:
            credits = list(map(Credit.ended_at, credits, map(reward.rule.failed_step, members)))
    for credit, total in zip(credits, scored.totals, strict=True):
        credit.steps[-1] += total or 0.0
    return credits


def gae(
    rewards: Sequence[float], values: Sequence[float], mask: Sequence[bool], gamma: float, lam: float
) -> list[float]:
    """Generalised advantage estimation (arXiv 1506.02438), for each token.

    Where `mask` is false, as on tool output, it is 0 and no time passes; a reward there belongs to the token before.
    """
    advantages = [0.0] * len(rewards)
    next_value = next_advantage = reward = 0.0
    for token in reversed(range(len(rewards))):
        reward += rewards[token]
        if mask[token]:
            delta = reward + gamma * next_value - values[token]
            advantages[token] = next_advantage = delta + gamma * lam * next_advantage
            next_value, reward = values[token], 0.0
    return advantages


def _as_rule_sees(scored: ScoredGroup, reward: WeightedReward, credits: Sequence[Credit]) -> list[ScoredRollout]:
    return [
        ScoredRollout(
            rollout=credit.rollout,
            scores=_aligned(reward, credit.rollout, result),
            advantages=credit.seen_by(reward),
            correct=None if grade is None else grade.correct,
            reward=total,
            is_scored=result is not None,
        )
        for credit, result, grade, total in zip(
            credits, scored.results[reward.name], scored.grades, scored.totals, strict=True
        )
    ]


def _aligned(reward: WeightedReward, rollout: Rollout, result: Any) -> list[float | None]:
    """A reward's result as a score for each step, call or token."""
    if isinstance(reward.reward, TokenReward):
        return [None] * len(rollout.ids) if result is None else list(result)
    if isinstance(reward.reward, CallReward):
        return [None] * len(rollout.calls) if result is None else list(result)
    last = len(rollout.steps) - 1
    if result is None or not isinstance(reward.reward, StepReward):
        by_step = {last: result}
    elif not rollout.scorable and not rollout.truncated:
        by_step = {last: 0.0}  # saying nothing must not be a way to avoid errors
    else:
        by_step = dict(zip(rollout.scorable, result.scores, strict=True))
    return [by_step.get(step) for step in range(last + 1)]


def _normalise(scores: Scores, divisor: float | None = None) -> list[float | None]:
    known = [score for score in scores if score is not None]
    if len(set(known)) < 2:  # exactly zero, whatever rounding would make of the mean
        return [None if score is None else 0.0 for score in scores]
    mean, divisor = fmean(known), divisor or std(known) + _EPSILON
    return [None if score is None else (score - mean) / divisor for score in scores]


def _normalise_rewards(group: Sequence[Scores]) -> list[Scores]:
    columns = [_normalise(column) for column in zip(*group, strict=True)]
    return [[column[rollout] for column in columns] for rollout in range(len(group))]

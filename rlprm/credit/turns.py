"""Credit from comparing steps that were taken from the same state, and credit that a reward gives token by token."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, chain
from statistics import fmean
from typing import Literal

from more_itertools import map_reduce
from pydantic import Field

from rlprm.credit.base import AdditiveRule, ScoredRollout, std
from rlprm.types import Rollout

Values = Sequence[Sequence[float | None]]
"""(rollout, step), with None where a step has no part in the comparison."""


class PerTurn(AdditiveRule):
    """A turn's return, less the mean of the turns taken from its state; or of all turns, if no other was."""

    scope = "turns"
    rule: Literal["per_turn"] = "per_turn"
    discount: float = Field(default=0.0, ge=0, le=1)
    """0 judges a turn by its own reward, and leaves later effects to the episode's."""
    standardise: bool = True
    """Divide by the standard deviation of the group's returns."""

    def credit(self, group: Sequence[ScoredRollout]) -> list[list[float]]:
        returns = [
            [None if score is None else value for score, value in zip(own, _returns(own, self.discount), strict=True)]
            for own in _with_idle_turns(group)
        ]
        known = [value for value in chain(*returns) if value is not None]
        if len(set(known)) < 2:
            return [[0.0] * len(own) for own in returns]
        return _against_states(group, returns, alone=fmean(known), scale=std(known) if self.standardise else 1.0)

    def shaped_rewards(self, group: Sequence[ScoredRollout]) -> list[list[float]]:
        return [[score or 0.0 for score in member.scores] for member in group]


class Gigpo(AdditiveRule):
    """GiGPO (arXiv 2505.10978): GRPO's advantage, plus a step's discounted return against others from its state."""

    scope = "whole rollouts"
    rule: Literal["gigpo"] = "gigpo"
    discount: float = Field(default=0.95, ge=0, le=1)
    step_weight: float = Field(default=1.0, ge=0)
    standardise: bool = True
    """Divide both terms by the standard deviation of the group's rewards."""

    def credit(self, group: Sequence[ScoredRollout]) -> list[list[float]]:
        rewards = [member.scores[-1] for member in group]
        if len(set(known := [reward for reward in rewards if reward is not None])) < 2:
            return [[0.0] * len(member.scores) for member in group]
        mean, scale = fmean(known), std(known) if self.standardise else 1.0
        returns = [m.scores if m.scores[-1] is None else _returns(m.scores, self.discount) for m in group]
        return [
            [0.0 if reward is None else (reward - mean) / scale + self.step_weight * value for value in own]
            for reward, own in zip(rewards, _against_states(group, returns, None, scale), strict=True)
        ]


class PerToken(AdditiveRule):
    """A token's score is its advantage."""

    scope = "tokens"
    rule: Literal["per_token"] = "per_token"
    limit: float = Field(default=10.0, gt=0)
    """On its size, since one token that a teacher rules out would otherwise decide an update."""

    def credit(self, group: Sequence[ScoredRollout]) -> list[list[float]]:
        return [[min(max(score or 0.0, -self.limit), self.limit) for score in member.scores] for member in group]

    shaped_rewards = credit


def _with_idle_turns(group: Sequence[ScoredRollout]) -> Values:
    """A turn that makes no move earns 0 where another moved from its state, or giving up would cost nothing."""
    visits = [list(zip(_states(m.rollout), m.scores, m.rollout.steps, strict=True)) for m in group]
    played = {state for state, score, _ in chain(*visits) if score is not None}
    return [
        [
            0.0 if score is None and member.is_scored and state in played and step.role != "partial" else score
            for state, score, step in own
        ]
        for member, own in zip(group, visits, strict=True)
    ]


def _returns(rewards: Sequence[float | None], discount: float) -> list[float]:
    return list(accumulate((each or 0.0 for each in reversed(rewards)), lambda later, r: r + discount * later))[::-1]


def _states(rollout: Rollout) -> Iterator[Hashable]:
    """Before each step: the prompt, with the latest observation; or, after a step that got none, that step."""
    prompt = rollout.episode and rollout.episode.prompt_ids
    yield prompt, None
    for step in rollout.steps[:-1]:
        yield prompt, tuple(call.output for call in step.calls) or step.text


def _against_states(
    group: Sequence[ScoredRollout], values: Values, alone: float | None, scale: float
) -> list[list[float]]:
    """Each value less the mean at its state. One that is the only visit there is set against `alone`, or gets 0."""
    visits = [list(zip(_states(member.rollout), own, strict=True)) for member, own in zip(group, values, strict=True)]
    seen = map_reduce(
        (visit for visit in chain(*visits) if visit[1] is not None), lambda v: v[0], lambda v: v[1] or 0.0
    )

    def advantage(state: Hashable, value: float) -> float:
        baseline = fmean(seen[state]) if len(seen[state]) > 1 or alone is None else alone
        return round((value - baseline) / scale, 9)  # or equal values would differ from their mean by its rounding

    return [[0.0 if value is None else advantage(state, value) for state, value in own] for own in visits]

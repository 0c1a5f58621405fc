"""The default rule for PRMs: the outcome says whether a rollout is wrong, and the PRM only says where."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from math import sqrt
from statistics import fmean
from typing import Literal, Self

import numpy as np

from rlprm.credit.base import ScoredRollout
from rlprm.credit.steps import ScoredSteps, StepRule
from rlprm.credit.survivor import Survivor

_SHORT, _LEAST_PENALTY, MOST_PENALTY = 2.5, 0.5, 6.0
_DECAY, _NOISE, _FLOOR, _FULL = 0.98, 0.6, 0.1, 0.6
"""Evidence fades over 50 groups. `_NOISE` is the standard deviation of one group's agreement, by chance."""


class Blame(StepRule):
    """A step loses as far as it scores below 0.5, unless a right rollout has it too. None gains, so padding cannot pay.

    The PRM's weight is scaled by a trust from 0 to 1: how well it has lately ranked right answers above wrong ones.
    """

    rule: Literal["blame"] = "blame"
    adaptive: bool = True
    """false always trusts the PRM fully."""

    def credit(self, group: Sequence[ScoredRollout]) -> list[list[float]]:
        """In a tree, the penalties are centred, over the group's tokens.

        A mean below 0 is harmless only if every token is drawn from the policy. Where branches are steered, it pushes
        down all that the policy is likely to write, until it writes nonsense.
        """
        penalties = super().credit(group)
        if not any(member.rollout.fork for member in group):
            return penalties
        tokens = [[step.policy_tokens * member.is_scored for step in member.rollout.steps] for member in group]
        weights = [*chain(*tokens)]
        mean = fmean([*chain(*penalties)], weights) if any(weights) else 0.0
        return [
            [value - mean * member.is_scored for value in own] for member, own in zip(group, penalties, strict=True)
        ]

    def advantages(self, group: Sequence[ScoredSteps]) -> list[list[float]]:
        penalty = penalty_for(fmean(len(own.scores) for own in group))
        cleared = {text for own in group if own.correct for text in own.texts}
        return [
            [
                0.0 if text in cleared else penalty * min(2 * score - 1, 0.0)
                for score, text in zip(own.scores, own.texts, strict=True)
            ]
            for own in group
        ]

    def rewards(self, group: Sequence[ScoredSteps]) -> list[list[float]]:
        """A critic sums rewards, so only the first failure counts, or giving up would be cheaper than going on."""
        penalties = Survivor().rewards(group)
        return [[0.0] * len(own) if member.correct else own for member, own in zip(group, penalties, strict=True)]


def penalty_for(steps: float) -> float:
    """For a score of 0, where a wrong answer costs about 1. The more steps, the less the outcome says about each."""
    return min(max(steps - _SHORT, _LEAST_PENALTY), MOST_PENALTY)


def agreement(scores: Sequence[Sequence[float | None]], outcomes: Sequence[bool]) -> float | None:
    """Somers' D between a group's mean step scores and its outcomes: 1 if every right answer beats every wrong one.

    None if the group lacks one of the two. Comparing within a group keeps a problem's difficulty out of it.
    """
    means: dict[bool, list[float]] = {True: [], False: []}
    for own, is_right in zip(scores, outcomes, strict=True):
        if known := [score for score in own if score is not None]:
            means[is_right].append(fmean(known))
    gaps = np.subtract.outer(means[True], means[False]).round(9)
    return float(np.sign(gaps).mean()) if gaps.size else None


@dataclass
class Trust:
    """How far a PRM may steer, from the agreement of recent groups."""

    total: float = 0.0
    groups: float = 0.0
    is_checked: bool = False
    """Where no two answers to a problem are graded, there can be no evidence, and the PRM is taken at its word."""

    def update(self, agreements: Iterable[float | None]) -> Self:
        for value in agreements:
            self.is_checked = True
            if value is not None:
                self.total, self.groups = _DECAY * self.total + value, _DECAY * self.groups + 1
        return self

    @property
    def lower_bound(self) -> float:
        """The mean agreement less its standard error, and at least 0."""
        return max(self.total / self.groups - _NOISE / sqrt(self.groups), 0.0) if self.groups else 0.0

    @property
    def share(self) -> float:
        """0 until the mean agreement is clearly above chance."""
        return float(np.clip((self.lower_bound - _FLOOR) / (_FULL - _FLOOR), 0, 1)) if self.is_checked else 1.0

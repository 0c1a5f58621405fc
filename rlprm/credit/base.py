"""What a credit rule is given, and what the built-in rules share."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean, stdev
from typing import ClassVar

from rlprm.settings import Settings
from rlprm.types import Rollout


@dataclass(frozen=True)
class ScoredRollout:
    """A rollout as a credit rule sees it. A rule maps a group of these to a new `advantages` list for each.

    `scores` and `advantages` have an entry for each of `rollout.steps`, or of `rollout.calls` under a `CallReward`,
    or of `rollout.ids` under a `TokenReward`.
    """

    rollout: Rollout
    scores: list[float | None]
    """From the rule's own reward; None where it gave none. A whole-rollout score stands on the last step."""
    advantages: list[float]
    """So far: GRPO's from the whole-rollout rewards that have no rule, as changed by the rules of earlier rewards."""
    correct: bool | None = None
    """Whether the answer is right; None where there is no gold answer."""
    reward: float | None = None
    """The weighted sum of the whole-rollout rewards."""
    is_scored: bool = True
    """False if the rule's reward returned None for the whole rollout."""


class AdditiveRule(Settings):
    """A built-in rule, which adds its own credit to the advantages so far."""

    scope: ClassVar[str]
    """What the rewards that it suits score."""

    @abstractmethod
    def credit(self, group: Sequence[ScoredRollout]) -> list[list[float]]:
        """From comparing the group's rollouts. What has no score gets 0, and is left out of the comparison."""

    def __call__(self, group: Sequence[ScoredRollout]) -> list[list[float]]:
        return [
            [before + added for before, added in zip(member.advantages, own, strict=True)]
            for member, own in zip(group, self.credit(group), strict=True)
        ]


def std(values: Sequence[float]) -> float:
    return stdev(values) if len(values) > 1 else 0.0


def standardise(values: Sequence[float], min_std: float) -> list[float]:
    """z-scores. The floor under the standard deviation keeps a scorer's noise from being blown up to full size."""
    deviation = std(values)
    if deviation == 0:
        return [0.0] * len(values)
    mean = fmean(values)
    return [(value - mean) / (max(deviation, min_std) + 1e-6) for value in values]


def suffix_sums(rewards: Sequence[float]) -> list[float]:
    """The return from each step."""
    return list(accumulate(reversed(rewards)))[::-1]

"""Survivor credit: a step is compared with the steps of the rollouts that got as far without an error."""

from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from pydantic import Field

from rlprm.credit.base import ScoredSteps
from rlprm.settings import Settings


class Survivor(Settings):
    """At each index, a step earns 1 if it passes and 0 if not, less the mean among rollouts with no earlier failure.

    That alone pays a rollout for putting off its error with filler. So each rollout is then *settled*: its steps are
    made to sum to 1 if it is sound and 0 if not, less the share of sound rollouts. No added step can raise that sum.
    """

    rule: Literal["survivor"] = "survivor"
    threshold: float = Field(default=0.5, gt=0, lt=1)
    """The score at which a step passes."""
    settle: bool = True

    def rewards(self, group: Sequence[ScoredSteps]) -> list[list[float]]:
        """-1 at the first failure, or at the end of an unfinished rollout. So adding steps or giving up cannot pay."""
        rewards = [[0.0] * len(rollout.scores) for rollout in group]
        for own, rollout in zip(rewards, group, strict=True):
            if (failure := self._first_failure(rollout)) is not None or not rollout.complete:
                own[-1 if failure is None else failure] = -1.0
        return rewards

    def advantages(self, group: Sequence[ScoredSteps]) -> list[list[float]]:
        failures = [self._first_failure(rollout) for rollout in group]
        advantages = [[0.0] * len(rollout.scores) for rollout in group]
        for index in range(max(map(len, advantages), default=0)):
            passes = {
                survivor: failure != index
                for survivor, failure in enumerate(failures)
                if index < len(advantages[survivor]) and (failure is None or index <= failure)
            }
            for survivor, passed in passes.items():
                advantages[survivor][index] = passed - fmean(passes.values())
        if not self.settle:
            return advantages

        sound = [failure is None and rollout.complete for failure, rollout in zip(failures, group, strict=True)]
        return [
            _settle(steps, failure, is_sound - fmean(sound))
            for steps, failure, is_sound in zip(advantages, failures, sound, strict=True)
        ]

    def _first_failure(self, rollout: ScoredSteps) -> int | None:
        return next((index for index, score in enumerate(rollout.scores) if score < self.threshold), None)


def _settle(steps: list[float], failure: int | None, total: float) -> list[float]:
    if failure is not None:  # the wrong step pays back what the steps before it earned
        return [*steps[:failure], total - sum(steps[:failure]), *steps[failure + 1 :]]
    if total > 0 and sum(steps) > 0:
        return [step * total / sum(steps) for step in steps]
    return [total / len(steps)] * len(steps)

"""Survivor credit: a step is compared with the steps of the rollouts that got as far without an error."""

from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from pydantic import Field

from rlprm.credit.base import ScoredSteps
from rlprm.credit.corrections import corrections
from rlprm.settings import Settings


class Survivor(Settings):
    """At each index, a step earns 1 if it passes and 0 if not, less the mean among rollouts with no earlier failure.

    That alone pays a rollout for putting off its error with filler. So each rollout is then *settled*: its steps are
    made to sum to 1 if it is sound and 0 if not, less the share of sound rollouts. No filler can raise that sum.
    An error that the rollout corrects is no failure: the wrong step loses, and the correction wins that back.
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
                survivor: group[survivor].scores[index] >= self.threshold
                for survivor, failure in enumerate(failures)
                if index < len(advantages[survivor]) and (failure is None or index <= failure)
            }
            for survivor, passed in passes.items():
                advantages[survivor][index] = passed - fmean(passes.values())
        if not self.settle:
            return advantages

        sound = [failure is None and rollout.complete for failure, rollout in zip(failures, group, strict=True)]
        return [
            _settle(steps, failure, self._corrections(rollout), is_sound - fmean(sound))
            for rollout, steps, failure, is_sound in zip(group, advantages, failures, sound, strict=True)
        ]

    def _corrections(self, rollout: ScoredSteps) -> dict[int, int]:
        return corrections(rollout, [score >= self.threshold for score in rollout.scores])

    def _first_failure(self, rollout: ScoredSteps) -> int | None:
        failed = {index for index, score in enumerate(rollout.scores) if score < self.threshold}
        return min(failed - self._corrections(rollout).keys(), default=None)


def _settle(steps: list[float], failure: int | None, corrected: dict[int, int], total: float) -> list[float]:
    settled = _scaled([0.0 if index in corrected else step for index, step in enumerate(steps)], failure, total)
    for error, fix in corrected.items():
        settled[fix] += settled[error] - steps[error]
        settled[error] = steps[error]
    return settled


def _scaled(steps: list[float], failure: int | None, total: float) -> list[float]:
    if failure is not None:  # the wrong step pays back what the steps before it earned
        return [*steps[:failure], total - sum(steps[:failure]), *steps[failure + 1 :]]
    if total > 0 and sum(steps) > 0:
        return [step * total / sum(steps) for step in steps]
    return [total / len(steps)] * len(steps)

"""Survivor credit: a step is compared with the steps of the rollouts that got as far without an error."""

import re
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from pydantic import Field

from rlprm.credit.base import ScoredRollout
from rlprm.credit.steps import ScoredSteps, StepRule, scored_steps

_RETRACTION = re.compile(
    r"\b(?:wait|oops|actually|instead|mistake\w*|errors?|wrong\w*|incorrect\w*|correct(?:ion|ed|ing)|mis(?:read|calc\w+)"
    r"|re-?(?:check|do|calc|comput|consider|read)\w*|should (?:be|have)|not (?:right|correct)|I meant)\b|^\W*no[,:]",
    re.IGNORECASE,
)
_FIGURE = re.compile(r"\d+(?:[.,]\d+)*")


class Survivor(StepRule):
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

    def failed_step(self, member: ScoredRollout) -> int | None:
        """The first failure, as an index of the rollout's steps."""
        scored = [index for index, score in enumerate(member.scores) if score is not None]
        failure = self._first_failure(scored_steps(member)) if scored else None
        return None if failure is None else scored[failure]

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


def corrections(rollout: ScoredSteps, passes: Sequence[bool]) -> dict[int, int]:
    """From each failed step that is put right, to the passing step that does so.

    A later step must take the error back or do its work again, and the answer must be right. So neither a lucky answer
    nor saying "wait" is enough. Where there is no gold answer, nothing may build on the wrong result.
    """
    texts, found = rollout.texts, dict[int, int]()
    for error in (index for index in range(len(texts)) if not passes[index] and index not in found):
        later = range(error + 1, len(texts))
        revision = next((index for index in later if _revises(texts[index], texts[error])), len(texts))
        fix = next((index for index in later if index >= revision and passes[index]), None)
        if fix is not None and (rollout.correct or (rollout.correct is None and _is_abandoned(texts, error, fix))):
            found |= {index: fix for index in range(error, fix) if not passes[index]}
    return found


def _revises(step: str, earlier: str) -> bool:
    """Whether it says that something was wrong, or states the same thing with other figures."""
    subject, earlier_subject = (text.rpartition("=")[0].partition("=")[0].strip() for text in (step, earlier))
    is_again = _FIGURE.sub("", step) == _FIGURE.sub("", earlier) or (bool(subject) and subject == earlier_subject)
    return bool(_RETRACTION.search(step)) or (is_again and step != earlier)


def _is_abandoned(texts: Sequence[str], error: int, fix: int) -> bool:
    result = _FIGURE.findall(texts[error])[-1:]
    others = [*texts[error + 1 : fix], *texts[fix + 1 :]]
    return bool(result) and not any(result[0] in _FIGURE.findall(text) for text in others)

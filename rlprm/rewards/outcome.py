"""The reward for a right answer."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from rlprm.errors import UserError
from rlprm.rewards.base import Reward
from rlprm.tasks.answers import CheckerSettings, Grade, grade
from rlprm.types import Answer, Group, Problem, Rollout


class OutcomeReward(Reward):
    """1 for the right answer, 0 for any other, and `truncated` for a completion that was cut off.

    `credit` may be a rule for trees. Other keywords set the answer checker.
    """

    def __init__(self, truncated: float | None = 0.0, credit: Any = None, **checker: Any) -> None:
        self.name, self.credit = "outcome", credit
        self._truncated = truncated
        self.checker = CheckerSettings(**checker)

    def check(self, problems: Sequence[Problem]) -> None:
        for problem in problems:
            if not problem.reference.answer:
                raise UserError(
                    f"Problem '{problem.id}' has no gold answer to check. Give the data an `answer` column."
                )

    def score(self, groups: Sequence[Group]) -> list[float | None]:
        return [
            self._truncated if rollout.truncated else float(self.grade(group.problem, rollout).correct)
            for group in groups
            for rollout in group.rollouts
        ]

    def grade(self, problem: Problem, rollout: Rollout) -> Grade:
        if rollout.truncated:  # "Answer: 1" may be the start of "Answer: 15"
            return Grade(correct=False, answer=None, timed_out=False)
        golds, options = (problem.reference.answer, *problem.reference.aliases), tuple(problem.query.options.items())
        return max((_grade(rollout.response, gold, options, self.checker) for gold in golds), key=lambda g: g.correct)


@lru_cache(maxsize=4096)  # the reward and the logs ask about the same rollouts, and a symbolic check can be slow
def _grade(response: str, gold: Answer, options: tuple[tuple[str, str], ...], settings: CheckerSettings) -> Grade:
    return grade(response, gold, dict(options), settings)

"""The reward for a right answer."""

from collections.abc import Sequence
from typing import Any

from rlprm.rewards.base import Reward
from rlprm.rollout.grading import Grader
from rlprm.types import Group, Problem, Rollout


class OutcomeReward(Grader, Reward):
    """1 for the right answer and 0 for a wrong one. No answer is worse, or a policy could drift into giving none.

    `truncated` is for a completion that was cut off, and `unparsable` for one that ended with no answer to read.
    `credit` may be a rule for trees. Other keywords set the answer checker.
    """

    reads_answers = True

    def __init__(
        self, truncated: float | None = -0.5, credit: Any = None, unparsable: float | None = -0.5, **checker: Any
    ) -> None:
        super().__init__(**checker)
        self.name, self.credit = "outcome", credit
        self._truncated, self._unparsable = truncated, unparsable

    def score(self, groups: Sequence[Group]) -> list[float | None]:
        return [self._score(group.problem, rollout) for group in groups for rollout in group.rollouts]

    def _score(self, problem: Problem, rollout: Rollout) -> float | None:
        if rollout.truncated:
            return self._truncated
        graded = self.grade(problem, rollout)
        return self._unparsable if graded.answer is None else float(graded.correct)

"""The reward for a right answer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from rlprm.rewards.base import Reward
from rlprm.rewards.judged import YesNoJudge, YesNoSettings
from rlprm.rollout.grading import Grader
from rlprm.tasks.answers import Grade
from rlprm.tasks.answers.quantities import parse_quantity
from rlprm.types import SOLVED, Group, Problem, Rollout

_TASK = (
    "Does the response give the same answer to this question as the gold answer? Other wording does not matter. "
    "One that leaves out part of the gold answer, contradicts it, or offers several answers does not."
)

_Case = tuple[str, str, str]
"""A question, its gold answer, and the answer that was given."""


class OutcomeReward(Grader, Reward):
    """1 for the right answer and 0 for a wrong one. No answer is worse, or a policy could drift into giving none.

    `truncated` is for a completion that was cut off, and `unparsable` for one that ended with no answer to read.
    `credit` may be a rule for trees. A `judge` has the last word on free text that the answer checker rejects.
    Other keywords set that checker.
    """

    reads_answers = True

    def __init__(
        self,
        truncated: float | None = -0.5,
        credit: Any = None,
        unparsable: float | None = -0.5,
        judge: Mapping[str, Any] | None = None,
        **checker: Any,
    ) -> None:
        super().__init__(**checker)
        self.name, self.credit = "outcome", credit
        self._truncated, self._unparsable = truncated, unparsable
        self.judge = None if judge is None else YesNoSettings.model_validate(judge)
        self._verdicts: dict[_Case, bool | None] = {}

    @cached_property
    def _judge(self) -> YesNoJudge | None:
        """On first use, so that a command that grades nothing needs no key."""
        return YesNoJudge(self.judge) if self.judge else None

    def check(self, problems: Sequence[Problem]) -> None:
        super().check(problems)
        _ = self._judge

    def score(self, groups: Sequence[Group]) -> list[float | None]:
        return [self._score(group.problem, rollout) for group in groups for rollout in group.rollouts]

    def prepare(self, groups: Sequence[Group]) -> None:
        """A case that got no verdict before is tried again."""
        if self._judge:
            cases = filter(None, (self._case(group.problem, each) for group in groups for each in group.rollouts))
            self._ask(self._judge, [case for case in cases if self._verdicts.get(case) is None])

    def grade(self, problem: Problem, rollout: Rollout) -> Grade:
        graded = super().grade(problem, rollout)
        if not (self._judge and (case := self._case(problem, rollout))):
            return graded
        if case not in self._verdicts:
            self._ask(self._judge, [case])
        return replace(graded, correct=bool(self._verdicts[case]))

    def grade_if_known(self, problem: Problem, rollout: Rollout) -> Grade | None:
        graded = super().grade_if_known(problem, rollout)
        case = self._case(problem, rollout) if graded and self._judge else None
        return None if case and self._verdicts[case] is None else graded

    def _score(self, problem: Problem, rollout: Rollout) -> float | None:
        if rollout.truncated and problem.reference.answer != SOLVED:
            return self._truncated
        if (graded := self.grade_if_known(problem, rollout)) is None:
            return None
        return self._unparsable if graded.answer is None else float(graded.correct)

    def _case(self, problem: Problem, rollout: Rollout) -> _Case | None:
        """None unless it is for the judge. Numbers and options never are, since the checker knows them better."""
        gold = problem.reference.answer
        if gold in ("", SOLVED) or problem.query.options or (isinstance(gold, str) and parse_quantity(gold)):
            return None
        graded = super().grade(problem, rollout)
        if graded.correct or graded.answer is None:
            return None
        return problem.query.question, gold if isinstance(gold, str) else "; ".join(gold), graded.answer

    def _ask(self, judge: YesNoJudge, cases: Sequence[_Case]) -> None:
        material = [dict(zip(("Question", "Gold answer", "Response"), case, strict=True)) for case in cases]
        self._verdicts.update(zip(cases, judge.decide(_TASK, material) if cases else (), strict=True))

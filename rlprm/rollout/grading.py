"""Whether a rollout's answer is right. Rewards, accuracy and labels all ask here, so that they cannot disagree."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from rlprm.errors import UserError
from rlprm.rollout.prompts import begun_reply
from rlprm.rollout.steps import THINK_CLOSE, THINK_OPEN
from rlprm.tasks.answers import CheckerSettings, Grade, extract_answer, grade, names_options
from rlprm.types import SOLVED, UNSOLVED, Answer, Group, Problem, Query, Rollout


class Grader:
    """Keywords are `CheckerSettings`."""

    def __init__(self, **checker: Any) -> None:
        self.checker = CheckerSettings(**checker)

    def check(self, problems: Sequence[Problem]) -> None:
        for problem in problems:
            if not problem.reference.answer:
                raise UserError(
                    f"Problem '{problem.id}' has no gold answer to check. Give the data an `answer` column."
                )
        check_options(problems)

    def prepare(self, groups: Sequence[Group]) -> None:
        """Called before their rollouts are graded one by one, for a grader that works faster in batches."""

    def grade_if_known(self, problem: Problem, rollout: Rollout) -> Grade | None:
        """None if there is no gold answer, or if the environment failed or gave no reward to grade by."""
        is_unrewarded = problem.reference.answer == SOLVED and not (
            rollout.episode and rollout.episode.reward is not None
        )
        return (
            None if not problem.reference.answer or rollout.is_lost or is_unrewarded else self.grade(problem, rollout)
        )

    def grade(self, problem: Problem, rollout: Rollout) -> Grade:
        if problem.reference.answer == SOLVED:
            is_solved = bool(rollout.episode and rollout.episode.is_solved)
            return Grade(is_solved, SOLVED if is_solved else UNSOLVED)
        if rollout.truncated:  # "Answer: 1" may be the start of "Answer: 15"
            return Grade(correct=False, answer=None, timed_out=False)
        golds = (problem.reference.answer, *problem.reference.aliases)
        response = rollout.response if rollout.calls else _lead_in(problem) + rollout.response
        return max((_grade(response, gold, problem.query, self.checker) for gold in golds), key=lambda g: g.correct)


def check_options(problems: Sequence[Problem]) -> None:
    """Refuses a gold answer that no choice of an option could match."""
    for problem in problems:
        gold, options = problem.reference.answer, problem.query.options
        if (
            gold
            and gold != SOLVED
            and options
            and not any(names_options(each, options) for each in (gold, *problem.reference.aliases))
        ):
            raise UserError(
                f"Problem '{problem.id}': the answer {gold!r:.60} is not the letter or the text of one of its options. "
                f"Give its letter ({', '.join(options)})."
            )


def _lead_in(problem: Problem) -> str:
    """What the prompt has begun of the response, such as "<answer>". Thinking or a whole answer is no part of it."""
    begun = (begun_reply(problem.columns.get("prompt")) or "").rpartition(THINK_CLOSE)[2]
    return "" if not begun or THINK_OPEN in begun or extract_answer(begun) else begun


@lru_cache(maxsize=4096)  # the reward and the logs ask about the same rollouts, and a symbolic check can be slow
def _grade(response: str, gold: Answer, query: Query, settings: CheckerSettings) -> Grade:
    return grade(response, gold, query.options, settings, question=query.question)

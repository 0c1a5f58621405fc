"""An experiment's floor and ceiling: step rewards that know nothing, and everything."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from random import Random

from rlprm.rewards.base import StepReward
from rlprm.rewards.process import ProcessReward
from rlprm.tasks.generated import generator_of, step_errors
from rlprm.types import Group, Problem, Verdict


class ShuffledReward(ProcessReward):
    """A PRM's scores, dealt out among each group's steps at random. They keep their values and lose their meaning."""

    def score(self, groups: Sequence[Group]) -> list[Verdict | None]:
        verdicts = iter(super().score(groups))
        return [each for group in groups for each in _shuffled(group, list(islice(verdicts, len(group.rollouts))))]


class ExactStepReward(StepReward):
    """1 for each step that the generator's checker passes. It reads the answer key, so no real task can have it."""

    def check(self, problems: Sequence[Problem]) -> None:
        for problem in problems:
            generator_of(problem)

    def score(self, groups: Sequence[Group]) -> list[list[float]]:
        return [
            [float(error is None) for error in step_errors(group.problem, rollout.step_texts)]
            for group in groups
            for rollout in group.rollouts
        ]


def _shuffled(group: Group, verdicts: list[Verdict | None]) -> list[Verdict | None]:
    scores = [score for verdict in verdicts if verdict for score in verdict.scores]
    Random(ascii([rollout.ids for rollout in group.rollouts])).shuffle(scores)
    dealt = iter(scores)
    return [verdict and replace(verdict, scores=tuple(islice(dealt, len(verdict.scores)))) for verdict in verdicts]

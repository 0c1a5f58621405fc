"""What each step deserves."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from statistics import fmean

from rlprm.labelling.monte_carlo import Values, value_curves
from rlprm.labelling.solutions import Solution
from rlprm.rollout.grading import Grader
from rlprm.tasks.generated import check_steps
from rlprm.types import Group


@dataclass(frozen=True)
class Deserts:
    """Of one rollout's scorable steps."""

    advantages: list[float]
    right: list[bool | None]
    """None where it is unknown."""

    @property
    def first_error(self) -> int | None:
        return self.right.index(False) if False in self.right else None


def exact_deserts(group: Group) -> list[Deserts]:
    """1 for a right step and 0 for a wrong one, less the mean of the group's steps at that depth."""
    truths = [[error is None for error in check_steps(group.problem, each.step_texts)] for each in group.rollouts]
    means = [fmean(own[depth] for own in truths if depth < len(own)) for depth in range(max(map(len, truths)))]
    return [Deserts([right - mean for right, mean in zip(own, means, strict=False)], [*own]) for own in truths]


def monte_carlo_deserts(groups: Sequence[Group], values: Values, grader: Grader) -> list[list[Deserts]]:
    """What each step adds to the chance of a right answer."""
    solutions = [
        Solution.of(group, rollout, grader.grade(group.problem, rollout).correct)
        for group in groups
        for rollout in group.rollouts
    ]
    deserts = map(_from_curve, value_curves(solutions, values))
    return [list(islice(deserts, len(group.rollouts))) for group in groups]


def _from_curve(curve: list[float]) -> Deserts:
    """A wrong answer's error is taken to be its greatest fall in value."""
    gains = [after - before for before, after in pairwise(curve)]
    if curve[-1]:
        return Deserts(gains, [True] * len(gains))
    if not any(curve):
        return Deserts(gains, [None] * len(gains))
    error = gains.index(min(gains))
    return Deserts(gains, [*[True] * error, False, *[None] * (len(gains) - error - 1)])

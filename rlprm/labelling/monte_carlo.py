"""Labels from how often completions of a prefix reach the gold answer. They measure recoverability, not truth."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean
from typing import Literal
from zlib import crc32

from pydantic import Field

from rlprm.labelling import Solution, up_to_first_error, with_first_error
from rlprm.rollout.chains import FrozenPolicy, Seed, Start
from rlprm.rollout.grading import Grader
from rlprm.settings import Settings
from rlprm.types import Fork, LabelledTrace

Prefix = tuple[Solution, int]
"""A solution's first so many steps."""
Values = Callable[[Sequence[Prefix]], list[float]]


class MonteCarloSettings(Settings):
    form: Literal["hard", "soft", "bisect", "ratio", "effective"] = "hard"
    completions: int = Field(default=8, gt=0)
    """From each prefix."""
    ratio: float = Field(default=0.8, gt=0)
    """`ratio`: a step is right if it keeps more than this share of the value before it."""
    progress_weight: float = Field(default=1.0, ge=0)
    attempts: int = Field(default=4, gt=0)
    """`effective`: the weight of progress, and the n of the pass@n that measures it."""


class Completer:
    """Estimates the values of prefixes. Its draws depend on the prefix alone, so no order of work changes them."""

    def __init__(self, policy: FrozenPolicy, grader: Grader, completions: int, seed: int) -> None:
        self._policy, self._grader, self._completions, self._seed = policy, grader, completions, seed
        self._known: dict[tuple[str, str, tuple[str, ...]], float] = {}

    def __call__(self, prefixes: Sequence[Prefix]) -> list[float]:
        """A whole solution's value is its outcome."""
        keys = [(s.problem.query.asked, s.problem.query.context, s.steps[:length]) for s, length in prefixes]
        new = {
            key: self._start(solution, length, (self._seed, crc32(ascii(key).encode())))
            for key, (solution, length) in zip(keys, prefixes, strict=True)
            if length < len(solution.steps) and key not in self._known
        }
        for key, group in zip(new, self._policy.complete(list(new.values()), self._completions), strict=True):
            self._known[key] = fmean(self._grader.grade(group.problem, rollout).correct for rollout in group.rollouts)
        return [
            float(solution.correct) if length == len(solution.steps) else self._known[key]
            for key, (solution, length) in zip(keys, prefixes, strict=True)
        ]

    def _start(self, solution: Solution, length: int, seed: Seed) -> Start:
        """From the sampled tokens where there are any: a step's text shows its tool calls as prose."""
        if group := solution.sampled:
            return Start(group, seed, Fork(0, group.rollouts[0].scorable[length - 1] + 1 if length else 0))
        query = replace(solution.problem.query, given=solution.steps[:length])
        return Start(self._policy.chains.empty_group(replace(solution.problem, query=query)), seed)


def monte_carlo_labels(
    solutions: Sequence[Solution], values: Values, settings: MonteCarloSettings
) -> list[LabelledTrace]:
    if settings.form == "bisect":
        return _bisect(solutions, values)
    labelled, is_relative = [], settings.form in ("ratio", "effective")
    for solution, (start, *after) in zip(solutions, value_curves(solutions, values), strict=True):
        about = {"values": [start, *after]}
        if is_relative and start in (0, 1):
            labelled.append(solution.dropped("the problem is always solved, or never"))
        elif is_relative:
            labelled.append(solution.labelled(relative_labels([start, *after], settings), about=about))
        elif not (start or any(after)):
            labelled.append(solution.dropped("the problem is never solved"))
        elif settings.form == "soft":
            labelled.append(solution.labelled([value > 0 for value in after], soft=tuple(after), about=about))
        else:
            labelled.append(solution.labelled(up_to_first_error([value > 0 for value in after]), about=about))
    return labelled


def value_curves(solutions: Sequence[Solution], values: Values) -> list[list[float]]:
    """For each solution, the value of the bare problem, and then after each step."""
    found = iter(values([(solution, n) for solution in solutions for n in range(len(solution.steps) + 1)]))
    return [[next(found) for _ in range(len(solution.steps) + 1)] for solution in solutions]


def relative_labels(curve: Sequence[float], settings: MonteCarloSettings) -> list[bool | None]:
    """StepWiser's Rel-Ratio and Rel-Effective. After a value of 0, any value above it is progress."""
    if settings.form == "ratio":
        return [after > settings.ratio * before for before, after in pairwise(curve)]

    def pass_rate(value: float) -> float:
        return 1 - (1 - value) ** settings.attempts

    weight = settings.progress_weight
    return [after + weight * (pass_rate(after) - pass_rate(before)) > 0 for before, after in pairwise(curve)]


def _bisect(solutions: Sequence[Solution], values: Values) -> list[LabelledTrace]:
    """OmegaPRM's search, which takes it that a value never recovers from 0, and that a right answer has no error."""
    wrong = [place for place, solution in enumerate(solutions) if not solution.correct]
    starts = values([(solutions[place], 0) for place in wrong])
    # The longest prefix known to be sound, and the shortest known not to be.
    bounds = {place: [0, len(solutions[place].steps)] for place, start in zip(wrong, starts, strict=True) if start}
    while probes := {place: (low + high) // 2 for place, (low, high) in bounds.items() if high - low > 1}:
        found = values([(solutions[place], length) for place, length in probes.items()])
        for (place, length), value in zip(probes.items(), found, strict=True):
            bounds[place][0 if value else 1] = length

    def label(place: int, solution: Solution) -> LabelledTrace:
        if not solution.correct and place not in bounds:
            return solution.dropped("the problem is never solved")
        first_error = None if solution.correct else bounds[place][0]
        return with_first_error(solution.trace, first_error, outcome=solution.correct)

    return [label(place, solution) for place, solution in enumerate(solutions)]

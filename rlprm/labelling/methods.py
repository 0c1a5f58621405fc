"""Labels for sampled solutions: from completions, a judge (Med-PRM), their consensus (Qwen), or as in Fin-PRM."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean
from typing import Literal
from zlib import crc32

from pydantic import Field
from scipy.special import softmax

from rlprm.knowledge.retrieval import Glossary, term_of, tokenize
from rlprm.labelling import Solution, up_to_first_error, with_first_error
from rlprm.rollout.chains import FrozenPolicy, Seed, Start
from rlprm.rollout.grading import Grader
from rlprm.scorers.judge import IS_IT_RIGHT, Judge
from rlprm.settings import Settings
from rlprm.types import Fork, LabelledTrace, Problem

Prefix = tuple[Solution, int]
"""A solution's first so many steps."""
Values = Callable[[Sequence[Prefix]], list[float]]

_QUALITY = "Is the step coherent, relevant and useful for answering the question?"
_PROCEDURE = "Does the step agree with the reference solution?"
_FACTS = "Do the step's facts and definitions agree with the evidence?"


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
        self._known: dict[Hashable, float | None] = {}

    def __call__(self, prefixes: Sequence[Prefix]) -> list[float]:
        """A whole solution's value is its outcome. So is a prefix's, if none of its completions can be graded."""
        keys = [
            (s.problem.query.asked, s.problem.query.context, s.steps[:length], *_hidden(s)) for s, length in prefixes
        ]
        new = {
            key: self._start(solution, length, (self._seed, crc32(ascii(key).encode())))
            for key, (solution, length) in zip(keys, prefixes, strict=True)
            if length < len(solution.steps) and key not in self._known
        }
        groups = self._policy.complete(list(new.values()), self._completions)
        self._grader.prepare(groups)
        for key, group in zip(new, groups, strict=True):
            grades = [*filter(None, (self._grader.grade_if_known(group.problem, each) for each in group.rollouts))]
            self._known[key] = fmean(grade.correct for grade in grades) if grades else None
        return [
            float(solution.correct) if length == len(solution.steps) or (value := self._known[key]) is None else value
            for key, (solution, length) in zip(keys, prefixes, strict=True)
        ]

    def _start(self, solution: Solution, length: int, seed: Seed) -> Start:
        """From the sampled tokens where there are any: a step's text shows its tool calls as prose."""
        if group := solution.sampled:
            return Start(group, seed, Fork(0, group.rollouts[0].scorable[length - 1] + 1 if length else 0))
        query = replace(solution.problem.query, given=solution.steps[:length])
        return Start(self._policy.chains.empty_group(replace(solution.problem, query=query)), seed)


def _hidden(solution: Solution) -> tuple[str, ...]:
    """What tells apart episodes that read alike, such as two games with different secrets."""
    episode = solution.sampled and solution.sampled.rollouts[0].episode
    return (ascii(episode.session.seed),) if episode else ()


def monte_carlo_labels(
    solutions: Sequence[Solution], values: Values, settings: MonteCarloSettings
) -> list[LabelledTrace]:
    """From how often completions of a prefix reach the gold answer. They measure recoverability, not truth."""
    if settings.form == "bisect":
        return _bisect(solutions, values)
    labelled, is_relative = [], settings.form in ("ratio", "effective")
    for solution, (start, *after) in zip(solutions, value_curves(solutions, values), strict=True):
        about = {"values": [start, *after]}
        if is_relative and start in (0, 1):
            labelled.append(solution.dropped("the problem is always solved, or never"))
        elif is_relative:
            labelled.append(solution.labelled(_relative_labels([start, *after], settings), about=about))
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


def _relative_labels(curve: Sequence[float], settings: MonteCarloSettings) -> list[bool | None]:
    """StepWiser's Rel-Ratio and Rel-Effective. After a value of 0, any value above it is progress."""
    if settings.form == "ratio":
        return [after > settings.ratio * before for before, after in pairwise(curve)]
    pass_rates = [1 - (1 - value) ** settings.attempts for value in curve]
    progress = [after - before for before, after in pairwise(pass_rates)]
    return [value + settings.progress_weight * gain > 0 for value, gain in zip(curve[1:], progress, strict=True)]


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


class FinPrmSettings(Settings):
    """Fin-PRM's labelling code is not released, so every constant is unconfirmed."""

    knowledge_weight: float = Field(default=1.0, ge=0)
    step_threshold: float = 0.5
    coverage_weight: float = Field(default=1.5, ge=0)
    trajectory_threshold: float = 1.25


def judge_labels(solutions: Sequence[Solution], judge: Judge) -> list[LabelledTrace]:
    """The judge reads retrieved evidence and the gold answer."""
    notes = [_gold_note(solution.problem) for solution in solutions]
    labelled = []
    for solution, verdict in zip(solutions, judge.ask([s.trace for s in solutions], IS_IT_RIGHT, notes), strict=True):
        labels = up_to_first_error([None if score is None else score >= 0.5 for score in verdict.scores])
        if None in labels[: labels.index(False) if False in labels else None]:
            labelled.append(solution.dropped("the judge gave a step no verdict"))
        elif not solution.correct and all(labels):
            labelled.append(solution.dropped("the answer is wrong, and the judge found no error"))
        else:
            labelled.append(solution.labelled(labels, critiques=verdict.critiques))
    return labelled


def consensus(solution: Solution, sampled: LabelledTrace, judged: LabelledTrace) -> LabelledTrace:
    """Kept only if both put the first error in the same place. Monte-Carlo alone passes a lucky wrong step."""
    if dropped := next((item for item in (sampled, judged) if "dropped" in item.about), None):
        return dropped
    if sampled.first_error == judged.first_error:
        return replace(judged, about=sampled.about)
    lucky = solution.correct and judged.first_error is not None
    return solution.dropped("a right answer by wrong steps" if lucky else "the judge and the completions disagree")


def _gold_note(problem: Problem, with_steps: bool = False) -> str:
    *steps, answer = problem.reference.solution
    return " ".join([*steps * with_steps, f"The gold {answer[0].lower()}{answer[1:]}"])


def fin_prm_labels(
    solutions: Sequence[Solution], values: Values, judge: Judge, settings: FinPrmSettings
) -> list[LabelledTrace]:
    traces, golds = [s.trace for s in solutions], [_gold_note(s.problem, with_steps=True) for s in solutions]
    answers = [judge.ask(traces, _QUALITY), judge.ask(traces, _PROCEDURE, golds), judge.ask(traces, _FACTS)]
    glossary, labelled = Glossary(judge.retriever.knowledge.passages), []
    for solution, curve, *verdicts in zip(solutions, value_curves(solutions, values), *answers, strict=True):
        labels: list[bool | None] = []
        for importance, quality, procedural, factual in zip(curve[1:], *(v.scores for v in verdicts), strict=True):
            if None in (quality, procedural, factual):
                labels.append(None)
            else:
                accuracy = 0.5 * ((procedural >= 0.5) + settings.knowledge_weight * (factual >= 0.5))
                labels.append(step_score(importance, quality, accuracy) > settings.step_threshold)
        covered = _coverage(terms := _terms_of(solution.problem, glossary), solution.steps)
        passes = solution.correct + settings.coverage_weight * covered > settings.trajectory_threshold
        trajectory = passes if terms else None  # With no terms, no trace could pass; its outcome then serves.
        labelled.append(solution.labelled(labels, trajectory=trajectory, about={"coverage": covered}))
    return labelled


def step_score(*parts: float) -> float:
    """A mean that leans towards its largest part."""
    return float(softmax(parts) @ parts)


def _coverage(terms: Sequence[Sequence[str]], steps: Sequence[str]) -> float:
    """The share of the terms whose words stand in the steps, in a row."""
    words = " ".join(tokenize(" ".join(steps)))
    return sum(f" {' '.join(term)} " in f" {words} " for term in terms) / len(terms) if terms else 0.0


def _terms_of(problem: Problem, glossary: Glossary) -> list[tuple[str, ...]]:
    """The problem's `terms` column, or else the knowledge base's terms that its question or gold steps name."""
    if given := problem.columns.get("terms"):
        return [tuple(tokenize(str(term))) for term in ([given] if isinstance(given, str) else given)]
    entries = glossary.named_in(" . ".join([problem.query.question, *problem.reference.steps]))
    return list(dict.fromkeys(tuple(tokenize(term_of(entry.text))) for entry in entries))

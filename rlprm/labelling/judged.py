"""Labels from a judge that reads retrieved evidence and the gold answer (Med-PRM), alone or by consensus (Qwen)."""

from collections.abc import Sequence
from dataclasses import replace

from rlprm.labelling.solutions import Solution, up_to_first_error
from rlprm.scorers.judge import IS_IT_RIGHT, Judge
from rlprm.types import LabelledTrace, Problem


def judge_labels(solutions: Sequence[Solution], judge: Judge) -> list[LabelledTrace]:
    notes = [gold_note(solution.problem) for solution in solutions]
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


def gold_note(problem: Problem, with_steps: bool = False) -> str:
    *steps, answer = problem.reference.solution
    return " ".join([*steps * with_steps, f"The gold {answer[0].lower()}{answer[1:]}"])

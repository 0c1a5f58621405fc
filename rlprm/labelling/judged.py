"""Labels from a judge that reads evidence and the gold answer: alone (Med-PRM), by consensus (Qwen), or Fin-PRM's."""

from collections.abc import Sequence
from dataclasses import replace

from pydantic import Field
from scipy.special import softmax

from rlprm.knowledge.retrieval import Glossary, term_of, tokenize
from rlprm.labelling import Solution, up_to_first_error
from rlprm.labelling.monte_carlo import Values, value_curves
from rlprm.scorers.judge import IS_IT_RIGHT, Judge
from rlprm.settings import Settings
from rlprm.types import LabelledTrace, Problem

_QUALITY = "Is the step coherent, relevant and useful for answering the question?"
_PROCEDURE = "Does the step agree with the reference solution?"
_FACTS = "Do the step's facts and definitions agree with the evidence?"


class FinPrmSettings(Settings):
    """Fin-PRM's labelling code is not released, so every constant is unconfirmed."""

    knowledge_weight: float = Field(default=1.0, ge=0)
    step_threshold: float = 0.5
    coverage_weight: float = Field(default=1.5, ge=0)
    trajectory_threshold: float = 1.25


def judge_labels(solutions: Sequence[Solution], judge: Judge) -> list[LabelledTrace]:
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

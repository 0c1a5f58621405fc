"""Fin-PRM's step and trajectory labels. Its labelling code is not released, so every constant is unconfirmed."""

from collections.abc import Sequence

from pydantic import Field
from scipy.special import softmax

from rlprm.knowledge.retrieval import Glossary, term_of, tokenize
from rlprm.labelling.judged import gold_note
from rlprm.labelling.monte_carlo import Values, value_curves
from rlprm.labelling.solutions import Solution
from rlprm.scorers.judge import Judge
from rlprm.settings import Settings
from rlprm.types import LabelledTrace, Problem

_QUALITY = "Is the step coherent, relevant and useful for answering the question?"
_PROCEDURE = "Does the step agree with the reference solution?"
_FACTS = "Do the step's facts and definitions agree with the evidence?"


class FinPrmSettings(Settings):
    knowledge_weight: float = Field(default=1.0, ge=0)
    step_threshold: float = 0.5
    coverage_weight: float = Field(default=1.5, ge=0)
    trajectory_threshold: float = 1.25


def fin_prm_labels(
    solutions: Sequence[Solution], values: Values, judge: Judge, settings: FinPrmSettings
) -> list[LabelledTrace]:
    traces, golds = [s.trace for s in solutions], [gold_note(s.problem, with_steps=True) for s in solutions]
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
        covered = coverage(terms := terms_of(solution.problem, glossary), solution.steps)
        # With no terms, no trace could pass; its outcome then serves.
        trajectory = (
            solution.correct + settings.coverage_weight * covered > settings.trajectory_threshold if terms else None
        )
        labelled.append(solution.labelled(labels, trajectory=trajectory, about={"coverage": covered}))
    return labelled


def step_score(*parts: float) -> float:
    """A mean that leans towards its largest part."""
    return float(softmax(parts) @ parts)


def coverage(terms: Sequence[Sequence[str]], steps: Sequence[str]) -> float:
    words = tokenize(" ".join(steps))
    return sum(_stands_in(term, words) for term in terms) / len(terms) if terms else 0.0


def terms_of(problem: Problem, glossary: Glossary) -> list[tuple[str, ...]]:
    """The problem's `terms` column, or else the knowledge base's terms that its question or gold steps name."""
    if given := problem.columns.get("terms"):
        return [tuple(tokenize(str(term))) for term in ([given] if isinstance(given, str) else given)]
    entries = glossary.named_in(" . ".join([problem.query.question, *problem.reference.steps]))
    return list(dict.fromkeys(tuple(tokenize(term_of(entry.text))) for entry in entries))


def _stands_in(term: Sequence[str], words: Sequence[str]) -> bool:
    return f" {' '.join(term)} " in f" {' '.join(words)} "

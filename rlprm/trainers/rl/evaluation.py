"""Greedy accuracy."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from statistics import fmean
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object
from more_itertools import sliced

from rlprm.rewards.outcome import OutcomeReward
from rlprm.rollout.backend import Backend
from rlprm.rollout.chains import Chains
from rlprm.tasks.answers.overlap import overlap
from rlprm.tasks.answers.quantities import parse_quantity
from rlprm.types import Answer, Problem, Rollout

Prediction = dict[str, Any]


def predict_answers(
    sampling: AbstractContextManager[Backend],
    chains: Chains,
    grader: OutcomeReward,
    problems: Sequence[Problem],
    batch_size: int,
) -> list[Prediction]:
    """A graded greedy answer to each problem, in order. Ranks share the work, and each returns all of it."""
    greedy = replace(chains, sampling=replace(chains.sampling, temperature=0), size=1)
    ranks = PartialState()
    share = range(ranks.process_index, len(problems), ranks.num_processes)
    batches = sliced([problems[index] for index in share], batch_size)
    with sampling as backend:  # it ends before the gathering, since a backend may make collective calls of its own
        groups = [group for batch in batches for group in greedy.sample(backend, batch, [(0,)] * len(batch))]
    with_overlap = _mostly_free_text(problems)
    predictions = [
        (index, prediction(group.problem, group.rollouts[0], grader, with_overlap))
        for index, group in zip(share, groups, strict=True)
    ]
    return [each for _, each in sorted(gather_object(predictions), key=lambda pair: pair[0])]


def prediction(problem: Problem, rollout: Rollout, grader: OutcomeReward, with_overlap: bool = False) -> Prediction:
    grade = grader.grade(problem, rollout)
    asked = {"id": problem.id, "question": problem.query.question, "gold": problem.reference.answer}
    found: Prediction = {"completion": rollout.text, "answer": grade.answer, "correct": grade.correct}
    if with_overlap:
        found |= overlap(grade.answer, [_as_one_span(problem.reference.answer), *problem.reference.aliases])
    return asked | found | {"truncated": rollout.truncated}


def shares(predictions: Sequence[Prediction]) -> dict[str, float]:
    return {
        "accuracy": fmean(each["correct"] for each in predictions),
        "parsable": fmean(each["answer"] is not None for each in predictions),
        **{key: fmean(p[key] for p in predictions) for key in ("exact_match", "f1") if key in predictions[0]},
    }


def _mostly_free_text(problems: Sequence[Problem]) -> bool:
    """Overlap of words says nothing about numbers or letters of options."""
    texts = [not (p.query.options or parse_quantity(_as_one_span(p.reference.answer))) for p in problems]
    return 2 * sum(texts) > len(texts)


def _as_one_span(answer: Answer) -> str:
    return answer if isinstance(answer, str) else " ".join(answer)

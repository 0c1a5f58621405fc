"""Greedy accuracy."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object

from rlprm.rewards.outcome import OutcomeReward
from rlprm.rollout.backend import Backend
from rlprm.rollout.chains import Chains
from rlprm.types import Problem

Prediction = dict[str, Any]


def predict_answers(
    backend: Backend, chains: Chains, grader: OutcomeReward, problems: Sequence[Problem], batch_size: int
) -> list[Prediction]:
    """A graded greedy answer to each problem, in order. Ranks share the work, and each returns all of it."""
    greedy = replace(chains, sampling=replace(chains.sampling, temperature=0), size=1)
    ranks = PartialState()
    share = range(ranks.process_index, len(problems), ranks.num_processes)
    predictions = []
    for start in range(0, len(share), batch_size):
        indices = share[start : start + batch_size]
        groups = greedy.sample(backend, [problems[index] for index in indices], [(0,)] * len(indices))
        for index, group in zip(indices, groups, strict=True):
            problem, (rollout,) = group.problem, group.rollouts
            grade = grader.grade(problem, rollout)
            asked = {"id": problem.id, "question": problem.query.question, "gold": problem.reference.answer}
            found = {"completion": rollout.text, "answer": grade.answer, "correct": grade.correct}
            predictions.append((index, asked | found | {"truncated": rollout.truncated}))
    return [prediction for _, prediction in sorted(gather_object(predictions), key=lambda pair: pair[0])]


def shares(predictions: Sequence[Prediction]) -> dict[str, float]:
    return {
        "accuracy": fmean(prediction["correct"] for prediction in predictions),
        "parsable": fmean(prediction["answer"] is not None for prediction in predictions),
    }

"""Greedy answers, their accuracy and their rewards."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from statistics import fmean
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object
from more_itertools import sliced

from rlprm.errors import UserError
from rlprm.experience.records import summarise_rewards
from rlprm.rewards.base import Reward
from rlprm.rewards.manager import RewardManager, ScoredGroup
from rlprm.rollout.backend import Backend
from rlprm.rollout.chains import Chains
from rlprm.rollout.grading import Grader
from rlprm.tasks.answers.quantities import parse_quantity
from rlprm.tasks.answers.spans import overlap
from rlprm.types import SOLVED, Answer, Group, Problem, Rollout

logger = logging.getLogger(__name__)

Prediction = dict[str, Any]


def predict_answers(
    sampling: AbstractContextManager[Backend],
    chains: Chains,
    grader: Grader,
    problems: Sequence[Problem],
    batch_size: int,
    rewards: RewardManager | None = None,
) -> list[Prediction]:
    """A graded greedy answer to each problem, in order. Ranks share the work, and each returns all of it."""
    ranks = PartialState()
    share = range(ranks.process_index, len(problems), ranks.num_processes)
    with_overlap, predictions = _mostly_free_text(problems), []

    def answer(batch: Sequence[int]) -> list[Prediction]:
        groups = chains.greedy(backend, [problems[index] for index in batch], batch_size)
        seen = [group.seen_by(group.rollouts[0]) for group in groups]
        grader.prepare(seen)
        found = [prediction(group.problem, group.rollouts[0], grader, with_overlap) for group in seen]
        for own, scored in zip(found, _scored(groups, rewards), strict=False):
            own |= {"reward": scored.totals[0], "rewards": {name: score for name, (score,) in scored.results.items()}}
        return found

    with sampling as backend:  # it ends before the gathering, since a backend may make collective calls of its own
        # An environment's instances are held until their rollouts are scored.
        for batch in sliced(share, batch_size if chains.prompter.environments else max(len(share), 1)):
            predictions += answer(batch)
    return [each for _, each in sorted(gather_object([*zip(share, predictions, strict=True)]))]


def prediction(problem: Problem, rollout: Rollout, grader: Grader, with_overlap: bool = False) -> Prediction:
    found: Prediction = {"id": problem.id, "question": problem.query.question, "gold": problem.reference.answer}
    found["completion"] = rollout.text
    if rollout.episode:
        found["lost"] = rollout.episode.fault
    if grade := grader.grade_if_known(problem, rollout):
        found |= {"answer": grade.answer, "correct": grade.correct}
        if with_overlap:
            found |= overlap(grade.answer, [_as_one_span(problem.reference.answer), *problem.reference.aliases])
    return found | {"truncated": rollout.truncated}


def summarise_predictions(predictions: Sequence[Prediction]) -> dict[str, float]:
    """Accuracy is over the answers that could be graded."""
    metrics = summarise_rewards(predictions) if all("rewards" in each for each in predictions) else {}
    if ungraded := sum(bool(each["gold"]) and "correct" not in each for each in predictions):
        metrics["ungraded"] = ungraded
    if graded := [each for each in predictions if "correct" in each]:
        metrics["accuracy"] = fmean(each["correct"] for each in graded)
        metrics["parsable"] = fmean(each["answer"] is not None for each in graded)
        metrics |= {key: fmean(each[key] for each in graded) for key in ("exact_match", "f1") if key in graded[0]}
    return metrics


def validation_rewards(rewards: RewardManager, problems: Sequence[Problem]) -> RewardManager:
    """The whole-rollout rewards that can score these problems."""
    kept = []
    for each in (each for each in rewards if isinstance(each.reward, Reward) and each.reward.scores_validation):
        try:
            each.reward.check(problems)
            kept.append(each)
        except UserError as error:
            if isinstance(each.reward, Grader):
                raise
            logger.warning("'%s' does not score validation. %s", each.name, error)
    if not kept:
        rewards.grader.check(problems)
    return rewards.only(kept)


def _scored(groups: Sequence[Group], rewards: RewardManager | None) -> list[ScoredGroup]:
    """Raising would lose the checkpoint that follows validation, and leave the other ranks waiting."""
    try:
        return rewards.score(groups) if rewards and groups else []
    except Exception:
        logger.exception("A reward failed, so this validation logs none. Mend it, or set `scores_validation = False`.")
        return []


def _mostly_free_text(problems: Sequence[Problem]) -> bool:
    """Overlap of words says nothing about numbers or letters of options."""
    golds = [(p.query.options, _as_one_span(p.reference.answer)) for p in problems]
    texts = [not (options or gold == SOLVED or parse_quantity(gold)) for options, gold in golds]
    return 2 * sum(texts) > len(texts)


def _as_one_span(answer: Answer) -> str:
    return answer if isinstance(answer, str) else " ".join(answer)

"""Training a process reward agent: step labels for one head, and labels from a teacher's margins for the other."""

import logging
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from math import isnan, nan
from random import Random
from statistics import median
from typing import Any

import torch
from more_itertools import sliced
from pydantic import Field
from scipy.special import logit
from torch import Tensor, nn

from rlprm.errors import UserError
from rlprm.scorers.agent import SEARCH, Agent
from rlprm.scorers.classifier import STEP, Classifier, Evidence
from rlprm.scorers.following import follow
from rlprm.scorers.judge import Judge
from rlprm.settings import Settings
from rlprm.trainers.supervised.prm import (
    ClassifierTraining,
    check_classes,
    check_labels,
    fit_classifier,
    known_cross_entropy,
    report_quality,
    split_off_test,
    step_targets,
    untrained_prm,
    warn_of_dropped,
)
from rlprm.trainers.supervised.renaming import Renamer
from rlprm.types import LabelledTrace, Passage, Trace

logger = logging.getLogger(__name__)

_SCORED_TOGETHER = 64
_EDGE = 1e-4

Teacher = Classifier | Judge


class AgentSettings(Settings):
    threshold: float = Field(default=0.0, ge=0, le=1)
    """It searches where its search head says at least this. 0 always searches."""
    closed_book: float = Field(default=0.3, gt=0, lt=1)
    """The share of training steps that are shown without the knowledge base. The search head learns on those."""


@dataclass(frozen=True)
class _Lesson:
    trace: Trace
    rewards: list[float]
    """For each step; NaN where there is no label."""
    closed: list[bool]
    searches: list[float]


@dataclass(frozen=True)
class _Example:
    input: Any
    rewards: tuple[float, ...]
    searches: tuple[float, ...]


def train_agent(
    traces: Sequence[LabelledTrace],
    knowledge: Sequence[Passage],
    training: ClassifierTraining,
    settings: AgentSettings,
    teacher: Teacher | None = None,
) -> Agent:
    """Without a teacher, it learns to score on half of the traces, and is then its own teacher on the other half."""
    check_agent_training(training, bool(knowledge))
    if teacher is None:
        check_labels(traces, training)
    prm, rng = untrained_prm(knowledge, training, heads=2), Random(training.seed)
    traces, held_out = split_off_test(traces)
    lessons = [
        _Lesson(item.trace, targets, [rng.random() < settings.closed_book for _ in targets], [nan] * len(targets))
        for item in rng.sample(traces, len(traces))
        if (targets := step_targets(item))
    ]
    if teacher is None:
        half = len(lessons) // 2
        _teach(prm, lessons[:half], training)
        prm.model.to(prm.placement.own_device())  # after DeepSpeed, it is in the host's memory
        lessons = lessons[half:]
    else:
        lessons = list(_labelled_by(teacher, lessons))
        check_classes(reward for lesson in lessons for reward in lesson.rewards)
    _label_searches(teacher or prm, lessons)
    _teach(prm, lessons, training)
    report_quality(prm, held_out)
    return Agent(prm, settings.threshold)


def check_agent_training(training: ClassifierTraining, has_knowledge: bool) -> None:
    if not has_knowledge:
        raise UserError("An agent searches a knowledge base. Give it one, as `knowledge`.")
    if training.trajectory_weight or training.supervision != "steps":
        raise UserError("An agent learns from step labels alone. Leave out `trajectory_weight` and `supervision`.")


def margin_shift(without: float, with_documents: float) -> float:
    """How far the documents move the log-odds that a step is right."""
    first, second = (logit(min(max(each, _EDGE), 1 - _EDGE)) for each in (without, with_documents))
    return float(abs(first - second))


def _labelled_by(teacher: Teacher, lessons: Sequence[_Lesson]) -> Iterator[_Lesson]:
    """A trace that has no labels takes the teacher's verdicts with documents."""
    for batch in sliced(lessons, _SCORED_TOGETHER):
        bare = [lesson.trace for lesson in batch if all(map(isnan, lesson.rewards))]
        verdicts = dict(zip(bare, teacher.score(bare), strict=True))
        for lesson in batch:
            if lesson.trace in verdicts and all(map(isnan, lesson.rewards)):
                scores = verdicts[lesson.trace].scores
                lesson = replace(lesson, rewards=[nan if score is None else float(score >= 0.5) for score in scores])
            yield lesson


def _label_searches(teacher: Teacher, lessons: Sequence[_Lesson]) -> None:
    """A step is worth a search if the documents shift the teacher's margin by more than the median."""
    places = [
        (lesson, index)
        for lesson in lessons
        for index, closed in enumerate(lesson.closed)
        if closed and not isnan(lesson.rewards[index])
    ]
    prefixes = [Trace(lesson.trace.query, lesson.trace.steps[: index + 1]) for lesson, index in places]
    blind = copy(teacher)
    blind.retriever = teacher.retriever.closed_book()
    shifts = [
        nan if without is None or informed is None else margin_shift(without, informed)
        for without, informed in zip(_last_scores(blind, prefixes), _last_scores(teacher, prefixes), strict=True)
    ]
    if not (known := [shift for shift in shifts if not isnan(shift)]):
        raise UserError("The teacher scored no step, so the agent cannot learn when to search. Give more traces.")
    middle = median(known)
    logger.info("Documents shift the teacher's margin by a median of %.2f, over %d steps.", middle, len(known))
    for (lesson, index), shift in zip(places, shifts, strict=True):
        lesson.searches[index] = shift if isnan(shift) else float(shift > middle)


def _last_scores(teacher: Teacher, traces: Sequence[Trace]) -> Iterator[float | None]:
    for batch in sliced(traces, _SCORED_TOGETHER):
        yield from (v.scores[0] if v else None for v in follow(teacher)(batch))


def _teach(prm: Classifier, lessons: Sequence[_Lesson], training: ClassifierTraining) -> None:
    closed_book = prm.retriever.closed_book()
    evidence: list[Evidence] = [
        [
            (closed_book if closed else prm.retriever).evidence(lesson.trace.query, step)
            for step, closed in zip(lesson.trace.steps, lesson.closed, strict=True)
        ]
        for lesson in lessons
    ]
    renamer = Renamer((each for own in evidence for found in own for each in found), training.rename, training.seed)
    examples, dropped = [], 0
    for lesson, found in zip(lessons, evidence, strict=True):
        rewards, searches = iter(lesson.rewards), iter(lesson.searches)
        for each in prm.inputs(*renamer(lesson.trace, found)):
            examples.append(_Example(each, tuple(islice(rewards, each.steps)), tuple(islice(searches, each.steps))))
        dropped += sum(not isnan(reward) for reward in rewards)
    warn_of_dropped(dropped)
    if not (examples := [example for example in examples if not all(map(isnan, example.rewards))]):
        raise UserError("Too few steps have a label and fit `max_tokens`. Label more traces, or name a teacher.")
    fit_classifier(prm, examples, partial(_loss, prm), training)


def _loss(prm: Classifier, model: nn.Module, batch: list[_Example]) -> Tensor:
    logits = prm.logits(model, [each.input for each in batch]).split([len(each.rewards) for each in batch])
    losses = [
        known_cross_entropy(own[:, STEP], each.rewards) + known_cross_entropy(own[:, SEARCH], each.searches)
        for own, each in zip(logits, batch, strict=True)
    ]
    return torch.stack(losses).mean()

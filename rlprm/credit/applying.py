"""Applying credit rules to real rollouts. What has no score gets 0, and is left out of the comparison."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from rlprm.credit import CallRule, StepRule, TreeRule
from rlprm.credit.base import ScoredSteps
from rlprm.credit.forest import Forest
from rlprm.credit.process_grpo import ProcessGrpo
from rlprm.types import Rollout, Verdict

Verdicts = Sequence[Verdict | None]
Outcomes = Sequence[bool]
"""Whether each rollout's answer is right; empty where there is no gold answer."""


def step_advantages(
    rule: StepRule, rollouts: Sequence[Rollout], verdicts: Verdicts, outcomes: Outcomes = ()
) -> list[list[float]]:
    """(rollout, step)"""

    def compare(group: list[ScoredSteps]) -> list[list[float]]:
        all_alike = len({(tuple(member.scores), member.complete) for member in group}) == 1
        return [[0.0] * len(member.scores) for member in group] if all_alike else rule.advantages(group)

    return _by_step(compare, rollouts, verdicts, outcomes)


def step_rewards(
    rule: StepRule, rollouts: Sequence[Rollout], verdicts: Verdicts, outcomes: Outcomes = ()
) -> list[list[float]]:
    """(rollout, step): the rule's shape without its baseline, for a trainer that has a critic."""
    assert not isinstance(rule, ProcessGrpo), "it is all baseline"
    # With no group to be compared with, a rollout that is cut off inside its first step must not get away with 0.
    rollouts = [r if r.scorable else replace(r, truncated=False) for r in rollouts]
    return _by_step(rule.rewards, rollouts, verdicts, outcomes)


def tree_advantages(rule: TreeRule, rollouts: Sequence[Rollout], scores: Sequence[float | None]) -> list[list[float]]:
    """(rollout, step)"""
    known = {index: score for index, score in enumerate(scores) if score is not None}
    found: dict[int, list[float]] = {}
    if len(set(known.values())) > 1:
        found = dict(zip(known, rule.advantages(Forest.of(rollouts, list(known)), list(known.values())), strict=True))
    return [found.get(index, [0.0] * len(rollout.steps)) for index, rollout in enumerate(rollouts)]


def call_advantages(
    rule: CallRule, rollouts: Sequence[Rollout], scores: Sequence[Sequence[float] | None]
) -> list[list[float]]:
    """(rollout, call)"""
    known = {index: own for index, own in enumerate(scores) if own is not None}
    found = dict(zip(known, rule.advantages(list(known.values())), strict=True)) if known else {}
    return [found.get(index, [0.0] * len(rollout.calls)) for index, rollout in enumerate(rollouts)]


def _by_step(
    convert: Callable[[list[ScoredSteps]], list[list[float]]],
    rollouts: Sequence[Rollout],
    verdicts: Verdicts,
    outcomes: Outcomes,
) -> list[list[float]]:
    scored = [_scores_by_step(rollout, verdict) for rollout, verdict in zip(rollouts, verdicts, strict=True)]
    members = [index for index, scores in enumerate(scored) if scores]
    group = [
        ScoredSteps(
            scores=list(scored[index].values()),
            lengths=[rollouts[index].steps[step].policy_tokens for step in scored[index]],
            complete=not rollouts[index].truncated and len(scored[index]) >= len(rollouts[index].scorable),
            texts=[rollouts[index].steps[step].read_as for step in scored[index]],
            correct=outcomes[index] if outcomes else None,
        )
        for index in members
    ]
    results = [[0.0] * len(rollout.steps) for rollout in rollouts]
    for index, values in zip(members, convert(group) if group else [], strict=True):
        for step, value in zip(scored[index], values, strict=True):
            results[index][step] = value
    return results


def _scores_by_step(rollout: Rollout, verdict: Verdict | None) -> dict[int, float]:
    if verdict is None:
        return {}
    if not rollout.scorable and not rollout.truncated:
        return {len(rollout.steps) - 1: 0.0}  # saying nothing must not be a way to avoid errors
    return {step: score for step, score in zip(rollout.scorable, verdict.scores, strict=True) if score is not None}

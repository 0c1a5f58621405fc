"""Applying a credit rule to real rollouts, in which some steps have no score."""

from collections.abc import Sequence

from rlprm.credit import CreditRule
from rlprm.credit.base import ScoredSteps
from rlprm.types import Rollout, Verdict


def step_advantages(
    rule: CreditRule, rollouts: Sequence[Rollout], verdicts: Sequence[Verdict | None]
) -> list[list[float]]:
    """An advantage for every step of every rollout. What has no score gets 0, and is left out of the comparison."""
    scored = [_scores_by_step(rollout, verdict) for rollout, verdict in zip(rollouts, verdicts, strict=True)]
    members = [index for index, scores in enumerate(scored) if scores]
    group = [
        ScoredSteps(
            scores=list(scored[index].values()),
            lengths=[len(rollouts[index].steps[step].ids) for step in scored[index]],
            complete=not rollouts[index].truncated and len(scored[index]) >= len(rollouts[index].scorable),
        )
        for index in members
    ]
    advantages = [[0.0] * len(rollout.steps) for rollout in rollouts]
    if len({(tuple(member.scores), member.complete) for member in group}) > 1:  # else there is nothing to compare
        for index, values in zip(members, rule.advantages(group), strict=True):
            for step, value in zip(scored[index], values, strict=True):
                advantages[index][step] = value
    return advantages


def _scores_by_step(rollout: Rollout, verdict: Verdict | None) -> dict[int, float]:
    if verdict is None:
        return {}
    if not rollout.scorable and not rollout.truncated:
        return {len(rollout.steps) - 1: 0.0}  # saying nothing must not be a way to avoid errors
    return {step: score for step, score in zip(rollout.scorable, verdict.scores, strict=True) if score is not None}

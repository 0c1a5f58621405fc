"""SPRM's loss: each step takes its rollout's outcome as its label, and counts only if the head agrees already."""

from collections.abc import Sequence
from dataclasses import replace

from accelerate.utils import gather_object
from torch import Tensor, nn

from rlprm.experience.batches import MicroBatch, Row
from rlprm.experience.generation import Round
from rlprm.rewards.sprm import last_tokens

_POSITIVE_BONUS = 1.5

Judged = tuple[Sequence[float], bool]
"""A rollout's step scores, and its outcome."""


def step_weights(rollouts: Sequence[Judged], balance: bool) -> list[list[float]]:
    """Each step's share of the loss of a whole round."""
    kept = [[score > 0.5 if right else score < 0.5 for score in scores] for scores, right in rollouts]
    if not balance:
        return [[counts / (len(own) * len(rollouts)) for counts in own] for own in kept]
    positives = sum(sum(own) for own, (_, right) in zip(kept, rollouts, strict=True) if right)
    negatives = sum(map(sum, kept)) - positives
    weight = {True: _POSITIVE_BONUS * negatives, False: positives}
    total = weight[True] * positives + weight[False] * negatives or 1
    return [[counts * weight[right] / total for counts in own] for own, (_, right) in zip(kept, rollouts, strict=True)]


def with_targets(rows: list[list[Row]], sampled: Round, name: str, balance: bool) -> list[list[Row]]:
    """A collective call, since classes are balanced over every rank."""
    own = {
        (slot, index): (verdict.scores, sampled.panel.grader.grade(scored.group.problem, rollout).correct)
        for slot, scored in sampled.groups.items()
        for index, (rollout, verdict) in enumerate(zip(scored.group.rollouts, scored.results[name], strict=True))
    }
    everyone = dict(gather_object(list(own.items())))
    weights = dict(zip(everyone, step_weights(list(everyone.values()), balance), strict=True))

    def annotated(row: Row, key: tuple[int, int]) -> Row:
        by_token = [0.0] * len(row.rollout.ids)
        for place, weight in zip(last_tokens(row.rollout), weights[key], strict=True):
            by_token[place] = weight
        return replace(row, extras={"sprm_weights": by_token, "sprm_targets": [float(own[key][1])] * len(by_token)})

    slots = zip(sampled.groups, rows, strict=True)
    return [[annotated(row, (slot, index)) for index, row in enumerate(group)] for slot, group in slots]


def sprm_loss(logits: Tensor, batch: MicroBatch) -> Tensor:
    """This micro-batch's part of the round's loss. `logits` are those before each completion token."""
    if "sprm_weights" not in batch:  # a round of expert steps has no outcomes
        return 0 * logits.sum()
    weights = batch["sprm_weights"] * batch["completion_mask"]
    return nn.functional.binary_cross_entropy_with_logits(logits, batch["sprm_targets"], weights, reduction="sum")

"""Step scores from a head on the policy, which the trainer teaches from outcomes alone."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object
from pydantic import Field
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlprm.errors import UserError
from rlprm.models.heads import Head, StepHead
from rlprm.models.loading import head_dtype
from rlprm.rewards.base import Judged, Learner, Setup, StepReward, UsesPolicy
from rlprm.rollout.chains import Chains
from rlprm.rollout.grading import Grader
from rlprm.scorers.classifier import MarkedTokens
from rlprm.scorers.sprm import SelfPRM
from rlprm.settings import Settings
from rlprm.types import Group, Problem, Rollout, Verdict

_POSITIVE_BONUS = 1.5


class SprmSettings(Settings):
    learning_rate: float = Field(default=1e-5, gt=0)
    dropout: float = Field(default=0.5, ge=0, lt=1)
    backbone_share: float = Field(default=1e-4, ge=0, le=1)
    """Of the head's gradient, which enters the policy."""
    balance: bool = True
    """Weigh the classes as the authors' code does. Otherwise the loss is the paper's."""
    warmup: int = Field(default=30, ge=0)
    """Generation batches in which every step counts. With 0, as in the paper, a head can keep its first guesses."""


class SprmReward(StepReward, UsesPolicy):
    """Keywords are `SprmSettings`. At a weight of 0 the head is trained and logged, and gives the policy no credit."""

    reads_answers = runs_policy = True
    scorer: SelfPRM

    def __init__(self, **options: Any) -> None:
        self.name, self.settings = "sprm", SprmSettings(**options)

    def check(self, problems: Sequence[Problem]) -> None:
        Grader().check(problems)

    def check_setup(self, setup: Setup) -> None:
        if sum(isinstance(reward, SprmReward) for reward in setup.rewards) > 1:
            raise UserError("A policy has one SPRM head. Remove the other `sprm` reward.")
        if setup.args.vllm_enable_sleep_mode:
            raise UserError("SPRM needs the policy whole while vLLM samples. Remove trainer.vllm_enable_sleep_mode.")

    def attach(self, policy: PreTrainedModel, chains: Chains, *_: Any) -> Learner:
        settings, width = self.settings, policy.config.get_text_config().hidden_size
        head = StepHead(width, settings.dropout, settings.backbone_share).to(head_dtype(policy))
        self.scorer = SelfPRM(policy, head, chains.prompter, chains.steps)
        return HeadTraining(Head("sprm", head, settings.learning_rate, self.scorer.metadata()), settings)

    def score(self, groups: Sequence[Group]) -> list[Verdict]:
        return self.scorer.score_rows([as_row(group, rollout) for group in groups for rollout in group.rollouts])


class HeadTraining(Learner):
    """Each step takes its rollout's outcome as its label, and after the warm-up counts only if the head agrees."""

    def __init__(self, head: Head, settings: SprmSettings) -> None:
        self.head, self._settings = head, settings

    def observe(self, batch: Sequence[Judged], generation: int) -> list[dict[str, list[float]]]:
        """Classes are balanced over every rank."""
        ranks = gather_object([[(each.verdict.scores if each.verdict else (), each.correct) for each in batch]])
        first = sum(map(len, ranks[: PartialState().process_index]))
        shares = step_weights([*chain(*ranks)], self._settings.balance, keep_all=generation < self._settings.warmup)
        targets = []
        for each, weights in zip(batch, shares[first:], strict=False):
            ends = last_tokens(each.rollout) if each.verdict else []  # a lost episode has none
            at_ends, tokens = dict(zip(ends, weights, strict=True)), range(len(each.rollout.ids))
            by_token = [at_ends.get(token, 0.0) for token in tokens]
            targets.append({"head_weights": by_token, "head_targets": [float(each.correct) for _ in tokens]})
        return targets

    def loss(self, outputs: Tensor, batch: dict[str, Tensor]) -> Tensor:
        if "head_weights" not in batch:  # a batch of expert steps has no outcomes
            return 0 * outputs.sum()
        weights = batch["head_weights"] * batch["completion_mask"]
        return nn.functional.binary_cross_entropy_with_logits(outputs, batch["head_targets"], weights, reduction="sum")


def as_row(group: Group, rollout: Rollout) -> MarkedTokens:
    markers = tuple(len(group.prompt_ids) + last - 1 for last in last_tokens(rollout))
    return MarkedTokens((*group.prompt_ids, *rollout.ids), markers)


def last_tokens(rollout: Rollout) -> list[int]:
    """Where each scorable step ends."""
    ends = list(accumulate(len(step.ids) for step in rollout.steps))
    return [ends[index] - 1 for index in rollout.scorable]


def step_weights(
    rollouts: Sequence[tuple[Sequence[float], bool]], balance: bool, keep_all: bool = False
) -> list[list[float]]:
    """Each step's share of a generation batch's loss, from each rollout's step scores and outcome."""
    kept = [[keep_all or (score > 0.5 if right else score < 0.5) for score in scores] for scores, right in rollouts]
    if not balance:
        return [[counts / (len(own) * len(rollouts)) for counts in own] for own in kept]
    positives = sum(sum(own) for own, (_, right) in zip(kept, rollouts, strict=True) if right)
    negatives = sum(map(sum, kept)) - positives
    weight = {True: _POSITIVE_BONUS * negatives, False: positives}
    total = weight[True] * positives + weight[False] * negatives or 1
    return [[counts * weight[right] / total for counts in own] for own, (_, right) in zip(kept, rollouts, strict=True)]

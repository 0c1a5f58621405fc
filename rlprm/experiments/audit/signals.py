"""The advantages that rewards would send to the loss, with stand-ins for the two that work only in training."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, chain, pairwise, repeat, zip_longest
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlprm.credit.base import ScoredRollout, standardise
from rlprm.experience.advantages import compute_advantages
from rlprm.models.heads import StepHead
from rlprm.rewards.base import StepReward
from rlprm.rewards.expert import likeness
from rlprm.rewards.manager import RewardManager, ScoredGroup
from rlprm.rewards.sprm import SprmSettings, as_row, step_weights
from rlprm.rollout.chains import Chains
from rlprm.rollout.grading import Grader
from rlprm.scorers.sprm import SelfPRM
from rlprm.types import Group

_SPRM_UPDATES, _SPRM_LEARNING_RATE = 100, 1e-4


class CreditedGroup(NamedTuple):
    scored: ScoredGroup
    tokens: list[list[float]]
    """Advantages, (rollout, token)."""

    def steps(self, index: int) -> list[float]:
        """For each step of a rollout, the mean over the tokens that the policy wrote."""
        rollout, values = self.scored.group.rollouts[index], self.tokens[index]
        edges = pairwise(accumulate((len(step.ids) for step in rollout.steps), initial=0))
        written = rollout.policy_mask
        return [fmean([values[t] for t in range(*span) if written[t]] or [0.0]) for span in edges]

    @property
    def is_flat(self) -> bool:
        return not any(map(any, self.tokens))


def credit_groups(rewards: RewardManager, groups: Sequence[Group], trainer: Mapping[str, Any]) -> list[CreditedGroup]:
    """`trainer` is the recipe's section."""
    scored = rewards.score(groups)
    scale = {True: "group", False: "none"}.get(given := trainer.get("scale_rewards", True), given)
    aggregation = trainer.get("multi_objective_aggregation", "sum_then_normalize")
    return [
        CreditedGroup(each, [credit.on_every_token() for credit in own])
        for each, own in zip(scored, compute_advantages(scored, scale, aggregation), strict=True)
    ]


class ExpertLikeness(StepReward):
    """Training compares attempts at a step after a gold prefix. Here a rollout's nth step is its attempt at the nth."""

    def __init__(self) -> None:
        self.name, self.credit = "expert_step", grpo_by_step

    def score(self, groups: Sequence[Group]) -> list[list[float]]:
        return [
            list(map(likeness, rollout.step_texts, chain(group.problem.reference.solution, repeat(""))))
            for group in groups
            for rollout in group.rollouts
        ]


def grpo_by_step(group: Sequence[ScoredRollout]) -> list[list[float]]:
    """The attempts at each step are a group of GRPO's."""
    advantages = [[0.0] * len(member.scores) for member in group]
    for places in zip_longest(*(member.rollout.scorable for member in group)):
        attempts = [(index, step) for index, step in enumerate(places) if step is not None]
        scores = [group[index].scores[step] or 0.0 for index, step in attempts]
        for (index, step), value in zip(attempts, standardise(scores, 0), strict=True):
            advantages[index][step] = value
    return advantages


class _HeadInputs(StepHead):
    def forward(self, hidden: Tensor) -> Tensor:
        return hidden.float()


def fit_sprm(
    policy: PreTrainedModel, chains: Chains, groups: Sequence[Group], grader: Grader, settings: SprmSettings
) -> SelfPRM:
    """In training the head would learn as the policy does. Here it is fitted beforehand, on the frozen policy."""
    outcomes = [
        (as_row(group, rollout), grader.grade(group.problem, rollout).correct)
        for group in groups
        for rollout in group.rollouts
        if rollout.scorable
    ]
    head = StepHead(policy.config.get_text_config().hidden_size, settings.dropout).to(policy.device)
    if outcomes:
        reader = SelfPRM(policy, _HeadInputs(1), chains.prompter, chains.steps)
        states = reader.head_outputs([row for row, _ in outcomes])
        _fit(head, [states[row] for row, _ in outcomes], [right for _, right in outcomes], settings.balance)
    return SelfPRM(policy, head, chains.prompter, chains.steps)


def _fit(head: StepHead, states: list[Tensor], outcomes: list[bool], balance: bool) -> None:
    """`states` holds (steps, width) for each rollout."""
    inputs, sizes = torch.cat(states), list(map(len, states))
    targets = inputs.new_tensor([right for right, size in zip(outcomes, sizes, strict=True) for _ in range(size)])
    optimizer = torch.optim.AdamW(head.parameters(), _SPRM_LEARNING_RATE)
    for _ in range(_SPRM_UPDATES):
        logits = head(inputs)
        scores = [own.tolist() for own in logits.detach().sigmoid().split(sizes)]
        by_rollout = step_weights(list(zip(scores, outcomes, strict=True)), balance)
        weights = inputs.new_tensor([weight for own in by_rollout for weight in own])
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits, targets, weights, reduction="sum").backward()
        optimizer.step()

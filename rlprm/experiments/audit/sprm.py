"""An SPRM head for a frozen policy. In training it would learn as the policy does; here it is fitted beforehand."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlprm.models.heads import StepHead
from rlprm.rewards.sprm import SprmSettings, as_row, step_weights
from rlprm.rollout.chains import Chains
from rlprm.rollout.grading import Grader
from rlprm.scorers.sprm import SelfPRM
from rlprm.types import Group

_UPDATES, _LEARNING_RATE = 100, 1e-4


class _HeadInputs(StepHead):
    def forward(self, hidden: Tensor) -> Tensor:
        return hidden.float()


def fit_sprm(
    policy: PreTrainedModel, chains: Chains, groups: Sequence[Group], grader: Grader, settings: SprmSettings
) -> SelfPRM:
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
    optimizer = torch.optim.AdamW(head.parameters(), _LEARNING_RATE)
    for _ in range(_UPDATES):
        logits = head(inputs)
        scores = [own.tolist() for own in logits.detach().sigmoid().split(sizes)]
        by_rollout = step_weights(list(zip(scores, outcomes, strict=True)), balance)
        weights = inputs.new_tensor([weight for own in by_rollout for weight in own])
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits, targets, weights, reduction="sum").backward()
        optimizer.step()

"""From credited rollouts to the tensors that TRL's loss reads."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from trl.trainer.utils import pad

from rlprm.rewards.panel import ScoredGroup
from rlprm.types import Rollout


@dataclass(frozen=True)
class Row:
    prompt_ids: tuple[int, ...]
    rollout: Rollout
    advantages: list[float]
    """One for each step."""

    @property
    def token_advantages(self) -> list[float]:
        return [value for step, value in zip(self.rollout.steps, self.advantages, strict=True) for _ in step.ids]


def credited_rows(scored: ScoredGroup, rollout_advantages: Sequence[float]) -> list[Row]:
    """Each step gets its rollout's advantage plus its own credit."""
    group = scored.group
    return [
        Row(group.prompt_ids, rollout, [advantage + credit for credit in step_credit])
        for rollout, advantage, step_credit in zip(group.rollouts, rollout_advantages, scored.step_credit, strict=True)
    ]


def collate(rows: Sequence[Row], pad_id: int, mask_truncated: bool, by_token: bool) -> dict[str, Tensor]:
    """Advantages are (rows, tokens) if `by_token`, and otherwise (rows,), which some of TRL's losses need."""
    prompts = [torch.tensor(row.prompt_ids) for row in rows]
    completions = [torch.tensor(row.rollout.ids) for row in rows]
    counted = [not (mask_truncated and row.rollout.truncated) for row in rows]
    return {
        "prompt_ids": pad(prompts, pad_id, padding_side="left"),
        "prompt_mask": pad([torch.ones_like(ids) for ids in prompts], padding_side="left"),
        "completion_ids": pad(completions, pad_id),
        "completion_mask": pad([torch.full_like(ids, count) for ids, count in zip(completions, counted, strict=True)]),
        "advantages": pad([torch.tensor(row.token_advantages) for row in rows])
        if by_token
        else torch.tensor([row.advantages[0] for row in rows]),
    }


def through_last_advantage(advantages: Tensor, width: int) -> Tensor:
    """(rows, width): true up to each row's last token with an advantage. What follows has no policy gradient."""
    return (advantages.view(len(advantages), -1) != 0).expand(-1, width).flip(1).cumsum(1).flip(1) > 0

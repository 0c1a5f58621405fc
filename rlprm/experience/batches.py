"""From credited rollouts to the tensors that TRL's loss reads."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import torch
from more_itertools import sliced
from torch import Tensor
from trl.trainer.utils import pad

from rlprm.types import Rollout

MicroBatch = dict[str, Tensor]


@dataclass(frozen=True)
class Sample:
    """A rollout as the loss sees it: one row of a micro-batch."""

    prompt_ids: tuple[int, ...]
    rollout: Rollout
    credit: list[float]
    """For each token, its advantage; or, for a critic to work on, its reward."""
    counted: bool = True
    end: int | None = None
    """Tokens from here on are left out."""
    extras: dict[str, list[float]] = field(default_factory=dict)
    """Further values for each token, which the micro-batch carries under these names."""


def split_samples(groups: Sequence[Sequence[Sample]], group_size: int, batch_size: int) -> list[list[Sample]]:
    """The rows of each micro-batch. Trees may have fewer leaves than `group_size`, and then fill it less."""
    slots = [list(rows[slot : slot + 1]) for rows in groups for slot in range(group_size)]
    return [list(chain(*batch)) for batch in sliced(slots, batch_size)]


def collate(
    rows: Sequence[Sample], size: int, pad_id: int, mask_truncated: bool, by_token: bool, from_vllm: bool = False
) -> MicroBatch:
    """Advantages are (rows, tokens) if `by_token`, and otherwise (rows,), which some of TRL's losses need.

    Masked rows fill the batch up to `size`, because TRL gathers a figure for each row from every rank.
    """
    real = len(rows)
    rows = [*rows, *[replace(rows[-1], counted=False)] * (size - real)]
    prompts = [torch.tensor(row.prompt_ids) for row in rows]
    completions = [torch.tensor(row.rollout.ids) for row in rows]
    counted = [row.counted and not (row.rollout.is_lost or (mask_truncated and row.rollout.truncated)) for row in rows]
    ends = [(row.end or len(row.rollout.ids)) * count for row, count in zip(rows, counted, strict=True)]
    sampled = [[logprob for step in row.rollout.steps for logprob in step.logprobs] for row in rows]
    # An episode that was lost as it began has sampled nothing.
    padded = [own + [0.0] * (len(ids) - len(own)) for own, ids in zip(sampled, completions, strict=True)]
    by_vllm = {"sampling_per_token_logps": pad(list(map(torch.tensor, padded)))} if from_vllm else {}
    advantages = pad([torch.tensor(row.credit) for row in rows])
    return {
        "prompt_ids": pad(prompts, pad_id, padding_side="left"),
        "prompt_mask": pad([torch.ones_like(ids) for ids in prompts], padding_side="left"),
        "completion_ids": pad(completions, pad_id),
        "completion_mask": (torch.arange(max(map(len, completions))) < torch.tensor(ends)[:, None]).long(),
        "tool_mask": pad([torch.tensor(row.rollout.policy_mask).long() for row in rows]),
        "advantages": advantages if by_token else advantages[:, 0],
        "real_rows": torch.tensor(real),
        **by_vllm,
        **{name: pad([torch.tensor(row.extras[name]) for row in rows]) for name in rows[0].extras},
    }


def loss_mask(batch: MicroBatch) -> Tensor:
    return batch["completion_mask"] * batch["tool_mask"]


def advantages_by_token(batch: MicroBatch) -> Tensor:
    return batch["advantages"].view(len(batch["advantages"]), -1).expand_as(batch["completion_ids"])

"""Many sequences as one row in which each shared prefix stands once, and the attention backend that reads it."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import torch
from more_itertools import constrained_batches
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from rlprm.models.cpu import attends_by_products, product_attention

logger = logging.getLogger(__name__)

BACKEND = "rlprm_shared_prefix"

# In these, tokens meet only in attention, `position_ids` alone places them, and the head's output is the logits.
# Each is tested against plain passes.
ARCHITECTURES = ("gemma", "gpt2", "gpt_neox", "llama", "mistral", "olmo2", "qwen2", "qwen3", "smollm3")

# Not cuDNN, which builds and keeps a graph for every new shape; ours change with each token.
_ANY_SHAPE_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

BLOCK_TOKENS = 128
"""Short branches attend together up to this many tokens, so no mask grows with the square of a group."""

Attend = Callable[..., Tensor]
"""An attention pattern: from a layer's query, key and value, (1, heads, tokens, dim), to (1, tokens, heads, dim)."""


def shares_prefixes(model: PreTrainedModel) -> bool:
    return model.config._attn_implementation == BACKEND


def share_if_possible(model: PreTrainedModel, warn_for: str = "") -> bool:
    if (obstacle := obstacle_to_sharing(model)) is None:
        enable_sharing(model)
    elif warn_for:
        logger.warning("Each rollout will compute its own copy of the prompt, for %s: %s.", warn_for, obstacle)
    return obstacle is None


def obstacle_to_sharing(model: PreTrainedModel) -> str | None:
    """Why prefixes cannot be shared exactly in this model; None if they can."""
    config = model.config
    if config.model_type not in ARCHITECTURES:
        return f"its architecture, {config.model_type}, is not known to pack exactly"
    if config._attn_implementation not in ("sdpa", BACKEND):
        return f"it is set to {config._attn_implementation} attention, not sdpa"
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]  # unlisted: a window is on all layers
    if getattr(config, "sliding_window", None) and "sliding_attention" in layer_types:
        return "it has sliding-window attention"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "its position encoding depends on the length of the batch"
    if any(adapter.is_prompt_learning for adapter in getattr(model, "peft_config", {}).values()):
        return "its adapter adds virtual tokens"
    return None


def enable_sharing(model: PreTrainedModel) -> None:
    """Let the model take an attention pattern with each forward pass. Without one it behaves as under sdpa."""
    AttentionInterface.register(BACKEND, _attend)
    AttentionMaskInterface.register(BACKEND, sdpa_mask)
    # For good, not for a block: activation checkpointing runs the layers again during the backward pass.
    model.config._attn_implementation = BACKEND


def pattern_inputs(attend: Attend, tokens: Tensor, positions: Tensor) -> dict[str, Any]:
    """Model arguments that run one row of tokens, shaped (tokens,), under an attention pattern."""
    return {
        "input_ids": tokens[None],
        "position_ids": positions[None],
        # Any 4D mask stops transformers from building its own, which would be (tokens, tokens).
        "attention_mask": torch.zeros(1, 1, 1, 1, device=tokens.device),
        "use_cache": False,
        "rlprm_attend": attend,
    }


def masked_attention(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **options: Any
) -> Tensor:
    """For queries in which the heads that share a key head are folded into its rows, so that no key is repeated."""
    scale, dropout = options.get("scaling") or query.size(-1) ** -0.5, options.get("dropout", 0.0)
    if attends_by_products(layer, value):
        return product_attention(query, key, value, mask, scale, dropout)
    return nn.functional.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale)


def _attend(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    rlprm_attend: Attend | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if rlprm_attend is None:
        return sdpa_attention_forward(layer, query, key, value, attention_mask, **options)
    kernels = sdpa_kernel(_ANY_SHAPE_KERNELS) if value.is_cuda else nullcontext()
    with kernels, torch.autocast(value.device.type, enabled=False):
        return rlprm_attend(layer, query.to(value.dtype), key.to(value.dtype), value, **options), None


@dataclass(frozen=True)
class _Branch:
    """The tokens that one sequence adds to the row."""

    path: np.ndarray
    """Where in the row each token of the sequence stands; its last `size` tokens are new and adjacent."""
    size: int

    @property
    def is_mostly_new(self) -> bool:
        return 2 * self.size >= len(self.path)

    def parts(self) -> Iterator["_Branch"]:
        for start in range(len(self.path) - self.size, len(self.path), BLOCK_TOKENS):
            path = self.path[: start + BLOCK_TOKENS]
            yield _Branch(path, len(path) - start)


@dataclass(frozen=True)
class _Block:
    """Adjacent tokens of the row that attend in one call."""

    size: int
    keys: Tensor
    mask: Tensor | None
    """Additive, (heads a key * size, keys); None when the keys are one sequence and plain causal attention serves."""
    is_first_run: bool
    """Whether the keys are the start of the row, with no gap."""

    def gather(self, states: Tensor) -> Tensor:
        return states[:, :, : len(self.keys)] if self.is_first_run else states.index_select(2, self.keys)


class Pack:
    """A prefix tree laid out depth first, and the block-sparse attention over it."""

    def __init__(self, sequences: Sequence[Sequence[int]], device: torch.device | str) -> None:
        paths: dict[int, np.ndarray] = {}
        self._branches: list[_Branch] = []
        tokens: list[int] = []
        positions: list[int] = []
        previous: Sequence[int] = ()
        path = np.arange(0)
        # In sorted order, a sequence shares its longest prefix with the one just before it.
        for index in sorted(range(len(sequences)), key=lambda index: tuple(sequences[index])):
            sequence = sequences[index]
            shared = _common_length(previous, sequence)
            size = len(sequence) - shared
            path = np.concatenate([path[:shared], np.arange(len(tokens), len(tokens) + size)])
            if size:
                self._branches.append(_Branch(path, size))
            tokens += sequence[shared:]
            positions += range(shared, len(sequence))
            paths[index], previous = path, sequence

        self.paths = [torch.as_tensor(paths[index], device=device) for index in range(len(sequences))]
        """For each sequence, where its tokens stand in the row."""
        self.tokens = torch.tensor(tokens, device=device)
        self.positions = torch.tensor(positions, device=device)
        self._blocks: list[_Block] = []

    def model_inputs(self) -> dict[str, Any]:
        return pattern_inputs(self.attend, self.tokens, self.positions)

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        self._blocks = self._blocks or _blocks(self._branches, layer, query.size(1) // key.size(1), value)
        outputs = []
        for block, own in zip(self._blocks, query.split([block.size for block in self._blocks], 2), strict=True):
            keys, values = block.gather(key), block.gather(value)
            if block.mask is None:  # causal kernels need a query for each key; the stand-ins' outputs are dropped
                own = nn.functional.pad(own, (0, 0, len(block.keys) - block.size, 0))
                outputs.append(sdpa_attention_forward(layer, own, keys, values, None, **options)[0][:, -block.size :])
            else:
                folded = own.reshape(1, key.size(1), -1, own.size(-1))
                attended = masked_attention(layer, folded, keys, values, block.mask, **options)
                outputs.append(attended.reshape(own.shape).transpose(1, 2))
        return torch.cat(outputs, dim=1)


def right_padded(sequences: Iterable[Sequence[int]], device: torch.device, value: int = 0) -> Tensor:
    """Without packing. A causal model needs no attention mask for these, since no real token sees the padding."""
    return pad_sequence(list(map(torch.tensor, sequences)), batch_first=True, padding_value=value).to(device)


def added_lengths(sequences: Sequence[tuple[int, ...]]) -> list[int]:
    """How many tokens each of these distinct sequences adds to their pack."""
    added = {own: len(own) - _common_length(previous, own) for previous, own in pairwise([(), *sorted(sequences)])}
    return [added[own] for own in sequences]


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    mismatches = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(mismatches, min(len(first), len(second)))


def _blocks(branches: list[_Branch], layer: nn.Module, heads_a_key: int, values: Tensor) -> list[_Block]:
    """A branch that is mostly new goes alone and needs no mask, where there is a causal kernel worth using."""
    has_kernel = not attends_by_products(layer, values)
    if not has_kernel:  # products hold all of a block's weights at once
        branches = [part for branch in branches for part in branch.parts()]
    blocks = []
    for alone, adjacent in groupby(branches, key=lambda branch: has_kernel and branch.is_mostly_new):
        runs = constrained_batches(adjacent, BLOCK_TOKENS, 1 if alone else None, lambda b: b.size, strict=False)
        for run in runs:
            keys = np.unique(np.concatenate([branch.path for branch in run]))
            mask = None if alone else _mask(run, keys).to(values).repeat(heads_a_key, 1)
            size, gapless = sum(branch.size for branch in run), bool(keys[-1] == len(keys) - 1)
            blocks.append(_Block(size, torch.as_tensor(keys, device=values.device), mask, gapless))
    return blocks


def _mask(run: Sequence[_Branch], keys: np.ndarray) -> Tensor:
    """A token sees the keys on its branch's path that do not stand after it."""
    visible = [np.isin(keys, branch.path) & (keys <= branch.path[-branch.size :, None]) for branch in run]
    return torch.where(torch.as_tensor(np.concatenate(visible)), 0.0, -torch.inf)

"""Many sequences as one row in which each shared prefix stands once, and the attention over it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import torch
from more_itertools import constrained_batches
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from rlprm.models import flex
from rlprm.models.attention import Attend, has_kernel, masked_attention, pattern_inputs

BLOCK_TOKENS = 128
"""Short branches attend together up to this many tokens, so no mask grows with the square of a group."""

FLEX_TOKENS = 2048
"""A shorter row has few blocks, and is not worth compiling a kernel for."""


@dataclass(frozen=True)
class _Branch:
    """The tokens that one sequence adds to the row."""

    path: np.ndarray
    """Where in the row each token of the sequence stands; its last `size` tokens are new and adjacent."""
    size: int

    @property
    def is_mostly_new(self) -> bool:
        return 2 * self.size >= len(self.path)

    def seen(self, window: int | None) -> np.ndarray:
        """The part of the path that any new token attends to."""
        return self.path[1 - self.size - window :] if window else self.path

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
        self._patterns: dict[int | None, Attend] = {}  # by sliding window, since layers differ in that alone

    def model_inputs(self) -> dict[str, Any]:
        return pattern_inputs(self.attend, self.tokens, self.positions)

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        if (window := options.get("sliding_window")) not in self._patterns:
            if value.requires_grad and len(self.tokens) >= FLEX_TOKENS and flex.suits(value, options):
                mask = flex.tree_mask(self.subtree_ends(), self.positions, window)
                self._patterns[window] = partial(flex.tree_attention, mask)
            else:
                is_fused, heads_a_key = has_kernel(layer, value, options), query.size(1) // key.size(1)
                blocks = _blocks(self._branches, is_fused, window, heads_a_key, value)
                self._patterns[window] = partial(_attend_in_blocks, blocks)
        return self._patterns[window](layer, query, key, value, **options)

    def subtree_ends(self) -> Tensor:
        """For each token, the place in the row after its last descendant."""
        ends = np.zeros(len(self.tokens), dtype=np.int64)
        for branch in self._branches:
            ends[branch.path] = branch.path[-1] + 1
        return torch.as_tensor(ends, device=self.tokens.device)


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


def _attend_in_blocks(
    blocks: list[_Block], layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> Tensor:
    outputs = []
    for block, own in zip(blocks, query.split([block.size for block in blocks], 2), strict=True):
        keys, values = block.gather(key), block.gather(value)
        if block.mask is None:  # causal kernels need a query for each key; the stand-ins' outputs are dropped
            own = nn.functional.pad(own, (0, 0, len(block.keys) - block.size, 0))
            outputs.append(sdpa_attention_forward(layer, own, keys, values, None, **options)[0][:, -block.size :])
        else:
            folded = own.reshape(1, key.size(1), -1, own.size(-1))
            attended = masked_attention(layer, folded, keys, values, block.mask, **options)
            outputs.append(attended.reshape(own.shape).transpose(1, 2))
    return torch.cat(outputs, dim=1)


def _blocks(
    branches: list[_Branch], is_fused: bool, window: int | None, heads_a_key: int, values: Tensor
) -> list[_Block]:
    """A branch that is mostly new goes alone and needs no mask, if a fused kernel runs it and it fits the window."""

    def is_causal(branch: _Branch) -> bool:
        return is_fused and len(branch.path) <= (window or len(branch.path))

    # The others are cut up, since products hold all of a block's weights at once, and a window hides most keys.
    branches = [part for branch in branches for part in ([branch] if is_causal(branch) else branch.parts())]
    blocks = []
    for alone, adjacent in groupby(branches, key=lambda branch: is_causal(branch) and branch.is_mostly_new):
        runs = constrained_batches(adjacent, BLOCK_TOKENS, 1 if alone else None, lambda b: b.size, strict=False)
        for run in runs:
            keys = np.unique(np.concatenate([branch.seen(window) for branch in run]))
            mask = None if alone else _mask(run, keys, window).to(values).repeat(heads_a_key, 1)
            size, gapless = sum(branch.size for branch in run), bool(keys[-1] == len(keys) - 1)
            blocks.append(_Block(size, torch.as_tensor(keys, device=values.device), mask, gapless))
    return blocks


def _mask(run: Sequence[_Branch], keys: np.ndarray, window: int | None) -> Tensor:
    """A token sees the keys on its branch's path that stand neither after it nor a window before it."""
    visible = []
    for branch in run:
        length = len(branch.path)
        distance = np.arange(length - branch.size, length)[:, None] - branch.path.searchsorted(keys)
        visible.append(np.isin(keys, branch.path) & (distance >= 0) & (distance < (window or length)))
    return torch.where(torch.as_tensor(np.concatenate(visible)), 0.0, -torch.inf)

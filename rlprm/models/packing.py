"""Many sequences as one row in which each shared prefix stands once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from rlprm.models.attention import layout_inputs

BLOCK_TOKENS = 128
"""Short branches attend together up to this many tokens, so no mask grows with the square of a group."""


@dataclass(frozen=True)
class _Branch:
    """The tokens that one sequence adds to the row."""

    path: np.ndarray
    """Where in the row each token of the sequence stands; its last `size` tokens are new and adjacent."""
    size: int

    @property
    def is_mostly_new(self) -> bool:
        return 2 * self.size >= len(self.path)


@dataclass(frozen=True)
class _Block:
    """Adjacent tokens of the row that attend in one call."""

    size: int
    keys: Tensor
    mask: Tensor | None
    """(1, 1, size, keys), or None when the keys are one whole sequence and plain causal attention serves."""


class Pack:
    """A prefix tree laid out depth first, and the block-sparse attention over it."""

    def __init__(self, sequences: Sequence[Sequence[int]], device: torch.device | str) -> None:
        paths: dict[int, np.ndarray] = {}
        branches: list[_Branch] = []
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
                branches.append(_Branch(path, size))
            tokens += sequence[shared:]
            positions += range(shared, len(sequence))
            paths[index], previous = path, sequence

        self.paths = [torch.as_tensor(paths[index], device=device) for index in range(len(sequences))]
        """For each sequence, where its tokens stand in the row."""
        self.tokens = torch.tensor(tokens, device=device)
        self.positions = torch.tensor(positions, device=device)
        self._blocks = [_block(run, device) for run in _runs(branches)]

    def model_inputs(self) -> dict[str, Any]:
        return layout_inputs(self, self.tokens, self.positions)

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        outputs = []
        for block, own in zip(self._blocks, query.split([block.size for block in self._blocks], 2), strict=True):
            keys, values = key.index_select(2, block.keys), value.index_select(2, block.keys)
            if block.mask is None:  # causal kernels need a query for each key; the stand-ins' outputs are dropped
                own = nn.functional.pad(own, (0, 0, len(block.keys) - block.size, 0))
                outputs.append(sdpa_attention_forward(layer, own, keys, values, None, **options)[0][:, -block.size :])
            else:
                outputs.append(_masked_attention(own, keys, values, block.mask, **options))
        return torch.cat(outputs, dim=1)


def _masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **options: Any) -> Tensor:
    """Query heads that share a key head are folded into its rows, since a masked kernel would repeat the keys."""
    _, heads, tokens, dim = query.shape
    output = nn.functional.scaled_dot_product_attention(
        query.reshape(1, key.size(1), -1, dim),
        key,
        value,
        attn_mask=mask.repeat(1, 1, heads // key.size(1), 1),
        dropout_p=options.get("dropout", 0.0),
        scale=options.get("scaling"),
    )
    return output.reshape(1, heads, tokens, dim).transpose(1, 2)


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    mismatches = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(mismatches, min(len(first), len(second)))


def _runs(branches: list[_Branch]) -> Iterator[list[_Branch]]:
    """Adjacent branches that fit a block together. One that is mostly new goes alone, where it needs no mask."""
    run: list[_Branch] = []
    for branch in branches:
        full = sum(member.size for member in run) + branch.size > BLOCK_TOKENS
        if run and (full or branch.is_mostly_new or run[0].is_mostly_new):
            yield run
            run = []
        run.append(branch)
    yield run


def _block(run: list[_Branch], device: torch.device | str) -> _Block:
    size = sum(branch.size for branch in run)
    keys = np.unique(np.concatenate([branch.path for branch in run]))
    if run[0].is_mostly_new:
        return _Block(size, torch.as_tensor(keys, device=device), None)
    # A token sees the keys on its branch's path that do not stand after it.
    visible = np.concatenate(
        [np.isin(keys, branch.path) & (keys <= branch.path[-branch.size :, None]) for branch in run]
    )
    return _Block(size, torch.as_tensor(keys, device=device), torch.as_tensor(visible, device=device)[None, None])

"""Decoding with a preallocated KV cache that holds each distinct token once."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlprm.models.attention import layout_inputs
from rlprm.models.packing import Pack


class TreeDecoder:
    """Grows a tree of continuations from each prompt, a token at a time.

    A tree keeps its keys and values on one shelf: the prompt's, then its branches' tokens in order of arrival. A
    *lane* is a growing tip with a mask over that shelf. So a fork copies a mask, and never keys or values.
    """

    def __init__(self, model: PreTrainedModel, prompts: Sequence[Sequence[int]], room: int) -> None:
        """`room` is the most tokens that any one tree will grow, over all its branches."""
        self._model = model
        self._device = model.device
        self._lengths = torch.tensor([len(prompt) for prompt in prompts], device=self._device)
        self._filled = max(len(prompt) for prompt in prompts)
        self._capacity = self._filled + room
        self._shelves: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # (trees, kv heads, capacity, dim) each
        self._pack: Pack | None = Pack(prompts, self._device)
        # One entry a lane.
        self._trees = list(range(len(prompts)))
        self._positions = self._lengths - 1
        self._visible = torch.arange(self._capacity, device=self._device) < self._lengths[:, None]

    def start(self) -> Tensor:
        """Read the prompts, which become the first lanes. Returns next-token logits, (lanes, vocabulary)."""
        pack = self._pack
        assert pack is not None, "the prompts have been read already"
        ends = torch.stack([path[-1] for path in pack.paths])
        logits = self._model(**layout_inputs(self, pack.tokens, pack.positions), logits_to_keep=ends).logits[0]
        self._pack = None
        return logits

    def advance(self, parents: list[int], tokens: list[int]) -> Tensor:
        """Make the lanes anew, each an old lane followed by a token; unnamed old lanes end. Returns their logits."""
        self._trees = [self._trees[parent] for parent in parents]
        self._positions = self._positions[parents] + 1
        self._visible = self._visible[parents]

        # Lanes are seated in a grid of (trees, width), so that a tree's lanes read its shelf in one product.
        taken: Counter[int] = Counter()
        seats = []
        for tree in self._trees:
            seats.append(taken[tree])
            taken[tree] += 1
        self._width = max(taken.values())
        self._tree, self._seat = torch.tensor([self._trees, seats], device=self._device)
        self._slot = self._filled + self._seat
        self._filled += self._width
        self._visible[torch.arange(len(parents), device=self._device), self._slot] = True
        self._mask: Tensor | None = None

        inputs = layout_inputs(self, torch.tensor(tokens, device=self._device), self._positions)
        return self._model(**inputs).logits[0]

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        if self._pack is not None:
            self._shelves[layer] = self._shelve(key, self._pack), self._shelve(value, self._pack)
            return self._pack.attend(layer, query, key, value, **options)

        keys, values = self._shelves[layer]
        keys[self._tree, :, self._slot] = key[0].transpose(0, 1)
        values[self._tree, :, self._slot] = value[0].transpose(0, 1)

        # Query heads that share a key head are folded in with the lanes, so no key is repeated.
        trees, kv_heads, _, dim = keys.shape
        _, heads, lanes, _ = query.shape
        grid = query.new_zeros(trees, kv_heads, self._width, heads // kv_heads, dim)
        grid[self._tree, :, self._seat] = query[0].transpose(0, 1).view(lanes, kv_heads, -1, dim)
        if self._mask is None:
            self._mask = self._grid_mask(heads // kv_heads, query.dtype)
        output = nn.functional.scaled_dot_product_attention(
            grid.flatten(2, 3),
            keys[:, :, : self._filled],
            values[:, :, : self._filled],
            attn_mask=self._mask,
            scale=options.get("scaling"),
        )
        return output.unflatten(2, (self._width, -1))[self._tree, :, self._seat].reshape(1, lanes, heads, dim)

    def _shelve(self, states: Tensor, pack: Pack) -> Tensor:
        _, heads, _, dim = states.shape
        shelf = states.new_zeros(len(pack.paths), heads, self._capacity, dim)
        for tree, path in enumerate(pack.paths):
            shelf[tree, :, : len(path)] = states[0, :, path]
        return shelf

    def _grid_mask(self, heads_per_key: int, dtype: torch.dtype) -> Tensor:
        """Additive, (trees, 1, width * heads_per_key, filled). Empty seats see everything, which keeps them finite."""
        mask = torch.zeros(len(self._lengths), self._width, self._filled, dtype=dtype, device=self._device)
        mask[self._tree, self._seat] = torch.where(self._visible[:, : self._filled], 0.0, -torch.inf).to(dtype)
        return mask.repeat_interleave(heads_per_key, dim=1)[:, None]

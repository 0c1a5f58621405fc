"""Attention over a packed prefix tree in one FlexAttention kernel, on a GPU."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from rlprm.models.graphs import is_wanted

TILE = 128


def suits(value: Tensor, options: dict[str, Any]) -> bool:
    """The kernel has no dropout, and is slow in float32."""
    fits = value.element_size() == 2 and value.size(-1) >= 16 and not options.get("dropout")
    return value.is_cuda and fits and is_wanted()


def tree_mask(ends: Tensor, positions: Tensor, window: int | None) -> BlockMask:
    """In a depth-first row, a token is seen by those from itself up to the end of its subtree, which `ends` gives.

    The tiles are sorted by their tokens' extremes, so nothing of (tokens, tokens) is made.
    """
    tokens = len(ends)
    ends, positions = (nn.functional.pad(each.int(), (0, -tokens % TILE)) for each in (ends, positions))
    starts = torch.arange(0, tokens, TILE, device=ends.device)
    earliest, latest = ends.view(-1, TILE).aminmax(dim=1)
    some = (starts <= starts[:, None]) & (starts[:, None] < latest)  # (query tiles, key tiles)
    whole = (starts < starts[:, None]) & (starts[:, None] + TILE <= earliest)
    if window:
        lowest, highest = positions.view(-1, TILE).aminmax(dim=1)
        some &= lowest[:, None] - highest < window
        whole &= highest[:, None] - lowest < window
    reach = torch.full_like(positions, torch.iinfo(torch.int32).max) if window is None else positions + window

    def sees(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key]) & (positions[query] < reach[key])

    tiles = (*_listed(some & ~whole), *_listed(whole))
    return BlockMask.from_kv_blocks(*tiles, BLOCK_SIZE=TILE, mask_mod=sees, seq_lengths=(tokens, tokens))


def tree_attention(
    mask: BlockMask, _layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> Tensor:
    cap = options.get("softcap")
    capped = (lambda score, _batch, _head, _query, _key: (score / cap).tanh() * cap) if cap else None
    return _kernel()(query, key, value, capped, mask, options.get("scaling"), enable_gqa=True).transpose(1, 2)


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """For each tile of queries, how many tiles of keys it reads, and those first in a list of all."""
    return tiles.sum(1).int()[None, None], tiles.int().argsort(dim=1, descending=True, stable=True).int()[None, None]


@cache
def _kernel() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True)

"""Decoding with a KV cache that holds each distinct token once."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from typing import Any

import numpy as np
import torch
from more_itertools import map_reduce
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlprm.models.attention import Attend, logit_scaling, masked_attention, pattern_inputs, without_logit_scaling
from rlprm.models.graphs import Replay, can_record, to_device
from rlprm.models.linears import replacing_forward
from rlprm.models.packing import Pack

PASS_TOKENS = 1024
"""Tokens that were not sampled, such as a tool's output, are read this many at a time, which bounds their mask."""

_SPARE_ONE_IN = 12
_LEAST_IN_USE = 0.7  # of the rows that attention reads; below it, moving rows costs less than reading idle ones
_ALIGNMENT = 8  # a GPU's kernel would pad a copy of any other mask, in every layer

Prefix = tuple[int, ...]
KVCache = dict[nn.Module, tuple[Tensor, Tensor]]
"""Each attention layer's keys and values, both (trees, kv heads, capacity, dim)."""


@dataclass(eq=False, slots=True)
class _Node:
    """A token in the cache. One without a parent is a prompt's last, and stands for the whole prompt."""

    token: int
    tree: int
    slot: int
    position: int
    parent: "_Node | None" = None
    hidden: Any = None
    """What the head reads here, kept so that a fork need not compute its trunk's last token again."""


class TreeDecoder:
    """Grows a tree of continuations from each prompt.

    A tree keeps its keys and values in one row of the cache: the prompt's, then its branches' in order of arrival. A
    *lane* is a growing tip with a mask over that row. So a fork copies a mask, and never keys or values.
    """

    def __init__(self, model: PreTrainedModel, prompts: Sequence[Prefix], head: nn.Module | None = None) -> None:
        """`head` is the model's last layer, if that is not a language model's."""
        self._model, self._head, self._device = model, head or model.get_output_embeddings(), model.device
        self._scale = nn.Identity() if head else logit_scaling(model.config)
        self._filled = [len(prompt) for prompt in prompts]
        self._prompt_lengths = sorted(set(self._filled), reverse=True)
        self._capacity = max(self._filled)
        self._children: dict[tuple[_Node, int], _Node] = {}
        self._cache: KVCache = {}
        self._row_of = list(range(len(prompts)))  # each tree's, in the cache
        self._lanes: list[_Node] = []
        self._visible = torch.empty(0)  # (lanes, capacity)
        self._positions = torch.arange(self._capacity, device=self._device).repeat(len(prompts), 1)  # of each slot
        self._recording: _Recording | None = None

        pack = Pack(prompts, self._device)
        ends = torch.stack([path[-1] for path in pack.paths])
        hidden = _hidden_states(model, self._head, partial(self._prefill, pack), pack.tokens, pack.positions)[ends]
        self._roots = {
            prompt: _Node(prompt[-1], tree, len(prompt) - 1, len(prompt) - 1, hidden=hidden[tree])
            for tree, prompt in enumerate(prompts)
        }

    def continues(self, prefix: Prefix) -> bool:
        """Whether the prefix starts with one of the prompts."""
        return self._root(prefix) is not None

    def uncached(self, prefixes: Sequence[Prefix]) -> list[int]:
        """How many tokens `seek` would compute for each prefix, less those that an earlier one needs too."""
        counts, pending = [], dict[tuple[Any, int], Any]()
        for prefix in prefixes:
            node: Any = self._root(prefix)
            before = len(pending)
            for token in prefix[node.position + 1 :]:
                node = self._children.get((node, token)) or pending.setdefault((node, token), object())
            counts.append(len(pending) - before)
        return counts

    def seek(self, prefixes: Sequence[Prefix]) -> Tensor:
        """Make a lane for each prefix. Returns logits, (lanes, vocabulary)."""
        known = len(self._children)
        self._lanes = [self._tip(prefix) for prefix in prefixes]
        self._recording = None
        self._make_room()
        for nodes in _passes(list(self._children.values())[known:]):
            self._compute(nodes, self._visibility(nodes))
        self._visible = self._visibility(self._lanes)
        return self._logits()

    def expect(self, lanes: list[int], steps: int) -> None:
        """On a GPU, record the next `steps` advances as one CUDA graph. A lane is named once for each split to come."""
        self._recording = None
        if can_record(self._model):
            tips = Counter(self._lanes[lane].tree for lane in lanes)
            rows = [self._row_of[tree] for tree in tips]
            self._grow(max(self._filled[tree] + steps * count for tree, count in tips.items()))
            grid = _Grid(slice(min(rows), max(rows) + 1), max(tips.values()))
            forward = partial(_cached_pass, self._model, self._head, self._cache, self._positions, grid)
            self._recording = _Recording(Replay(forward), len(lanes))

    def advance(self, parents: list[int], tokens: list[int]) -> Tensor:
        """Make the lanes anew, each an old lane followed by a token; unnamed old lanes end. Returns their logits."""
        self._lanes = [self._child(self._lanes[lane], token) for lane, token in zip(parents, tokens, strict=True)]
        self._make_room()
        if not self._recording:
            self._close_up({lane.tree for lane in self._lanes})
        rows, slots = to_device([parents, [lane.slot for lane in self._lanes]], self._device)
        self._visible = nn.functional.pad(self._visible[rows], (0, self._capacity - self._visible.size(1)))
        self._visible.scatter_(1, slots[:, None], True)
        if new := [row for row, lane in enumerate(self._lanes) if lane.hidden is None]:
            self._compute([self._lanes[row] for row in new], self._visible[to_device(new, self._device)])
        return self._logits()

    def _prefill(self, pack: Pack, layer: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Attends over the packed prompts, and caches each one's keys and values."""
        shape = len(pack.paths), key.size(1), self._capacity, key.size(3)
        keys, values = self._cache[layer] = key.new_zeros(shape), value.new_zeros(shape)
        for tree, path in enumerate(pack.paths):
            keys[tree, :, : len(path)], values[tree, :, : len(path)] = key[0, :, path], value[0, :, path]
        return pack.attend(layer, query, key, value, **options)

    def _root(self, prefix: Prefix) -> _Node | None:
        return next(filter(None, (self._roots.get(prefix[:length]) for length in self._prompt_lengths)), None)

    def _tip(self, prefix: Prefix) -> _Node:
        node = self._root(prefix)
        assert node is not None, "the prefix continues none of the prompts"
        for token in prefix[node.position + 1 :]:
            node = self._child(node, token)
        return node

    def _child(self, parent: _Node, token: int) -> _Node:
        if (parent, token) not in self._children:
            tree = parent.tree
            self._children[parent, token] = _Node(token, tree, self._filled[tree], parent.position + 1, parent)
            self._filled[tree] += 1
        return self._children[parent, token]

    def _make_room(self) -> None:
        """The cache grows in small jumps, because attention reads it whole: a CPU would copy a slice at every token."""
        if (filled := max(self._filled)) > self._capacity:
            self._grow(filled + max(filled // _SPARE_ONE_IN, _SPARE_ONE_IN))

    def _grow(self, capacity: int) -> None:
        if capacity <= self._capacity:
            return
        growth = capacity - self._capacity + -capacity % _ALIGNMENT
        self._capacity, self._recording = self._capacity + growth, None
        self._positions = nn.functional.pad(self._positions, (0, growth))
        for layer, (keys, values) in self._cache.items():
            padding = (0, 0, 0, growth)
            self._cache[layer] = nn.functional.pad(keys, padding), nn.functional.pad(values, padding)

    def _close_up(self, growing: set[int]) -> None:
        """Attention reads one span of rows, so trees that still grow change places with those that have ended."""
        rows = {self._row_of[tree] for tree in growing}
        if len(rows) >= _LEAST_IN_USE * (max(rows) + 1 - min(rows)):
            return
        first = set(range(len(rows)))
        moves = dict(zip([*(rows - first), *(first - rows)], [*(first - rows), *(rows - first)], strict=True))
        sources, targets = to_device([list(moves), list(moves.values())], self._device)
        for states in chain([self._positions], *self._cache.values()):
            states.index_copy_(0, targets, states.index_select(0, sources))
        self._row_of = [moves.get(row, row) for row in self._row_of]

    def _visibility(self, nodes: Sequence[_Node]) -> Tensor:
        """(nodes, capacity): the slots of each node's path."""
        visible = np.zeros((len(nodes), self._capacity), dtype=bool)
        rows: dict[_Node, int] = {}
        for row, tip in enumerate(nodes):
            node = tip
            while node.parent is not None and node not in rows:
                visible[row, node.slot], node = True, node.parent
            if node in rows:
                visible[row] |= visible[rows[node]]
            else:
                visible[row, : node.slot + 1] = True
            rows[tip] = row
        return torch.as_tensor(visible, device=self._device)

    def _compute(self, nodes: Sequence[_Node], visible: Tensor) -> None:
        columns: defaultdict[int, Iterator[int]] = defaultdict(count)
        rows = [self._row_of[node.tree] for node in nodes]
        cells = [(n.token, n.position, row, next(columns[row]), n.slot) for n, row in zip(nodes, rows, strict=True)]
        places = to_device(cells, self._device)
        if self._recording:
            hidden = self._recording.run(places, visible)
        else:
            grid = _Grid(slice(min(columns), max(columns) + 1), max(map(next, columns.values())))
            hidden = _cached_pass(self._model, self._head, self._cache, self._positions, grid, places, visible)
        for node, own in zip(nodes, hidden, strict=True):
            node.hidden = own

    def _logits(self) -> Tensor:
        return self._scale(self._head(torch.stack([lane.hidden for lane in self._lanes])))


def _hidden_states(
    model: PreTrainedModel, head: nn.Module, attend: Attend, tokens: Tensor, positions: Tensor
) -> Tensor:
    with replacing_forward(head, lambda hidden: hidden), without_logit_scaling(model.config):
        return model(**pattern_inputs(attend, tokens, positions)).logits[0]


def _passes(nodes: Sequence[_Node]) -> Iterator[list[_Node]]:
    """Parents before children, and a like share of each tree, so that little of the grid is padding."""
    trees = map_reduce(nodes, lambda node: node.tree)
    share = max(PASS_TOKENS // max(len(trees), 1), 1)
    for start in range(0, max(map(len, trees.values()), default=0), share):
        yield [node for own in trees.values() for node in own[start : start + share]]


@dataclass(frozen=True)
class _Grid:
    """New tokens are laid out as (trees, width), so that those of a tree read its cache in one product."""

    trees: slice
    width: int


@dataclass(frozen=True)
class _Recording:
    """A graph has a fixed number of rows. Spare ones repeat the last token, and so write what it writes."""

    replay: Replay
    rows: int

    def run(self, places: Tensor, visible: Tensor) -> Tensor:
        padded = torch.arange(self.rows, device=places.device).clamp_(max=len(places) - 1)
        return self.replay(places[padded], visible[padded])[: len(places)]


def _cached_pass(
    model: PreTrainedModel,
    head: nn.Module,
    cache: KVCache,
    slot_positions: Tensor,
    grid: _Grid,
    places: Tensor,
    visible: Tensor,
) -> Tensor:
    """New tokens' hidden states, with no wait for the host. A place is a token, position, tree, column and slot."""
    tokens, positions, tree, column, slot = places.T.contiguous()
    slot_positions[tree, slot] = positions
    row, masks = tree - grid.trees.start, {}

    def grid_mask(window: int | None, heads_per_key: int, keys: Tensor) -> Tensor:
        """Additive, (trees, 1, width * heads_per_key, capacity). Empty cells see everything, and so stay finite."""
        seen = visible & (positions[:, None] - slot_positions[tree] < window) if window else visible
        mask = keys.new_zeros(len(keys), grid.width, visible.size(1))
        mask[row, column] = torch.zeros_like(seen, dtype=keys.dtype).masked_fill_(~seen, -torch.inf)
        return mask[:, :, None].expand(-1, -1, heads_per_key, -1).flatten(1, 2)[:, None].contiguous()

    def attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        keys, values = (states[grid.trees] for states in cache[layer])
        keys[row, :, slot] = key[0].transpose(0, 1)
        values[row, :, slot] = value[0].transpose(0, 1)

        # Query heads that share a key head are folded in with the columns, so no key is repeated.
        trees, kv_heads, _, dim = keys.shape
        _, heads, new, _ = query.shape
        queries = query.new_zeros(trees, kv_heads, grid.width, heads // kv_heads, dim)
        queries[row, :, column] = query[0].transpose(0, 1).view(new, kv_heads, -1, dim)
        if (window := options.get("sliding_window")) not in masks:
            masks[window] = grid_mask(window, heads // kv_heads, keys)
        output = masked_attention(layer, queries.flatten(2, 3), keys, values, masks[window], **options)
        return output.unflatten(2, (grid.width, -1))[row, :, column].reshape(1, new, heads, dim)

    return _hidden_states(model, head, attend, tokens, positions)

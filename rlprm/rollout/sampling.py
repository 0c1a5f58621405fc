"""Choosing next tokens so that a rollout depends on its own seed alone, not on what it is batched with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

_BLOCK = 256

Finish = Literal["end", "stop", "length"]
"""Whether sampling met an end token, the stop condition or the limit."""


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    end_tokens: tuple[int, ...]
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = 0
    min_p: float | None = None
    stop: Callable[[Sequence[int]], bool] | None = None
    """Whether a continuation with these tokens so far is to stop, as it does at the end of a tool call."""
    stop_texts: tuple[str, ...] = ()
    """Texts after which `stop` is true. They spare work for a backend that cannot call it while it samples."""

    def finish_after(self, ids: Sequence[int]) -> Finish:
        """It is "length" unless something other than the limit ends it here."""
        return "end" if ids[-1] in self.end_tokens else "stop" if self.stop and self.stop(ids) else "length"


@dataclass(frozen=True)
class Request:
    prefix: tuple[int, ...]
    seed: tuple[int, ...] = (0,)
    spent: int = 0
    """How many of `max_tokens` the prefix has used up."""


@dataclass
class Continuation:
    ids: list[int] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    """One a token; zeros when greedy."""
    finish: Finish = "length"
    logprobs: list[float] = field(default_factory=list)
    """One a token, from a sampler whose arithmetic may differ from the trainer's; otherwise none."""


class Sampler:
    """Builds the continuations of a batch of requests from their logits, one position at a time."""

    def __init__(self, requests: Sequence[Request], sampling: Sampling) -> None:
        self.continuations = [Continuation() for _ in requests]
        self.open = list(range(len(requests)))
        """The requests that need another token."""
        self._sampling = sampling
        self._draws = np.stack([np.random.default_rng(r.seed).random((sampling.max_tokens, 2)) for r in requests])
        self._limits = [sampling.max_tokens - request.spent for request in requests]
        self._position = 0
        self._filters = LogitsProcessorList()
        if sampling.top_k:
            self._filters.append(TopKLogitsWarper(sampling.top_k))
        if sampling.top_p < 1:
            self._filters.append(TopPLogitsWarper(sampling.top_p))
        if sampling.min_p:
            self._filters.append(MinPLogitsWarper(sampling.min_p))

    def choose(self, logits: Tensor, rows: list[int]) -> None:
        """Give each open request a token, from the row of `logits` (rows, vocabulary) that `rows` names for it."""
        if self._sampling.temperature == 0:
            tokens, entropies = logits.argmax(-1)[rows].tolist(), [0.0] * len(rows)
        else:
            tokens, entropies = self._draw(logits.float() / self._sampling.temperature, rows)
        for request, token, entropy in zip(self.open, tokens, entropies, strict=True):
            continuation = self.continuations[request]
            continuation.ids.append(token)
            continuation.entropies.append(entropy)
            continuation.finish = self._sampling.finish_after(continuation.ids)
        self._position += 1
        self.open = [
            request
            for request in self.open
            if self.continuations[request].finish == "length" and self._position < self._limits[request]
        ]

    def _draw(self, logits: Tensor, rows: list[int]) -> tuple[list[int], list[float]]:
        logprobs = logits.log_softmax(-1)
        probabilities = logprobs.exp()
        entropies = -logprobs.mul_(probabilities).nansum(-1)
        if self._filters:
            probabilities = self._filters(None, logits).softmax(-1)
        # A block of the vocabulary is drawn, then a token in it: far cheaper than a running sum over all of it.
        if spare := -probabilities.size(1) % _BLOCK:
            probabilities = torch.nn.functional.pad(probabilities, (0, spare))
        blocks = probabilities.unflatten(1, (-1, _BLOCK))
        draws = torch.as_tensor(self._draws[self.open, self._position], device=logits.device)
        block = _pick(blocks.sum(-1)[rows], draws[:, 0])
        tokens = block * _BLOCK + _pick(blocks[rows, block], draws[:, 1])
        return tokens.tolist(), entropies[rows].tolist()


def _pick(weights: Tensor, draws: Tensor) -> Tensor:
    """An index for each row, in proportion to its weights, from a uniform draw in [0, 1)."""
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    if not cumulative[:, -1].isfinite().all():
        raise FloatingPointError("The policy's logits are not finite. Lower the learning rate, or avoid float16.")
    return torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True)[:, 0]

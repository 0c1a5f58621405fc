"""The interface of sampling backends, and local sampling. A rollout depends on its own seed, not on its batch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import count, takewhile
from math import isfinite
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    MinPLogitsWarper,
    PreTrainedModel,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from rlprm.models.attention import share_if_possible, shares_prefixes
from rlprm.models.cache import TreeDecoder
from rlprm.models.cpu import keep_quantised_layout
from rlprm.models.graphs import to_device
from rlprm.models.linears import fast_inference
from rlprm.models.loading import evaluating

_BLOCK = 256
GRAPH_STEPS = 256
"""A CUDA graph serves this many tokens. Its cache is made beforehand, and rollouts that end keep their rows."""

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
class Detour:
    """A continuation that must start with the tokens of `lead`, and then take none of those in `avoid`."""

    lead: tuple[int, ...]
    avoid: tuple[int, ...]


@dataclass(frozen=True)
class Request:
    prefix: tuple[int, ...]
    seed: tuple[int, ...] = (0,)
    spent: int = 0
    """How many of `max_tokens` the prefix has used up."""
    detour: Detour | None = None
    """Only local sampling can follow one."""


@dataclass
class Continuation:
    ids: list[int] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    """One a token; zeros when greedy."""
    finish: Finish = "length"
    logprobs: list[float] = field(default_factory=list)
    """One a token, from a sampler whose arithmetic may differ from the trainer's; otherwise none."""
    probabilities: list[float] = field(default_factory=list)
    """One a token, from local sampling: its probability, leaving any detour aside."""

    @property
    def without_end(self) -> list[int]:
        return self.ids[:-1] if self.finish == "end" else self.ids

    def take(self, tokens: Iterable[int], sampling: Sampling) -> None:
        """Add tokens, up to the first that finishes it."""
        for token in tokens:
            self.ids.append(token)
            self.finish = sampling.finish_after(self.ids)
            if self.finish != "length":
                break


class Backend(Protocol):
    def extend(self, requests: Sequence[Request], sampling: Sampling) -> list[Continuation]:
        """One continuation for each request, in order."""


class Sampler:
    """Builds the continuations of a batch of requests from their logits, one position at a time."""

    def __init__(self, requests: Sequence[Request], sampling: Sampling) -> None:
        self.continuations = [Continuation() for _ in requests]
        self.open = list(range(len(requests)))
        """The requests that need another token."""
        self._sampling = sampling
        self._draws = np.stack([np.random.default_rng(r.seed).random((sampling.max_tokens, 2)) for r in requests])
        self._limits = [sampling.max_tokens - request.spent for request in requests]
        self._detours = [request.detour for request in requests]
        self._position = 0
        self._filters = LogitsProcessorList()
        if sampling.top_k:
            self._filters.append(TopKLogitsWarper(sampling.top_k))
        if sampling.top_p < 1:
            self._filters.append(TopPLogitsWarper(sampling.top_p))
        if sampling.min_p:
            self._filters.append(MinPLogitsWarper(sampling.min_p))

    @property
    def tokens_left(self) -> int:
        """The most that any open request can still take."""
        return max(self._limits[request] for request in self.open) - self._position

    def choose(self, logits: Tensor, rows: list[int]) -> None:
        """Give each open request a token, from the row of `logits` (rows, vocabulary) that `rows` names for it."""
        if self._sampling.temperature == 0:
            best = logits.argmax(-1).tolist()
            drawn = [(best[row], 0.0, 1.0) for row in rows]
        else:
            drawn = self._draw(logits.float() / self._sampling.temperature, rows)
        for request, (token, entropy, probability) in zip(self.open, drawn, strict=True):
            self.continuations[request].take([token], self._sampling)
            self.continuations[request].entropies.append(entropy)
            self.continuations[request].probabilities.append(probability)
        self._position += 1
        self.open = [
            request
            for request in self.open
            if self.continuations[request].finish == "length" and self._position < self._limits[request]
        ]

    def _draw(self, logits: Tensor, rows: list[int]) -> list[tuple[int, float, float]]:
        """For each open request: a token, the entropy of the choice, and the token's probability."""
        logprobs, probabilities = logits.log_softmax(-1), logits.softmax(-1)
        entropies = -logprobs.mul_(probabilities).nansum(-1)
        if self._filters:
            probabilities = self._filters(None, logits).softmax(-1)
        # A block of the vocabulary is drawn, then a token in it: far cheaper than a running sum over all of it.
        if spare := -probabilities.size(1) % _BLOCK:
            probabilities = torch.nn.functional.pad(probabilities, (0, spare))
        weights, places = self._with_detours(probabilities, rows)
        blocks = weights.unflatten(1, (-1, _BLOCK))
        row, place = to_device([rows, places], logits.device)
        draws = to_device(self._draws[self.open, self._position], logits.device, torch.float64)
        block = _pick(blocks.sum(-1)[place], draws[:, 0])
        tokens = block * _BLOCK + _pick(blocks[place, block], draws[:, 1])
        # The host waits for the device here, and nowhere else in a step.
        drawn = torch.stack([tokens.double(), entropies[row].double(), probabilities[row, tokens].double()], 1).tolist()
        if not all(isfinite(probability) for *_, probability in drawn):
            raise FloatingPointError("The policy's logits are not finite. Lower the learning rate, or avoid float16.")
        return [(int(token), entropy, probability) for token, entropy, probability in drawn]

    def _with_detours(self, probabilities: Tensor, rows: list[int]) -> tuple[Tensor, list[int]]:
        """The weights to draw from, and each open request's row in them. A request on a detour needs its own."""
        detours = {n: d for n, r in enumerate(self.open) if (d := self._detours[r]) and self._position <= len(d.lead)}
        if not detours:
            return probabilities, rows
        weights = probabilities[rows]
        for place, detour in detours.items():
            if self._position < len(detour.lead):
                weights[place].zero_()[detour.lead[self._position]] = 1
            else:
                weights[place, 0] += 1e-30  # rounding may have moved the last untried token past a filter
                weights[place, list(detour.avoid)] = 0
        return weights, list(range(len(rows)))


def _pick(weights: Tensor, draws: Tensor) -> Tensor:
    """An index for each row, in proportion to its weights, from a uniform draw in [0, 1)."""
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    picked = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True)[:, 0]
    return picked.clamp_(max=weights.size(1) - 1)  # in range even if the weights are not finite


class SharedBackend:
    """Computes each distinct prefix once: requests share a row until they differ, and lose it when they end.

    The cache lasts while requests continue the same prompts, so forks and later turns start where their trunks stood.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self._decoder: TreeDecoder | None = None

    @torch.inference_mode()
    def extend(self, requests: Sequence[Request], sampling: Sampling) -> list[Continuation]:
        sampler = Sampler(requests, sampling)
        starts = list(dict.fromkeys(request.prefix for request in requests))
        lanes_at_start = {prefix: lane for lane, prefix in enumerate(starts)}
        lane_of = [lanes_at_start[request.prefix] for request in requests]
        decoder = self._decoder_for(starts)
        sampler.choose(decoder.seek(starts), lane_of)
        for step in takewhile(lambda _: sampler.open, count()):
            if step % GRAPH_STEPS == 0:
                decoder.expect([lane_of[index] for index in sampler.open], min(sampler.tokens_left, GRAPH_STEPS))
            lanes: dict[tuple[int, int], int] = {}  # (old lane, token) to new lane
            for index in sampler.open:
                move = lane_of[index], sampler.continuations[index].ids[-1]
                lane_of[index] = lanes.setdefault(move, len(lanes))
            logits = decoder.advance([parent for parent, _ in lanes], [token for _, token in lanes])
            sampler.choose(logits, [lane_of[index] for index in sampler.open])
        return sampler.continuations

    @torch.inference_mode()
    def peek(self, prefixes: Sequence[tuple[int, ...]]) -> Tensor:
        """The logits of the token after each prefix, (prefixes, vocabulary)."""
        return self._decoder_for(list(dict.fromkeys(prefixes))).seek(prefixes)

    def forget(self) -> None:
        self._decoder = None

    def _decoder_for(self, prefixes: Sequence[tuple[int, ...]]) -> TreeDecoder:
        if self._decoder is None or not all(map(self._decoder.continues, prefixes)):
            self._decoder = None  # frees the old cache first
            self._decoder = TreeDecoder(self.model, prefixes)
        return self._decoder


@dataclass
class GenerateBackend:
    """Works for any model: `generate` runs it, a row to a request, and is made to take the sampler's tokens."""

    model: PreTrainedModel

    def extend(self, requests: Sequence[Request], sampling: Sampling) -> list[Continuation]:
        sampler = Sampler(requests, sampling)

        def force_choice(_: Tensor, logits: Tensor) -> Tensor:
            if sampler.open:
                sampler.choose(logits, sampler.open)
            chosen = torch.tensor([[c.ids[-1]] for c in sampler.continuations], device=logits.device)
            return torch.full_like(logits, -torch.inf).scatter(1, chosen, 0.0)

        def all_done(ids: Tensor, _: Tensor) -> Tensor:
            return torch.full((len(ids),), not sampler.open, device=ids.device)

        width = max(len(request.prefix) for request in requests)
        ids = torch.tensor([(0,) * (width - len(r.prefix)) + r.prefix for r in requests], device=self.model.device)
        mask = ids.new_tensor([[0] * (width - len(r.prefix)) + [1] * len(r.prefix) for r in requests])
        config = GenerationConfig(
            max_new_tokens=sampling.max_tokens - min(request.spent for request in requests),
            eos_token_id=list(sampling.end_tokens),
            pad_token_id=0,
            do_sample=False,
            repetition_penalty=1.0,  # or the model's own default would apply
            disable_compile=True,
        )
        # Ranks finish at different times; the weights are gathered beforehand, so none need wait for another.
        self.model.generate(
            input_ids=ids,
            attention_mask=mask,
            generation_config=config,
            logits_processor=[force_choice],
            stopping_criteria=[all_done],
            synced_gpus=False,
        )
        return sampler.continuations

    @torch.inference_mode()
    def peek(self, prefixes: Sequence[tuple[int, ...]]) -> Tensor:
        rows = (torch.tensor([prefix], device=self.model.device) for prefix in prefixes)
        return torch.stack([self.model(input_ids=row).logits[0, -1] for row in rows])


LocalBackend = SharedBackend | GenerateBackend


@contextmanager
def local_backend(model: PreTrainedModel) -> Iterator[LocalBackend]:
    """A backend for the model's present weights, which must not change inside the block."""
    keep_quantised_layout(model)
    with evaluating(model), torch.no_grad(), fast_inference(model):
        yield SharedBackend(model) if shares_prefixes(model) else GenerateBackend(model)


def frozen_backend(model: PreTrainedModel) -> LocalBackend:
    """A backend for a model whose weights never change."""
    model.rlprm_tuning = ExitStack()  # never closed, and alive as long as the model
    model.rlprm_tuning.enter_context(fast_inference(model.eval()))
    return SharedBackend(model) if share_if_possible(model) else GenerateBackend(model)

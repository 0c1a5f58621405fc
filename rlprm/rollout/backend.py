"""Sampling from a model in this process."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Protocol

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from rlprm.models.attention import BACKEND, share_if_possible
from rlprm.models.cache import TreeDecoder
from rlprm.models.cpu import packed_linears
from rlprm.models.patching import evaluating
from rlprm.rollout.sampling import Continuation, Request, Sampler, Sampling


class Backend(Protocol):
    def extend(self, requests: Sequence[Request], sampling: Sampling) -> list[Continuation]:
        """One continuation for each request, in order."""


class LocalBackend(Backend, Protocol):
    def peek(self, prefixes: Sequence[tuple[int, ...]]) -> Tensor:
        """The logits of the token after each prefix, (prefixes, vocabulary)."""


@contextmanager
def local_backend(model: PreTrainedModel) -> Iterator[LocalBackend]:
    """A backend for the model's present weights, which must not change inside the block."""
    with evaluating(model), torch.no_grad(), packed_linears(model):
        yield _backend_for(model)


def frozen_backend(model: PreTrainedModel) -> LocalBackend:
    """A backend for a model whose weights never change."""
    share_if_possible(model)
    model.rlprm_tuning = ExitStack()  # never closed, and alive as long as the model
    model.rlprm_tuning.enter_context(packed_linears(model.eval()))
    return _backend_for(model)


def _backend_for(model: PreTrainedModel) -> LocalBackend:
    return SharedBackend(model) if model.config._attn_implementation == BACKEND else GenerateBackend(model)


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
        while sampler.open:
            lanes: dict[tuple[int, int], int] = {}  # (old lane, token) to new lane
            for index in sampler.open:
                move = lane_of[index], sampler.continuations[index].ids[-1]
                lane_of[index] = lanes.setdefault(move, len(lanes))
            logits = decoder.advance([parent for parent, _ in lanes], [token for _, token in lanes])
            sampler.choose(logits, [lane_of[index] for index in sampler.open])
        return sampler.continuations

    @torch.inference_mode()
    def peek(self, prefixes: Sequence[tuple[int, ...]]) -> Tensor:
        return self._decoder_for(list(dict.fromkeys(prefixes))).seek(prefixes)

    def forget(self) -> None:
        self._decoder = None

    def _decoder_for(self, prefixes: Sequence[tuple[int, ...]]) -> TreeDecoder:
        if self._decoder is None or not all(map(self._decoder.continues, prefixes)):
            self._decoder = None  # frees the old cache first
            self._decoder = TreeDecoder(self.model, prefixes)
        return self._decoder


class GenerateBackend:
    """Works for any model: `generate` runs it, a row to a request, and is made to take the sampler's tokens."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model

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

"""Sampling with vLLM, through TRL's integration. It has run only against a stand-in."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import nan
from typing import Any

from accelerate.utils import gather_object

from rlprm.rollout.sampling import Continuation, Request, Sampling

_MOST_STOP_TEXTS = 4  # a server's default limit


@contextmanager
def vllm_backend(generation: Any) -> Iterator["VllmBackend"]:
    """`generation` is TRL's `VLLMGeneration`. Every rank must enter, and one that has finished waits for the others."""
    backend = VllmBackend(generation)
    yield backend
    while backend.take_turn([], None) is not None:
        pass


class VllmBackend:
    """TRL's `generate` is a collective call, so ranks take their turns together, some with nothing to ask."""

    def __init__(self, generation: Any) -> None:
        self._generation = generation

    def extend(self, requests: Sequence[Request], sampling: Sampling) -> list[Continuation]:
        limits = [sampling.max_tokens - request.spent for request in requests]
        own = replace(sampling, max_tokens=max(limits), stop=None)  # a function cannot be sent to other ranks
        found = self.take_turn([list(request.prefix) for request in requests], own) or []
        return [_cut(ids, logprobs, limit, sampling) for (ids, logprobs), limit in zip(found, limits, strict=True)]

    def take_turn(self, prompts: list[list[int]], own: Sampling | None) -> list[tuple[list[int], list[Any]]] | None:
        """Token ids, and each one's log-probabilities. None once no rank asks for anything."""
        if not (asked := list(filter(None, gather_object([own])))):
            return None
        generation, sampling = self._generation, asked[0]
        # One limit serves the whole call, and each request is cut to its own afterwards.
        generation.max_completion_length = max(each.max_tokens for each in asked)
        generation.temperature = sampling.temperature
        stop = list(sampling.stop_texts) if len(sampling.stop_texts) <= _MOST_STOP_TEXTS else []
        generation.generation_kwargs |= {"stop_token_ids": list(sampling.end_tokens), "stop": stop}
        _, completions, logprobs, *_ = generation.generate(prompts, images=None, num_generations=1)
        return list(zip(map(list, completions), logprobs, strict=True))


def _cut(ids: list[int], logprobs: list[Any], limit: int, sampling: Sampling) -> Continuation:
    """Where our own sampler would have stopped. A token's surprise stands in for the entropy, which vLLM lacks."""
    kept = Continuation()
    for token, (logprob, *_) in zip(ids[:limit], logprobs, strict=False):
        kept.ids.append(token)
        kept.logprobs.append(nan if logprob is None else logprob)
        kept.entropies.append(-(logprob or 0.0))
        if (finish := sampling.finish_after(kept.ids)) != "length":
            kept.finish = finish
            break
    return kept

"""Sampling with vLLM, and at an OpenAI-compatible endpoint. The vLLM backend has run only against a stand-in."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import nan
from typing import Any, TypeVar
from zlib import crc32

from accelerate import Accelerator
from accelerate.utils import gather_object
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from trl.generation.vllm_client import VLLMClient
from trl.generation.vllm_generation import VLLMGeneration

from rlprm.client import Client, EndpointSettings
from rlprm.errors import RunError, UserError
from rlprm.rollout.backend import Continuation, Request, Sampling
from rlprm.runs.ranks import on_main
from rlprm.tasks.answers import extract_answer

_MOST_STOP_TEXTS, _MOST_PROMPTS = 4, 1024  # a server's default limits for one request
_REQUESTS_A_STEP = 8
_NO_FILTERS = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}  # unsaid, vLLM takes the model's own


Key = TypeVar("Key")
_Size = tuple[int, int]
"""The tokens of a prefix, and the most that may follow it."""


@contextmanager
def vllm_backend(generation: Any) -> Iterator["VllmBackend"]:
    """`generation` is TRL's `VLLMGeneration`. Every rank must enter, and one that has finished waits for the others."""
    backend = VllmBackend(generation)
    yield backend
    while backend.take_turn([], None) is not None:
        pass


def frozen_vllm(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, sampling: Sampling, **options: Any
) -> "VllmBackend":
    """An engine in this process, which it then holds for good. `options` are those of TRL's `VLLMGeneration`."""
    filters = {"top_p": sampling.top_p, "top_k": sampling.top_k, "min_p": sampling.min_p}
    generation = VLLMGeneration(model, Accelerator(), tokenizer, **filters, **options)
    generation.sync_weights()  # vLLM has read the base model, without any adapter
    return VllmBackend(generation)


class VllmBackend:
    """TRL's `generate` is a collective call, so ranks take their turns together, some with nothing to ask."""

    def __init__(self, generation: Any) -> None:
        self._generation = generation
        self._context = _context_length(generation)

    def extend(self, requests: Sequence[Request], sampling: Sampling) -> list[Continuation]:
        return self.take_turn(requests, sampling) or []

    def take_turn(self, requests: Sequence[Request], sampling: Sampling | None) -> list[Continuation] | None:
        """None once no rank asks for anything."""
        own = _sizes(requests, sampling) if sampling else []
        by_rank = gather_object([(own, sampling and replace(sampling, stop=None))])  # a function cannot be sent
        if (shared := next((each for _, each in by_rank if each), None)) is None:
            return None
        generation, rank = self._generation, self._generation.accelerator.process_index
        generation.temperature = shared.temperature
        generation.generation_kwargs |= _stops(shared)

        sizes = {(owner, place): size for owner, (asked, _) in enumerate(by_rank) for place, size in enumerate(asked)}
        found = {}
        for limit, members in _calls(sizes, self._context, _MOST_PROMPTS if generation.mode == "server" else None):
            places = [place for owner, place in members if owner == rank]
            generation.max_completion_length = limit
            prompts = [list(requests[place].prefix) for place in places]
            _, completions, logprobs, *_ = generation.generate(prompts, images=None, num_generations=1)
            for place, ids, scores in zip(places, completions, logprobs, strict=True):
                found[place] = _cut(list(ids), scores, own[place][1], sampling or shared)
        return [found[place] for place in range(len(requests))]


class ServerBackend:
    """This rank's own connection to the vLLM server. It makes no collective call, so any thread may use it."""

    def __init__(self, generation: Any) -> None:
        self._client = VLLMClient(base_url=on_main(lambda: generation.vllm_client.base_url))
        self._context = _context_length(generation)

    def extend(self, requests: Sequence[Request], sampling: Sampling) -> list[Continuation]:
        sizes, found = dict(enumerate(_sizes(requests, sampling))), {}
        for limit, places in _calls(sizes, self._context, _MOST_PROMPTS):
            prompts = [list(requests[place].prefix) for place in places]
            reply = self._client.generate(
                prompts, temperature=sampling.temperature, max_tokens=limit, generation_kwargs=_stops(sampling)
            )
            for place, ids, scores in zip(places, reply["completion_ids"], reply["logprobs"], strict=True):
                found[place] = _cut(ids, scores, sizes[place][1], sampling)
        return [found[place] for place in sizes]


def _context_length(generation: Any) -> int:
    if generation.mode == "server":
        return on_main(lambda: generation.vllm_client.get_server_info()["model_config"]["max_model_len"])
    return generation.llm.model_config.max_model_len


def _sizes(requests: Sequence[Request], sampling: Sampling) -> list[_Size]:
    return [(len(request.prefix), sampling.max_tokens - request.spent) for request in requests]


def _stops(sampling: Sampling) -> dict[str, list[Any]]:
    texts = list(sampling.stop_texts) if len(sampling.stop_texts) <= _MOST_STOP_TEXTS else []
    return {"stop_token_ids": list(sampling.end_tokens), "stop": texts}


def _calls(sizes: dict[Key, _Size], context: int, most: int | None) -> Iterator[tuple[int, list[Key]]]:
    """A call has one limit, its largest request's, and is refused if that and any prefix exceed the context."""
    if (needed := max(map(sum, sizes.values()), default=0)) > context:
        raise UserError(
            f"A rollout may take {needed} tokens, and vLLM holds {context}. Raise the server's --max-model-len, or "
            "trainer.vllm_max_model_length if it is colocated."
        )
    while sizes:
        limit = max(own for _, own in sizes.values())
        members = [key for key, (prefix, _) in sizes.items() if prefix + limit <= context][:most]
        yield limit, members
        sent = set(members)
        sizes = {key: size for key, size in sizes.items() if key not in sent}


def _cut(ids: list[int], logprobs: list[Any], limit: int, sampling: Sampling) -> Continuation:
    """Where our own sampler would have stopped. A token's surprise stands in for the entropy, which vLLM lacks."""
    kept = Continuation()
    kept.take(ids[:limit], sampling)
    sampled = [logprob for logprob, *_ in logprobs[: len(kept.ids)]]
    kept.logprobs = [nan if logprob is None else logprob for logprob in sampled]
    kept.entropies = [-(logprob or 0.0) for logprob in sampled]
    return kept


@dataclass(frozen=True)
class _Completion:
    text: str
    is_cut: bool
    met_stop: bool | None
    """Whether a stop text ended it, and not an end token. The API does not say, but vLLM and SGLang do."""


class EndpointBackend:
    """Text crosses the wire, and not tokens, so this is not for training."""

    def __init__(self, settings: EndpointSettings, model: str, tokenizer: PreTrainedTokenizerBase) -> None:
        self._client, self._tokenizer = Client(settings), tokenizer
        self._fields = {"model": model} | settings.extra_body
        self._adds_start = tokenizer("a").input_ids[0] == tokenizer.bos_token_id

    def extend(self, requests: Sequence[Request], sampling: Sampling) -> list[Continuation]:
        # The reply lacks the stop text, which can be put back unasked only if it is white space.
        stop = next(filter(str.isspace, sampling.stop_texts), "")
        added = [Continuation() for _ in requests]
        unfinished = list(zip(requests, added, strict=True))
        for _ in range(_REQUESTS_A_STEP):  # the server stops after a blank or short line too, where a step runs on
            replies = self._complete([_after(request, own) for request, own in unfinished], sampling, stop)
            unfinished = [
                (request, own)
                for (request, own), reply in zip(unfinished, replies, strict=True)
                if self._take(reply, stop, sampling.max_tokens - request.spent - len(own.ids), sampling, own)
            ]
            if not unfinished:
                break
        return added

    def _complete(self, requests: Sequence[Request], sampling: Sampling, stop: str) -> list[_Completion]:
        fields: dict[str, Any] = {"temperature": sampling.temperature, "top_p": sampling.top_p}
        fields |= {name: value for name in ("top_k", "min_p") if (value := getattr(sampling, name))}
        neutral = {name: value for name, value in _NO_FILTERS.items() if name not in fields | self._fields}
        bodies = [
            {"prompt": self._text(request.prefix), "max_tokens": sampling.max_tokens - request.spent}
            | {"seed": crc32(repr(request.seed).encode()) >> 1}
            | ({"stop": [stop]} if stop else {})
            | neutral
            | fields
            | self._fields
            for request in requests
        ]
        replies = self._client.post_all("/completions", bodies, _read_reply, dict.fromkeys(neutral))
        if None in replies:  # going on would count an outage as a wrong answer
            raise RunError("The policy's endpoint left requests unanswered. Check it, then go on with --resume.")
        return [reply for reply in replies if reply]

    def _text(self, prefix: tuple[int, ...]) -> str:
        skipped = self._adds_start and prefix[0] == self._tokenizer.bos_token_id  # the server adds its own
        return self._tokenizer.decode(prefix[skipped:], clean_up_tokenization_spaces=False)

    def _take(self, reply: _Completion, stop: str, limit: int, sampling: Sampling, added: Continuation) -> bool:
        """Adds a reply to a continuation, and says whether that needs more."""
        goes_on = not reply.is_cut and (
            extract_answer(reply.text) is None if reply.met_stop is None else reply.met_stop
        )
        text = reply.text + stop * (goes_on and not reply.text.endswith(stop))
        ids = self._tokenizer(text, add_special_tokens=False).input_ids
        ids += [sampling.end_tokens[0]] * (not reply.is_cut and not goes_on)
        added.take(ids[:limit], sampling)
        return added.finish == "length" and goes_on and len(ids) < limit


def _after(request: Request, added: Continuation) -> Request:
    return Request((*request.prefix, *added.ids), (*request.seed, len(added.ids)), request.spent + len(added.ids))


def _read_reply(body: Any, reply: Any) -> _Completion:
    choice = reply["choices"][0]
    told = [isinstance(choice[key], str) for key in ("stop_reason", "matched_stop") if key in choice]
    met_stop = False if "stop" not in body else any(told) if told else None
    return _Completion(str(choice["text"] or ""), choice["finish_reason"] == "length", met_stop)

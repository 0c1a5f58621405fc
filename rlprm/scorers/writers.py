"""Language models that write a judgement: in this process, or behind an OpenAI-compatible endpoint."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol
from zlib import crc32

from more_itertools import sliced
from pydantic import Field
from transformers import AutoModelForCausalLM

from rlprm.client import Client, EndpointSettings
from rlprm.models.loading import load_tokenizer
from rlprm.models.placement import Placement
from rlprm.rollout.backend import LocalBackend, frozen_backend
from rlprm.rollout.markup import defuse
from rlprm.rollout.prompts import Prompter
from rlprm.rollout.sampling import Request, Sampling
from rlprm.settings import Settings

logger = logging.getLogger(__name__)

CUE, YES, NO = "Verdict:", " yes", " no"

_LIKELY_CONTROLS = re.compile(r"<\|[^<>]{1,40}\|>|<\uff5c[^<>]{1,40}>|</?\w{1,20}>|\[/?INST\]")
_LOCAL_BATCH = 48
_CUE_TOKENS = 12


class WriterSettings(Settings):
    model: str = Field(min_length=1)
    """A hub name or a folder; with an `endpoint`, the name that it serves."""
    endpoint: EndpointSettings | None = None
    """Its URL is the API's base, such as http://127.0.0.1:8000/v1."""
    votes: int = Field(default=1, gt=0, le=128)
    temperature: float | None = Field(default=None, ge=0)
    """By default 0 for one vote, and 0.7 for several."""
    max_tokens: int = Field(default=256, gt=0)
    """For the reasoning."""
    trust_remote_code: bool = False

    @property
    def heat(self) -> float:
        return (0.7 if self.votes > 1 else 0.0) if self.temperature is None else self.temperature


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int
    yes: float | None = None
    """P(yes) / (P(yes) + P(no)) after the reasoning, from a writer that can read it."""


class Writer(Protocol):
    def write(self, asks: Sequence[tuple[str, int]], verdict: bool = False) -> list[Reply | None]:
        """A reply to each prompt, which comes with its vote's number; None if there is none to be had."""


def make_writer(settings: WriterSettings, placement: Placement | None = None) -> Writer:
    return EndpointWriter(settings) if settings.endpoint else LocalWriter(settings, placement or Placement())


def _seed(prompt: str, vote: int) -> int:
    return crc32(f"{vote}/{prompt}".encode(errors="replace")) >> 1


class LocalWriter:
    """The model loads on first use."""

    def __init__(self, settings: WriterSettings, placement: Placement) -> None:
        self._settings, self._placement = settings, placement

    @cached_property
    def prompter(self) -> Prompter:
        return Prompter(load_tokenizer(self._settings.model, self._settings.trust_remote_code), system=None)

    @cached_property
    def _model(self) -> Any:
        settings = self._settings
        return self._placement.load(AutoModelForCausalLM, settings.model, trust_remote_code=settings.trust_remote_code)

    @cached_property
    def _backend(self) -> LocalBackend:
        return frozen_backend(self._model)

    def write(self, asks: Sequence[tuple[str, int]], verdict: bool = False) -> list[Reply | None]:
        room = getattr(self._model.config, "max_position_embeddings", 2**20) - self._settings.max_tokens - _CUE_TOKENS
        requests = {
            place: Request(ids, (_seed(*ask),))
            for place, ask in enumerate(asks)
            if len(ids := self.prompter.encode(self.prompter.plain(ask[0]))) <= room
        }
        if len(requests) < len(asks):
            logger.warning("%d prompts are too long for %s.", len(asks) - len(requests), self._settings.model)
        replies: dict[int, Reply] = {}
        for batch in sliced(list(requests), _LOCAL_BATCH):
            replies.update(zip(batch, self._write([requests[place] for place in batch], verdict), strict=True))
        return [replies.get(place) for place in range(len(asks))]

    def _write(self, requests: Sequence[Request], verdict: bool) -> list[Reply]:
        tokenizer, end = self.prompter.tokenizer, self.prompter.end_token

        def reaches_cue(ids: Sequence[int]) -> bool:
            return tokenizer.decode(ids[-_CUE_TOKENS:]).endswith(f"\n{CUE}")

        stop = reaches_cue if verdict else None
        sampling = Sampling(self._settings.max_tokens, (end, tokenizer.eos_token_id), self._settings.heat, stop=stop)
        written = [
            each.ids[:-1] if each.finish == "end" else each.ids for each in self._backend.extend(requests, sampling)
        ]
        chances: Sequence[float | None] = [None] * len(requests)
        if verdict:
            cue = self.prompter.encode_text(f"\n{CUE}")
            cued = [
                (*r.prefix, *ids, *(() if reaches_cue(ids) else cue)) for r, ids in zip(requests, written, strict=True)
            ]
            chances = self._chance_of_yes(cued)
        unpaid = {request.prefix: len(request.prefix) for request in requests}
        return [
            Reply(tokenizer.decode(ids, skip_special_tokens=True), len(ids) + unpaid.pop(request.prefix, 0), chance)
            for request, ids, chance in zip(requests, written, chances, strict=True)
        ]

    def _chance_of_yes(self, prefixes: Sequence[tuple[int, ...]]) -> list[float]:
        """Read at the first token in which the two words differ."""
        skip = len(self.prompter.encode_text(CUE))
        yes, no = (self.prompter.encode_text(CUE + word)[skip:] for word in (YES, NO))
        fork = next(place for place, (first, second) in enumerate(zip(yes, no, strict=False)) if first != second)
        logits = self._backend.peek([(*prefix, *yes[:fork]) for prefix in prefixes]).float()
        return (logits[:, yes[fork]] - logits[:, no[fork]]).sigmoid().tolist()


class EndpointWriter:
    """One request for each vote, since some servers ignore `n`."""

    def __init__(self, settings: WriterSettings) -> None:
        assert settings.endpoint is not None
        self._settings, self._client, self._extra = settings, Client(settings.endpoint), settings.endpoint.extra_body
        self._has_varied = False

    def write(self, asks: Sequence[tuple[str, int]], verdict: bool = False) -> list[Reply | None]:
        settings = self._settings
        common = {"model": settings.model, "max_tokens": settings.max_tokens, "temperature": settings.heat}
        bodies = [
            {"messages": [{"role": "user", "content": defuse(_LIKELY_CONTROLS, prompt)}], "seed": _seed(prompt, vote)}
            | common
            | self._extra
            for prompt, vote in asks
        ]
        replies = self._client.post_all("/chat/completions", bodies, _read_reply)
        self._check_votes_differ([(prompt, r.text) for (prompt, _), r in zip(asks, replies, strict=True) if r])
        return replies

    def _check_votes_differ(self, answers: Sequence[tuple[str, str]]) -> None:
        prompts = len(dict(answers))
        if self._settings.heat and not self._has_varied and prompts < len(answers):
            self._has_varied = True
            if len(set(answers)) == prompts:
                logger.warning(
                    "Every vote on a prompt was the same, so the server may not be sampling. For `transformers serve`, "
                    """set endpoint.extra_body to {generation_config: '{"do_sample": true}'}."""
                )


def _read_reply(_: Any, reply: Any) -> Reply:
    text = reply["choices"][0]["message"]["content"] or ""
    return Reply(text.strip(), int((reply.get("usage") or {}).get("total_tokens") or 0))

"""Sampling from an OpenAI-compatible completions endpoint. Text crosses the wire, so this is not for training."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from zlib import crc32

from transformers import PreTrainedTokenizerBase

from rlprm.client import Client, EndpointSettings
from rlprm.errors import RunError
from rlprm.rollout.sampling import Continuation, Request, Sampling
from rlprm.tasks.answers import extract_answer

_REQUESTS_A_STEP = 8


@dataclass(frozen=True)
class _Reply:
    text: str
    is_cut: bool
    met_stop: bool | None
    """Whether a stop text ended it, and not an end token. The API does not say, but vLLM and SGLang do."""


class EndpointBackend:
    def __init__(self, settings: EndpointSettings, model: str, tokenizer: PreTrainedTokenizerBase) -> None:
        self._client, self._tokenizer = Client(settings), tokenizer
        self._fields = {"model": model} | settings.extra_body
        self._adds_start = tokenizer("a").input_ids[0] == tokenizer.bos_token_id

    def extend(self, requests: Sequence[Request], sampling: Sampling) -> list[Continuation]:
        # The reply lacks the stop text, which can be put back unasked only if it is white space.
        stop = next(filter(str.isspace, sampling.stop_texts), "")
        added, unfinished = [Continuation() for _ in requests], list(range(len(requests)))
        for _ in range(_REQUESTS_A_STEP):  # the server stops after a blank or short line too, where a step runs on
            asked = {place: _after(requests[place], added[place]) for place in unfinished}
            replies = zip(asked.items(), self._complete(list(asked.values()), sampling, stop), strict=True)
            unfinished = [
                place
                for (place, request), reply in replies
                if self._take(reply, stop, sampling.max_tokens - request.spent, sampling, added[place])
            ]
            if not unfinished:
                break
        return added

    def _complete(self, requests: Sequence[Request], sampling: Sampling, stop: str) -> list[_Reply]:
        fields: dict[str, Any] = {"temperature": sampling.temperature, "top_p": sampling.top_p}
        fields |= {name: value for name in ("top_k", "min_p") if (value := getattr(sampling, name))}
        bodies = [
            {"prompt": self._text(request.prefix), "max_tokens": sampling.max_tokens - request.spent}
            | {"seed": crc32(repr(request.seed).encode()) >> 1}
            | ({"stop": [stop]} if stop else {})
            | fields
            | self._fields
            for request in requests
        ]
        replies = self._client.post_all("/completions", bodies, _read_reply)
        if None in replies:  # going on would count an outage as a wrong answer
            raise RunError("The policy's endpoint left requests unanswered. Check it, then go on with --resume.")
        return [reply for reply in replies if reply]

    def _text(self, prefix: tuple[int, ...]) -> str:
        skipped = self._adds_start and prefix[0] == self._tokenizer.bos_token_id  # the server adds its own
        return self._tokenizer.decode(prefix[skipped:], clean_up_tokenization_spaces=False)

    def _take(self, reply: _Reply, stop: str, limit: int, sampling: Sampling, added: Continuation) -> bool:
        """Adds a reply to a continuation, and says whether that needs more."""
        goes_on = not reply.is_cut and (
            extract_answer(reply.text) is None if reply.met_stop is None else reply.met_stop
        )
        text = reply.text + stop * (goes_on and not reply.text.endswith(stop))
        ids = self._tokenizer(text, add_special_tokens=False).input_ids
        ids += [sampling.end_tokens[0]] * (not reply.is_cut and not goes_on)
        for token in ids[:limit]:
            added.ids.append(token)
            added.finish = sampling.finish_after(added.ids)
            if added.finish != "length":
                return False
        return goes_on and len(ids) < limit


def _after(request: Request, added: Continuation) -> Request:
    return Request((*request.prefix, *added.ids), (*request.seed, len(added.ids)), request.spent + len(added.ids))


def _read_reply(body: Any, reply: Any) -> _Reply:
    choice = reply["choices"][0]
    told = [isinstance(choice[key], str) for key in ("stop_reason", "matched_stop") if key in choice]
    met_stop = False if "stop" not in body else any(told) if told else None
    return _Reply(str(choice["text"] or ""), choice["finish_reason"] == "length", met_stop)

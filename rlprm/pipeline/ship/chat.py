"""A policy behind OpenAI's chat API. A reply also carries the answer, and each step's score and evidence."""

import json
import time
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple
from uuid import uuid4

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from more_itertools import map_reduce
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from rlprm.errors import UserError
from rlprm.pipeline.ship.answers import Answer, Answerer
from rlprm.serving import Batcher, Limits, authorise, read_body
from rlprm.types import Problem, Query, Reference

_BATCH = 64
_UNSUPPORTED = ("tools", "functions", "stop", "logprobs", "logit_bias", "response_format")


def _joined(content: Any) -> Any:
    is_parts = isinstance(content, list) and all(isinstance(each, dict) and "text" in each for each in content)
    return "\n".join(str(each["text"]) for each in content) if is_parts else content


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_joined)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    messages: list[_Message] = Field(min_length=1)
    context: str = ""
    """A report, which is shortened for the question as in training."""
    samples: int = Field(default=1, ge=1, le=64)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, gt=0, le=1)
    max_tokens: int | None = Field(default=None, gt=0)
    max_completion_tokens: int | None = Field(default=None, gt=0)
    seed: int | None = Field(default=None, ge=0)
    n: Literal[1] | None = None
    stream: bool | None = False

    @property
    def options(self) -> dict[str, Any]:
        """For `Answerer.answer`. Without a seed, sampled replies differ from one request to the next."""
        given = self.model_dump(include={"samples", "temperature", "top_p", "seed"}, exclude_none=True)
        if self.temperature or self.samples > 1:
            given.setdefault("seed", uuid4().int >> 96)
        return given | ({"max_tokens": limit} if (limit := self.max_completion_tokens or self.max_tokens) else {})


class _Asked(NamedTuple):
    body: _Body
    options: tuple[tuple[str, Any], ...]


def make_chat_app(answerer: Answerer, name: str, limits: Limits, token: str = "") -> FastAPI:
    app = FastAPI(title="rlprm", openapi_url=None)
    batcher = Batcher[_Asked, Answer](partial(_answer_all, answerer), _BATCH)

    @app.exception_handler(HTTPException)
    async def as_openai_error(_: Request, error: HTTPException) -> Response:
        return JSONResponse(
            {"error": {"message": error.detail, "code": error.status_code}}, error.status_code, error.headers
        )

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/v1/models")
    async def models(request: Request) -> dict[str, Any]:
        authorise(request, token)
        return {"object": "list", "data": [{"id": name, "object": "model", "created": 0, "owned_by": "rlprm"}]}

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        authorise(request, token)
        body = await read_body(request, _Body, limits)
        if given := [key for key in _UNSUPPORTED if (body.model_extra or {}).get(key)]:
            raise HTTPException(400, f"`{given[0]}` is not supported. Leave it out.")
        if body.messages[-1].role != "user" or not body.messages[-1].content.strip():
            raise HTTPException(400, "The last message must be the user's question.")
        (answer,) = await batcher.serve([_Asked(body, tuple(body.options.items()))], limits)
        return _reply(answer, name, bool(body.stream))

    return app


def _answer_all(answerer: Answerer, asked: Sequence[_Asked]) -> list[Answer]:
    """Greedy requests share a batch, as do any with the same seed and settings.

    All use of the tokenizer is on this one thread."""
    found: dict[int, Answer] = {}
    for options, places in map_reduce(range(len(asked)), lambda place: asked[place].options).items():
        problems = [_problem(answerer, asked[place].body, dict(options).get("max_tokens")) for place in places]
        for place, problem, answer in zip(places, problems, answerer.answer(problems, **dict(options)), strict=True):
            found[place] = answer | {"prompt_tokens": len(answerer.chains.prompter.encode_problem(problem))}
    return [found[place] for place in range(len(asked))]


def _problem(answerer: Answerer, body: _Body, max_tokens: int | None) -> Problem:
    """A client's system message follows the one that the policy was trained with."""
    prompter, (*earlier, last) = answerer.chains.prompter, body.messages
    try:
        (problem,) = answerer.shortened(
            [Problem("request", Query(last.content, body.context), Reference(""))], max_tokens
        )
        if not earlier:
            return problem
        if isinstance(own := prompter.prompt(problem), str):
            raise UserError("This model has no chat template, so it takes one user message alone.")
        said = [{"role": each.role, "content": prompter.as_text(each.content)} for each in earlier]
        turns = [each for each in said if each["role"] in ("user", "assistant")]
        system = "\n\n".join(each["content"] for each in [*own[:-1], *said] if each not in turns)
        prompt = [*[{"role": "system", "content": system}] * bool(system), *turns, own[-1]]
        problem = Problem(problem.id, problem.query, problem.reference, {"prompt": prompt})
        answerer.check_lengths([problem], max_tokens)
        return problem
    except UserError as error:
        raise HTTPException(400, str(error)) from None


def _reply(answer: Answer, name: str, is_streamed: bool) -> Response:
    """Steps are scored once they are all written, so a stream has one chunk."""
    message = {"role": "assistant", "content": answer["response"]}
    choice = {"index": 0, "delta" if is_streamed else "message": message}
    usage = {"prompt_tokens": answer["prompt_tokens"], "completion_tokens": answer["tokens"]}
    body = {
        "id": f"chatcmpl-{uuid4().hex}",
        "object": "chat.completion.chunk" if is_streamed else "chat.completion",
        "created": int(time.time()),
        "model": name,
        "choices": [choice | {"finish_reason": "length" if answer["cut_off"] else "stop"}],
        "usage": usage | {"total_tokens": sum(usage.values())},
        "rlprm": {key: answer[key] for key in ("answer", "lowest_score", "steps", "context")},
    }
    if is_streamed:
        return Response(f"data: {json.dumps(body)}\n\ndata: [DONE]\n\n", media_type="text/event-stream")
    return Response(json.dumps(body), media_type="application/json")

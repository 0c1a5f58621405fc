"""Serving over HTTP: batching, limits and access; and a step scorer at POST /score."""

import asyncio
import json
import logging
import socket
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from secrets import compare_digest
from typing import Generic, TypeVar

import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from more_itertools import split_into
from pydantic import BaseModel, Field, ValidationError

from rlprm.client import LOOPBACK
from rlprm.errors import UserError
from rlprm.scorers.base import StepScorer
from rlprm.scorers.remote import TraceJson
from rlprm.settings import Settings

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")
Body = TypeVar("Body", bound=BaseModel)


class Batcher(Generic[Item, Result]):
    """Works on one thread. Requests that arrive during one batch make the next, so a lone request never waits."""

    def __init__(self, work: Callable[[Sequence[Item]], Sequence[Result]], size: int) -> None:
        self._run, self._size = work, size
        self._thread = ThreadPoolExecutor(1)
        self.waiting: deque[tuple[Sequence[Item], asyncio.Future[list[Result]]]] = deque()
        self._worker: asyncio.Task[None] | None = None

    async def serve(self, items: Sequence[Item], limits: "Limits") -> list[Result]:
        if len(self.waiting) >= limits.max_waiting:
            raise HTTPException(429, "The queue is full. Try again.", {"Retry-After": "1"})
        try:
            return await self.submit(items)
        except HTTPException:
            raise
        except Exception:
            logger.exception("The model failed.")
            raise HTTPException(500, "The model failed; the server's log says why.") from None

    async def submit(self, items: Sequence[Item]) -> list[Result]:
        result: asyncio.Future[list[Result]] = asyncio.get_running_loop().create_future()
        self.waiting.append((items, result))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await result

    async def _work(self) -> None:
        while self.waiting:
            batch = [self.waiting.popleft()]
            while self.waiting and sum(len(items) for items, _ in (*batch, self.waiting[0])) <= self._size:
                batch.append(self.waiting.popleft())
            await self._answer(batch)

    async def _answer(self, batch: Sequence[tuple[Sequence[Item], "asyncio.Future[list[Result]]"]]) -> None:
        items = [item for own, _ in batch for item in own]
        try:
            results = await asyncio.wrap_future(self._thread.submit(self._run, items))
        except Exception as error:
            if len(batch) > 1:  # one request's fault must not fail the others
                for request in batch:
                    await self._answer([request])
            elif not batch[0][1].done():
                batch[0][1].set_exception(error)
            return
        for (_, result), found in zip(batch, split_into(results, [len(own) for own, _ in batch]), strict=True):
            if not result.done():
                result.set_result(found)


class Limits(Settings):
    max_bytes: int = Field(default=16 * 2**20, gt=0)
    max_traces: int = Field(default=256, gt=0)
    """In a request, and in a batch."""
    max_steps: int = Field(default=512, gt=0)
    """In a trace."""
    max_waiting: int = Field(default=256, gt=0)
    """Requests in the queue. Further ones are told to come back."""


class _Body(Settings):
    traces: list[TraceJson]


def make_app(scorer: StepScorer, limits: Limits, token: str = "") -> FastAPI:
    app, batcher = FastAPI(title="rlprm", openapi_url=None), Batcher(scorer.score, limits.max_traces)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.post("/score")
    async def score(request: Request) -> Response:
        authorise(request, token)
        traces = (await read_body(request, _Body, limits)).traces
        if len(traces) > limits.max_traces or any(len(trace.steps) > limits.max_steps for trace in traces):
            raise HTTPException(413, f"Send at most {limits.max_traces} traces, of at most {limits.max_steps} steps.")
        verdicts = await batcher.serve([each.trace() for each in traces], limits)
        return Response(json.dumps({"verdicts": verdicts}, default=asdict), media_type="application/json")

    return app


def authorise(request: Request, token: str) -> None:
    if token and not compare_digest(request.headers.get("Authorization", "").encode(), f"Bearer {token}".encode()):
        raise HTTPException(401, "Send the server's token as a bearer token.", {"WWW-Authenticate": "Bearer"})


async def read_body(request: Request, kind: type[Body], limits: Limits) -> Body:
    # A web page can post other types to a local port without its visitor's consent.
    if request.headers.get("Content-Type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "Send Content-Type: application/json.")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limits.max_bytes:
            raise HTTPException(413, f"The request is over {limits.max_bytes} bytes. Send less at a time.")
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors()[0]
        raise HTTPException(422, f"{'.'.join(map(str, problem['loc'])) or 'The body'}: {problem['msg']}.") from None


def bind(host: str, port: int, has_token: bool) -> tuple[socket.socket, str]:
    """A socket and its URL. It is bound before the model loads, so that a port in use is found at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise UserError(f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another.") from None
    if host not in LOOPBACK and not has_token:
        logger.warning("Anyone who can reach this port can read the knowledge base through it. Set RLPRM_TOKEN.")
    return listener, f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


def run_server(app: FastAPI, listener: socket.socket) -> None:
    uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=10)).run([listener])

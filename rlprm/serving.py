"""A step scorer as an HTTP service, with the routes POST /score and GET /health."""

import asyncio
import json
import logging
import socket
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from secrets import compare_digest

import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response
from more_itertools import split_into
from pydantic import Field, ValidationError

from rlprm.client import LOOPBACK
from rlprm.errors import UserError
from rlprm.scorers.base import StepScorer
from rlprm.scorers.remote import TraceJson
from rlprm.settings import Settings
from rlprm.types import Trace, Verdict

logger = logging.getLogger(__name__)

Verdicts = list[Verdict | None]
_Request = tuple[Sequence[Trace], "asyncio.Future[Verdicts]"]


class Batcher:
    """Scores on one thread. Requests that arrive during one batch make the next, so a lone request never waits."""

    def __init__(self, scorer: StepScorer, batch_traces: int) -> None:
        self._scorer, self._batch_traces = scorer, batch_traces
        self._thread = ThreadPoolExecutor(1)
        self.waiting: deque[_Request] = deque()
        self._worker: asyncio.Task[None] | None = None

    async def score(self, traces: Sequence[Trace]) -> Verdicts:
        result: asyncio.Future[Verdicts] = asyncio.get_running_loop().create_future()
        self.waiting.append((traces, result))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await result

    async def _work(self) -> None:
        while self.waiting:
            batch = [self.waiting.popleft()]
            while self.waiting and sum(len(traces) for traces, _ in (*batch, self.waiting[0])) <= self._batch_traces:
                batch.append(self.waiting.popleft())
            await self._answer(batch)

    async def _answer(self, batch: Sequence[_Request]) -> None:
        traces = [trace for own, _ in batch for trace in own]
        try:
            verdicts = await asyncio.wrap_future(self._thread.submit(self._scorer.score, traces))
        except Exception as error:
            if len(batch) > 1:  # one request's fault must not fail the others
                for request in batch:
                    await self._answer([request])
            elif not batch[0][1].done():
                batch[0][1].set_exception(error)
            return
        for (_, result), found in zip(batch, split_into(verdicts, [len(own) for own, _ in batch]), strict=True):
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
    app, batcher = FastAPI(title="rlprm", openapi_url=None), Batcher(scorer, limits.max_traces)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.post("/score")
    async def score(request: Request) -> Response:
        given = request.headers.get("Authorization", "").encode()
        if token and not compare_digest(given, f"Bearer {token}".encode()):
            raise HTTPException(401, "Send the server's token as a bearer token.", {"WWW-Authenticate": "Bearer"})
        # A web page can post other types to a local port without its visitor's consent.
        if request.headers.get("Content-Type", "").partition(";")[0].strip().lower() != "application/json":
            raise HTTPException(415, "Send Content-Type: application/json.")
        traces = await _read_traces(request, limits)
        if len(batcher.waiting) >= limits.max_waiting:
            raise HTTPException(429, "The queue is full. Try again.", {"Retry-After": "1"})
        try:
            verdicts = await batcher.score(traces)
        except Exception:
            logger.exception("The scorer failed.")
            raise HTTPException(500, "The scorer failed; the server's log says why.") from None
        return Response(json.dumps({"verdicts": verdicts}, default=asdict), media_type="application/json")

    return app


async def _read_traces(request: Request, limits: Limits) -> list[Trace]:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limits.max_bytes:
            raise HTTPException(413, f"The request is over {limits.max_bytes} bytes. Send fewer traces.")
    try:
        traces = _Body.model_validate_json(body).traces
    except ValidationError as error:
        problem = error.errors()[0]
        raise HTTPException(422, f"{'.'.join(map(str, problem['loc'])) or 'The body'}: {problem['msg']}.") from None
    if len(traces) > limits.max_traces or any(len(trace.steps) > limits.max_steps for trace in traces):
        raise HTTPException(413, f"Send at most {limits.max_traces} traces, of at most {limits.max_steps} steps.")
    return [each.trace() for each in traces]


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

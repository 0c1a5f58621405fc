"""The routes: POST /score and GET /health."""

import json
import logging
from secrets import compare_digest

from fastapi import FastAPI, HTTPException, Request, Response
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rlprm.scorers import StepScorer
from rlprm.scorers.remote import TraceJson, verdict_json
from rlprm.serving.batcher import Batcher
from rlprm.settings import Settings

logger = logging.getLogger(__name__)


class Limits(Settings):
    max_bytes: int = Field(default=16 * 2**20, gt=0)
    max_traces: int = Field(default=256, gt=0)
    """In a request, and in a batch."""
    max_steps: int = Field(default=512, gt=0)
    """In a trace."""
    max_waiting: int = Field(default=256, gt=0)
    """Requests in the queue. Further ones are told to come back."""


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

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
        traces = _checked(await _read(request, limits.max_bytes), limits)
        if batcher.waiting >= limits.max_waiting:
            raise HTTPException(429, "The queue is full. Try again.", {"Retry-After": "1"})
        try:
            verdicts = await batcher.score([each.trace() for each in traces])
        except Exception:
            logger.exception("The scorer failed.")
            raise HTTPException(500, "The scorer failed; the server's log says why.") from None
        return Response(json.dumps({"verdicts": list(map(verdict_json, verdicts))}), media_type="application/json")

    return app


async def _read(request: Request, limit: int) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise HTTPException(413, f"The request is over {limit} bytes. Send fewer traces.")
    return bytes(body)


def _checked(body: bytes, limits: Limits) -> list[TraceJson]:
    try:
        traces = _Body.model_validate_json(body).traces
    except ValidationError as error:
        problem = error.errors()[0]
        raise HTTPException(422, f"{'.'.join(map(str, problem['loc'])) or 'The body'}: {problem['msg']}.") from None
    if len(traces) > limits.max_traces or any(len(trace.steps) > limits.max_steps for trace in traces):
        raise HTTPException(413, f"Send at most {limits.max_traces} traces, of at most {limits.max_steps} steps.")
    return traces

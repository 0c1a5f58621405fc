"""The client of `rlprm prm serve`, and the JSON that the two exchange."""

from collections.abc import Sequence
from typing import Annotated, Any

from more_itertools import sliced
from pydantic import Field, TypeAdapter

from rlprm.client import Client, ServiceSettings
from rlprm.settings import Settings
from rlprm.types import Query, Trace, Verdict

_VERDICTS = TypeAdapter(list[Verdict | None])


class TraceJson(Settings):
    question: str
    context: str = ""
    options: dict[str, str] = {}
    document: str = ""
    steps: list[str]

    def trace(self) -> Trace:
        return Trace(Query(self.question, self.context, self.options, document=self.document), tuple(self.steps))


class RemoteSettings(ServiceSettings):
    batch_size: Annotated[int, Field(gt=0)] = 16
    """Traces in each request."""


class RemoteScorer:
    """A trace that the server does not score, in time and in full, gets no verdict."""

    def __init__(self, settings: RemoteSettings) -> None:
        self._client, self._size = Client(settings), settings.batch_size

    def score(self, traces: Sequence[Trace]) -> list[Verdict | None]:
        bodies = [{"traces": list(map(_trace_json, batch))} for batch in sliced(traces, self._size)]
        replies = self._client.post_all("/score", bodies, _read_verdicts)
        unscored = ([None] * len(body["traces"]) for body in bodies)
        return [verdict for reply, nothing in zip(replies, unscored, strict=True) for verdict in reply or nothing]


def _trace_json(trace: Trace) -> dict[str, Any]:
    query = {name: getattr(trace.query, name) for name in ("question", "context", "document")}
    return query | {"options": dict(trace.query.options), "steps": trace.steps}


def _read_verdicts(body: Any, reply: Any) -> list[Verdict | None]:
    verdicts = _VERDICTS.validate_python(reply["verdicts"])
    for trace, verdict in zip(body["traces"], verdicts, strict=True):
        if verdict and len(verdict.scores) != len(trace["steps"]):
            raise ValueError(f"{len(verdict.scores)} scores for {len(trace['steps'])} steps")
        if verdict and not all(score is None or 0 <= score <= 1 for score in verdict.scores):
            raise ValueError("a score is not from 0 to 1")
    return verdicts

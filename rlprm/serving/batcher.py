"""Scoring the traces of concurrent requests together, on one thread."""

import asyncio
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from rlprm.scorers import StepScorer
from rlprm.types import Trace, Verdict

Verdicts = list[Verdict | None]
_Request = tuple[Sequence[Trace], "asyncio.Future[Verdicts]"]


class Batcher:
    """Requests that arrive while one batch is scored make the next, so a lone request never waits."""

    def __init__(self, scorer: StepScorer, batch_traces: int) -> None:
        self._scorer, self._batch_traces = scorer, batch_traces
        self._thread = ThreadPoolExecutor(1)
        self._waiting: deque[_Request] = deque()
        self._worker: asyncio.Task[None] | None = None

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    async def score(self, traces: Sequence[Trace]) -> Verdicts:
        result: asyncio.Future[Verdicts] = asyncio.get_running_loop().create_future()
        self._waiting.append((traces, result))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await result

    async def _work(self) -> None:
        while self._waiting:
            batch = [self._waiting.popleft()]
            while self._waiting and sum(len(traces) for traces, _ in (*batch, self._waiting[0])) <= self._batch_traces:
                batch.append(self._waiting.popleft())
            await self._answer(batch)

    async def _answer(self, batch: Sequence[_Request]) -> None:
        traces = [trace for own, _ in batch for trace in own]
        try:
            verdicts = iter(await asyncio.get_running_loop().run_in_executor(self._thread, self._scorer.score, traces))
        except Exception as error:
            if len(batch) > 1:  # one request's fault must not fail the others
                for request in batch:
                    await self._answer([request])
            elif not batch[0][1].done():
                batch[0][1].set_exception(error)
            return
        for own, result in batch:
            found = list(islice(verdicts, len(own)))
            if not result.done():
                result.set_result(found)

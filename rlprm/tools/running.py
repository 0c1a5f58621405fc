"""Running calls so that no fault in a tool, or in its arguments, can stop training."""

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from functools import cache, partial
from threading import Thread, current_thread, main_thread

from rlprm.tools.base import Tool
from rlprm.tools.limits import Result, Work, run_apart, run_beside, run_here
from rlprm.types import Call, Query

_MOST_ERROR_CHARACTERS = 160


def run_calls(calls: Sequence[tuple[Query, Call]], tools: Mapping[str, Tool], seconds: float) -> list[Call]:
    """The calls with their outputs. As in TRL, plain functions run one at a time and async ones together."""
    checked = [(query, _checked(call, tools)) for query, call in calls]
    awaited, apart, results = dict[int, Future](), dict[int, Work](), dict[int, Result]()
    for index, (query, call) in enumerate(checked):
        if call.failure is None:
            tool = tools[call.tool]
            work = partial(tool.call, query, call.arguments)
            if tool.is_async:
                awaited[index] = asyncio.run_coroutine_threadsafe(_awaited(work, seconds), _event_loop())
            elif not tool.has_state:
                apart[index] = work
            elif tool.may_block or current_thread() is not main_thread():  # no other thread gets signals
                results[index] = run_beside(work, seconds)
            else:
                results[index] = run_here(work, seconds)
    results.update(zip(apart, run_apart(list(apart.values()), seconds), strict=True))
    wait(awaited.values(), seconds)
    results |= {i: own.exception() or own.result() if own.done() else TimeoutError() for i, own in awaited.items()}
    return [_finished(call, results[index]) if index in results else call for index, (_, call) in enumerate(checked)]


def _checked(call: Call, tools: Mapping[str, Tool]) -> Call:
    if call.failure:
        return call
    if call.tool not in tools:
        return call.failed("malformed", f"no such tool; there is {', '.join(tools)}")
    objection = tools[call.tool].objection(call.arguments)
    return call.failed("malformed", objection[:_MOST_ERROR_CHARACTERS]) if objection else call


def _finished(call: Call, result: Result) -> Call:
    if isinstance(result, TimeoutError):
        return call.failed("timeout", "timed out")
    if isinstance(result, BaseException):
        return call.failed("error", (str(result) or type(result).__name__)[:_MOST_ERROR_CHARACTERS])
    return call.answered(result)


async def _awaited(work: Work, seconds: float) -> str:
    try:
        return str(await asyncio.wait_for(work(), seconds))
    except (asyncio.CancelledError, SystemExit) as error:  # these would cancel the outcome, or end the loop
        raise RuntimeError(type(error).__name__) from None


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, as async clients expect."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, daemon=True).start()
    return loop

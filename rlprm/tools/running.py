"""Running calls so that no fault in a tool, or in its arguments, can stop training."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import cache, partial
from threading import Thread
from typing import Any

from rlprm.tools.base import Tool
from rlprm.types import Call, Query

_MOST_ERROR_CHARACTERS = 160


def run_calls(calls: Sequence[tuple[Query, Call]], tools: Mapping[str, Tool], seconds: float) -> list[Call]:
    """The calls with their outputs. As in TRL, plain functions run one at a time and async ones together."""
    checked = [(query, _checked(call, tools)) for query, call in calls]
    running: dict[int, Future] = {}
    for index, (query, call) in enumerate(checked):
        if call.failure is None:
            work = partial(tools[call.tool].call, query, call.arguments)
            if tools[call.tool].is_async:
                running[index] = asyncio.run_coroutine_threadsafe(_awaited(work, seconds), _event_loop())
            else:
                running[index] = _within(seconds, work)
    wait(running.values(), seconds)
    return [_finished(call, running[index]) if index in running else call for index, (_, call) in enumerate(checked)]


def _checked(call: Call, tools: Mapping[str, Tool]) -> Call:
    if call.failure:
        return call
    if call.tool not in tools:
        return call.failed("malformed", f"no such tool; there is {', '.join(tools)}")
    objection = tools[call.tool].objection(call.arguments)
    return call.failed("malformed", objection[:_MOST_ERROR_CHARACTERS]) if objection else call


def _finished(call: Call, outcome: Future) -> Call:
    error = outcome.exception() if outcome.done() else TimeoutError()
    if isinstance(error, TimeoutError):
        return call.failed("timeout", "timed out")
    if error is not None:
        return call.failed("error", (str(error) or type(error).__name__)[:_MOST_ERROR_CHARACTERS])
    return call.answered(outcome.result())


async def _awaited(work: Callable[[], Any], seconds: float) -> str:
    try:
        return str(await asyncio.wait_for(work(), seconds))
    except (asyncio.CancelledError, SystemExit) as error:  # these would cancel the outcome, or end the loop
        raise RuntimeError(type(error).__name__) from None


def _within(seconds: float, work: Callable[[], Any]) -> Future:
    """A thread cannot be killed, so a late one is left to itself; as a daemon, it does not hold up the exit."""
    outcome: Future = Future()

    def attempt() -> None:
        try:
            outcome.set_result(str(work()))
        except BaseException as error:  # even SystemExit is only the tool's failure
            outcome.set_exception(error)

    Thread(target=attempt, daemon=True).start()
    if wait([outcome], seconds).done:
        return outcome
    late: Future = Future()
    late.set_exception(TimeoutError())
    return late


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, as async clients expect."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, daemon=True).start()
    return loop

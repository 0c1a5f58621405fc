"""Running calls so that no fault in a tool, or in its arguments, can stop training or outlast its time-out.

A thread cannot stop a function that holds the interpreter's lock, so that is the last resort.
"""

import asyncio
import inspect
import multiprocessing
import signal
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import cache, partial
from multiprocessing.connection import Connection
from threading import Thread, current_thread, main_thread
from time import monotonic
from typing import Any

from rlprm.tools.base import Tool
from rlprm.types import Call, Query

Work = Callable[[], Any]
Result = str | BaseException

_MOST_ERROR_CHARACTERS = 160
_REPEAT_SECONDS = 0.05  # for a function that catches the interruption and goes on


class _Interruption(BaseException):
    """Not an `Exception`, which tools often catch."""


def run_calls(calls: Sequence[tuple[Query, Call, Mapping[str, Tool]]], seconds: float) -> list[Call]:
    """Each call with its output from its own tools. As in TRL, plain functions run in turn and async ones together."""
    checked = [(query, _checked(call, tools), tools) for query, call, tools in calls]
    awaited, forked, results = dict[int, Future](), dict[int, Work](), dict[int, Result]()
    for index, (query, call, tools) in enumerate(checked):
        if call.failure is None:
            tool = tools[call.tool]
            work = partial(tool.call, query, call.arguments)
            if tool.is_async:
                awaited[index] = start_awaiting(_awaited(work, seconds))
            elif not tool.has_state:
                forked[index] = work
            elif tool.may_block or current_thread() is not main_thread():  # no other thread gets signals
                results[index] = _run_in_thread(work, seconds)
            else:
                results[index] = _run_with_timer(work, seconds)
    results.update(zip(forked, _run_in_fork(list(forked.values()), seconds), strict=True))
    wait(awaited.values(), seconds)
    results |= {i: own.exception() or own.result() if own.done() else TimeoutError() for i, own in awaited.items()}
    return [_finished(call, results[index]) if index in results else call for index, (_, call, _) in enumerate(checked)]


def run_within(work: Work, seconds: float) -> Any:
    """Its value, awaited if need be. It raises what the work raises, or `TimeoutError`."""
    outcome: Future[Any] = Future()

    def keep() -> None:
        try:
            value = work()
            is_pending = inspect.isawaitable(value)
            outcome.set_result(start_awaiting(asyncio.wait_for(value, seconds)).result() if is_pending else value)
        except Exception as error:
            outcome.set_exception(error)

    (_run_with_timer if current_thread() is main_thread() else _run_in_thread)(keep, seconds)
    try:
        return outcome.result(timeout=0)
    finally:
        outcome = Future()  # or an error's traceback would form a cycle, and keep all its callers' variables alive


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


def start_awaiting(pending: Awaitable[Any]) -> Future[Any]:
    """On another thread, because a notebook's has a loop already."""
    return asyncio.run_coroutine_threadsafe(asyncio.wait_for(pending, None), _event_loop())


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, as async clients expect."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _run_with_timer(work: Work, seconds: float) -> Result:
    """In the main thread, under a timer's signal. Python code, waits, long integers and regular expressions heed it."""
    is_running = True

    def interrupt(*_: object) -> None:
        if is_running:
            raise _Interruption

    start, handler = monotonic(), signal.signal(signal.SIGALRM, interrupt)
    timer = signal.getitimer(signal.ITIMER_REAL)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds, _REPEAT_SECONDS)
            result = _attempt(work)
        finally:
            is_running = False
    except _Interruption:
        result = TimeoutError()
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)
    return result if monotonic() - start < seconds else TimeoutError()


def _run_in_thread(work: Work, seconds: float) -> Result:
    """In a thread. A late one cannot be killed, so it runs on; as a daemon, it does not hold up the exit."""
    results: list[Result] = []
    thread = Thread(target=lambda: results.append(_attempt(work)), daemon=True)
    thread.start()
    thread.join(seconds)
    return results[0] if results else TimeoutError()


def _run_in_fork(works: Sequence[Work], seconds: float) -> list[Result]:
    """In turn, in a forked process, so nothing is pickled. One that is late is killed, and another does the rest."""
    context, results = multiprocessing.get_context("fork"), list[Result]()
    while len(results) < len(works):
        reader, writer = context.Pipe(duplex=False)
        worker = context.Process(target=_serve, args=(works[len(results) :], seconds, writer))
        worker.start()
        writer.close()
        try:
            while len(results) < len(works) and reader.poll(seconds):
                results.append(reader.recv())
            results += [TimeoutError()] * (len(results) < len(works))
        except EOFError:
            results.append(RuntimeError("the tool crashed"))
        finally:
            worker.kill()
            worker.join()
            reader.close()
    return results


def _serve(works: Sequence[Work], seconds: float, writer: Connection) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    for work in works:
        signal.setitimer(signal.ITIMER_REAL, seconds + 1)  # it ends this process, should the parent have died
        result = _attempt(work)
        sys.stdout.flush()
        writer.send(result)


def _attempt(work: Work) -> Result:
    """Any error becomes a built-in one, which can be pickled. Even `SystemExit` is only the tool's failure."""
    try:
        return str(work())
    except TimeoutError:
        return TimeoutError()
    except (_Interruption, KeyboardInterrupt):
        raise
    except BaseException as error:
        return RuntimeError(str(error) or type(error).__name__)

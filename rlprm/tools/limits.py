"""Stopping a plain function at its time-out. A thread cannot do that to one that holds the interpreter's lock."""

import multiprocessing
import signal
import sys
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from threading import Thread
from time import monotonic
from typing import Any

Work = Callable[[], Any]
Result = str | BaseException

_REPEAT_SECONDS = 0.05  # for a function that catches the interruption and goes on


class _Interruption(BaseException):
    """Not an `Exception`, which tools often catch."""


def run_here(work: Work, seconds: float) -> Result:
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


def run_beside(work: Work, seconds: float) -> Result:
    """In a thread. A late one cannot be killed, so it runs on; as a daemon, it does not hold up the exit."""
    results: list[Result] = []
    thread = Thread(target=lambda: results.append(_attempt(work)), daemon=True)
    thread.start()
    thread.join(seconds)
    return results[0] if results else TimeoutError()


def run_apart(works: Sequence[Work], seconds: float) -> list[Result]:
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

"""This process on its machine: its cores, its launcher, signals to stop, and the clock that counts its cost."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from time import perf_counter
from typing import Any

import psutil

_VARIABLE = "OMP_NUM_THREADS"


def lift_default_thread_limit() -> None:
    """`accelerate launch` holds even a lone process to one thread. Undo that, unless the user asked for it.

    It must be called before torch is imported.
    """
    if os.environ.get(_VARIABLE) == "1" and (launcher := launcher_of_lone_process()):
        with suppress(psutil.Error):
            if "num_cpu_threads" not in " ".join(launcher.cmdline()) and _VARIABLE not in launcher.environ():
                del os.environ[_VARIABLE]


def launcher_of_lone_process() -> psutil.Process | None:
    """The `accelerate launch` that started this process, if it started no other."""
    with suppress(psutil.Error):
        parent = None if "LOCAL_RANK" in os.environ else psutil.Process().parent()
        if parent and "accelerate launch" in " ".join(parent.cmdline()):
            return parent
    return None


@contextmanager
def on_stop_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """SIGTERM and Ctrl-C go to the handler. Only the main thread can listen for them."""
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    with ExitStack() as restore:
        for number in numbers:
            restore.callback(signal.signal, number, signal.signal(number, handler))
        yield


def device_seconds() -> float:
    """The time for which a GPU is held. Without one, the time that cores have worked, which other jobs leave alone."""
    torch = sys.modules.get("torch")  # commands that need no model start faster without it
    return perf_counter() if torch and torch.cuda.is_available() else sum(os.times()[:4])

"""How many cores a run on the CPU may use."""

import os
from contextlib import suppress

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

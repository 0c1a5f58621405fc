"""How many cores a run on the CPU may use."""

import os
from contextlib import suppress

import psutil

_VARIABLE = "OMP_NUM_THREADS"


def lift_default_thread_limit() -> None:
    """`accelerate launch` holds even a lone process to one thread. Undo that, unless the user asked for it.

    It must be called before torch is imported.
    """
    if (
        os.environ.get(_VARIABLE) != "1"
        or "LOCAL_RANK" in os.environ
        or (launcher := psutil.Process().parent()) is None
    ):
        return
    with suppress(psutil.Error):
        command = " ".join(launcher.cmdline())
        if "accelerate launch" in command and "num_cpu_threads" not in command and _VARIABLE not in launcher.environ():
            del os.environ[_VARIABLE]

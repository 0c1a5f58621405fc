"""Stages under a launcher. Each rank hands its part to a new process, which frees its GPU's memory as it ends."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from math import gcd
from pathlib import Path
from time import perf_counter
from typing import Any

import transformers
from accelerate.utils import broadcast_object_list
from accelerate.utils.other import get_free_port
from filelock import Timeout
from torch import distributed

from rlprm.runs.storage import cached

_LAUNCHER_VARIABLES = ("ACCELERATE_", "TORCHELASTIC_", "MASTER_", "LOCAL_", "GROUP_", "ROLE_", "RANK", "WORLD_SIZE")
_POLL_SECONDS = 60

Train = Callable[[int, Path | None], None]
"""Takes a rank's batch size, and saves in the folder if it is given one."""


def in_own_process(work: Callable[[], None], always: bool = False, port: int = 0, ranks: int = 1) -> None:
    """Away from the job's process group and DeepSpeed. The first `ranks` ranks' processes form a group at `port`."""
    if not always and "LOCAL_RANK" not in os.environ:
        return work()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _leave_job, (port, ranks)) as process:
        return process.submit(work).result()


def cached_together(kind: str, inputs: Any, train: Train, batch_size: int, source: Path | None) -> Path:
    """As many ranks as divide the batch train with DDP, so that their number leaves the batch as it is.

    Every rank must call it. A machine that has a cache of its own then trains again, alone.
    """

    def alone(folder: Path) -> None:
        in_own_process(partial(train, batch_size, folder))

    if not distributed.is_initialized() or (ranks := gcd(batch_size, distributed.get_world_size())) == 1:
        return cached(kind, inputs, alone, source=source)
    port = 0

    def together(folder: Path) -> float:
        nonlocal port
        start, (port,) = perf_counter(), broadcast_object_list([get_free_port()])
        in_own_process(partial(train, batch_size // ranks, folder), port=port, ranks=ranks)
        return (perf_counter() - start) * (ranks - 1)

    # The first rank sends a port if it trains, and 0 if there is no need. While another job has the lock, it sends
    # None now and then, or the others' collective call would time out.
    while distributed.get_rank() == 0:
        try:
            folder = cached(kind, inputs, together, source=source, timeout=_POLL_SECONDS)
        except Timeout:
            broadcast_object_list([None])
        else:
            if not port:
                broadcast_object_list([0])
            return folder
    while (port := broadcast_object_list([None])[0]) is None:
        pass
    if port and distributed.get_rank() < ranks:
        in_own_process(partial(train, batch_size // ranks, None), port=port, ranks=ranks)
    return cached(kind, inputs, alone, source=source)


def _leave_job(port: int, ranks: int) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    launched = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(_LAUNCHER_VARIABLES)}
    if ranks > 1:
        os.environ |= {name: launched[name] for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")}
        os.environ |= {"WORLD_SIZE": str(ranks), "MASTER_PORT": str(port)}
    elif "LOCAL_RANK" in launched:
        devices = os.environ.get("CUDA_VISIBLE_DEVICES", launched["LOCAL_RANK"]).split(",")
        os.environ["CUDA_VISIBLE_DEVICES"] = devices[int(launched["LOCAL_RANK"]) % len(devices)]
    sys.stdout = sys.stderr
    transformers.logging.disable_progress_bar()


def _die_with_parent() -> None:
    """The parent holds the cache's lock, and without it this process would race the next run."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)

"""Starting `rlprm` in processes of its own, each on its share of the machine."""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlprm.errors import UserError

Slot = dict[str, str]
"""The environment variables that confine a run."""


class Launcher:
    """`devices` holds a list of GPUs, such as "0,1", for each run at a time. Without any, `workers` share the cores."""

    def __init__(self, config_file: str | None = None, devices: Sequence[str] = (), workers: int = 1) -> None:
        if "LOCAL_RANK" in os.environ:
            raise UserError("An ablation launches its own runs. Start it with `rlprm ablate`, and give --config_file.")
        if devices and workers > 1:
            raise UserError("Each --devices is one worker. Leave out --workers.")
        if config_file and not Path(config_file).is_file():
            raise UserError(f"--config_file: there is no file {config_file}. `rlprm init` copies out the bundled ones.")
        for own in devices:
            if not re.fullmatch(r"[\w/-]+(,[\w/-]+)*", own) or ("," in own and not config_file):
                raise UserError(f"--devices {own}: write one GPU's number; or several, like 0,1, with a --config_file.")
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        count = len(devices) or workers
        threads = {"OMP_NUM_THREADS": str(max(cores // count, 1))} if count > 1 and not config_file else {}
        self.slots: list[Slot] = [threads | {"CUDA_VISIBLE_DEVICES": own} for own in devices] or [threads] * workers
        self._config_file = config_file
        self._children: set[subprocess.Popen[bytes]] = set()
        self.stopped_with = 0

    def run(self, arguments: Sequence[str], slot: Slot, log: Path, launched: bool = True) -> int:
        """Its exit status. `launched` is whether it goes under the accelerate config, if there is one."""
        launcher = []
        if self._config_file and launched:
            launcher = ["-m", "accelerate.commands.launch", "--config_file", self._config_file]
            launcher += ["--main_process_port", str(_free_port())]
            if gpus := slot.get("CUDA_VISIBLE_DEVICES"):
                launcher += ["--num_processes", str(len(gpus.split(",")))]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("ACCELERATE_")}
        environment = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "900"} | inherited | slot
        with log.open("ab") as output:
            command = [sys.executable, *launcher, "-m", "rlprm", *arguments]
            child = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        self._children.add(child)
        if self.stopped_with:  # the request came while this worker waited for a lock
            child.terminate()
        try:
            return child.wait()
        finally:
            self._children.discard(child)

    @contextmanager
    def forwarding_signals(self) -> Iterator[None]:
        """Runs are asked to save and stop, and no more are started."""
        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._stop) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _stop(self, number: int, _: Any) -> None:
        self.stopped_with = 128 + number
        for child in list(self._children):
            child.terminate()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]

"""Real launchers, and what their runs leave."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

import psutil
from loopback import free_port
from safetensors.torch import load_file

from rlprm.files.text import BUNDLED
from rlprm.runs.folder import RunFolder

WHOLE_MATRIX = os.environ.get("RLPRM_MATRIX") == "1"


def log(folder, name):
    return list(RunFolder(Path(folder)).read(f"{name}.jsonl"))


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def weights(folder):
    """The policy's, and its heads'."""
    return {
        name if file.stem.endswith("model") else f"{file.stem}.{name}": weight
        for file in Path(folder).glob("*.safetensors")
        for name, weight in load_file(file).items()
    }


def under(name):
    return ["--config_file", BUNDLED / "launch" / f"{name}.yaml", "--main_process_port", free_port()]


class Launcher(subprocess.Popen):
    def __init__(self, arguments, errors):
        command = [Path(sys.executable).with_name("accelerate"), "launch", *arguments]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": errors}
        super().__init__(list(map(str, command)), text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, **streams)
        self._errors = errors

    def finish(self, timeout=900):
        self.output = self.communicate(timeout=timeout)[0]
        self._errors.seek(0)
        self.log = self._errors.read().decode(errors="replace")
        return self.returncode

    def kill_all(self):
        with suppress(psutil.Error):
            for process in [*psutil.Process(self.pid).children(recursive=True), self]:
                process.send_signal(signal.SIGKILL)


@contextmanager
def launched(*commands):
    with ExitStack() as cleanup:
        launchers = [Launcher(arguments, cleanup.enter_context(TemporaryFile())) for arguments in commands]
        for launcher in launchers:
            cleanup.callback(lambda each=launcher: each.poll() is None and each.kill_all())
        yield launchers


def two_machines(*arguments):
    shared = under("multi_node")
    return launched(*([*shared, "--machine_rank", rank, *arguments] for rank in (0, 1)))


def accelerate_launch(*arguments):
    with launched(arguments) as (launcher,):
        assert launcher.finish() == 0, launcher.log[-6000:]
    return launcher

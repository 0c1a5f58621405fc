"""Compares mathematical expressions in a worker process, since nothing else can stop SymPy from any thread."""

import atexit
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

_FUNCTIONS = "sqrt|sin|cos|tan|log|ln|exp|pi"
_WORD = re.compile(rf"(?<![\\A-Za-z])(?!(?:{_FUNCTIONS})\b)[A-Za-z]{{3}}")
_MATHS = re.compile(
    rf"[\^=<>π√]|\b(?:{_FUNCTIONS})\b|\d[a-z]\b|\b[a-z] ?[-+*/]|[-+*/] ?[a-z]\b|\d ?[+*] ?\d|^[(\[].*,.*[)\]]$"
)
_LATEX_COMMAND = re.compile(r"\\[A-Za-z{]")


def looks_symbolic(gold: str) -> bool:
    return bool(_LATEX_COMMAND.search(gold) or (_MATHS.search(gold) and not _WORD.search(gold)))


def same_expression(answer: str, gold: str, deadline_seconds: float) -> bool:
    """Raises TimeoutError at the deadline, which does not include the time to start a worker."""
    return answer.replace(" ", "") == gold.replace(" ", "") or _worker.compare(answer, gold, deadline_seconds)


class _Worker:
    """One process, started on first use and again after it dies, that serves one thread at a time."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """A forked child must not share its parent's pipes or lock."""
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def compare(self, answer: str, gold: str, deadline_seconds: float) -> bool:
        with self._lock:
            try:
                reply = self._ask(json.dumps([answer, gold, deadline_seconds]))
            except BaseException:
                self.stop()  # An unread reply would be taken for the next request's.
                raise
            if reply:
                return bool(json.loads(reply))
            assert self._process
            status = self._process.wait()
            self.stop()
        if status == -signal.SIGALRM:
            raise TimeoutError
        raise RuntimeError(f"The symbolic checker exited with status {status} while comparing {answer!r} and {gold!r}.")

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()

    def _ask(self, request: str) -> str:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            # Run by path, unlike with multiprocessing, it imports neither this package nor the user's script.
            command = [sys.executable, "-P", str(Path(__file__).with_name("symbolic_worker.py"))]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self._process.stdin and self._process.stdout
        print(request, file=self._process.stdin, flush=True)
        return self._process.stdout.readline()


_worker = _Worker()
atexit.register(_worker.stop)
os.register_at_fork(after_in_child=_worker.forget)

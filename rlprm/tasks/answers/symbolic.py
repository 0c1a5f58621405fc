"""Compares mathematical expressions in a worker process, since nothing else can stop SymPy from any thread."""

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

# Run by path, unlike with multiprocessing, a worker imports neither this package nor the user's script.
_COMMAND = [sys.executable, "-P", str(Path(__file__).with_name("symbolic_worker.py"))]
# By process id, since a forked child must not share its parent's pipes or lock. A worker ends when its input closes.
_workers: dict[int, subprocess.Popen[str]] = {}
_locks: dict[int, threading.Lock] = {}


def looks_symbolic(gold: str) -> bool:
    return bool(_LATEX_COMMAND.search(gold) or (_MATHS.search(gold) and not _WORD.search(gold)))


def same_expression(answer: str, gold: str, deadline_seconds: float) -> bool:
    """Raises TimeoutError at the deadline, which does not include the time to start a worker."""
    if answer.replace(" ", "") == gold.replace(" ", ""):
        return True
    with _locks.setdefault(os.getpid(), threading.Lock()):
        worker = _workers.pop(os.getpid(), None)  # Put back only once its reply is read, which the next would get.
        if worker is None or worker.poll() is not None:
            worker = subprocess.Popen(_COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert worker.stdin and worker.stdout
        print(json.dumps([answer, gold, deadline_seconds]), file=worker.stdin, flush=True)
        if reply := worker.stdout.readline():
            _workers[os.getpid()] = worker
            return bool(json.loads(reply))
    worker.communicate()
    if (status := worker.returncode) == -signal.SIGALRM:
        raise TimeoutError
    raise RuntimeError(f"The symbolic checker exited with status {status} while comparing {answer!r} and {gold!r}.")

"""Compares mathematical expressions in a worker process, since nothing else can stop SymPy from any thread."""

import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
from functools import partial
from typing import Any

_FUNCTIONS = "sqrt|sin|cos|tan|log|ln|exp|pi"
_WORD = re.compile(rf"(?<![\\A-Za-z])(?!(?:{_FUNCTIONS})\b)[A-Za-z]{{3}}")
_MATHS = re.compile(
    rf"[\^=<>π√]|\b(?:{_FUNCTIONS})\b|\d[a-z]\b|\b[a-z] ?[-+*/]|[-+*/] ?[a-z]\b|\d ?[+*] ?\d|^[(\[].*,.*[)\]]$"
)
_LATEX_COMMAND = re.compile(r"\\[A-Za-z{]")
_KEYBOARD_TO_LATEX = {
    r"\*\*": "^",
    r"(?<!\\)(?:sqrt|√)(?:\(([^()]*)\)|(\d+|[a-z]\b))": r"\\sqrt{\1\2}",
    r"(?<![\\A-Za-z])(sin|cos|tan|log|ln|exp|pi)\b": r"\\\1",
    "π": r"\\pi ",
    "∞": r"\\infty ",
    "≤": r"\\le ",
    "≥": r"\\ge ",
    "≠": r"\\ne ",
    "\N{UNION}": r"\\cup ",
    "\N{DEGREE SIGN}": r"^\\circ ",
    "[\N{MULTIPLICATION SIGN}\N{MIDDLE DOT}\N{DOT OPERATOR}]": r"\\cdot ",
    "\N{DIVISION SIGN}": "/",
    "[\N{MINUS SIGN}\N{EN DASH}]": "-",
}

# Run by path, unlike with multiprocessing, a worker imports neither this package nor the user's script.
_COMMAND = [sys.executable, "-P", __file__]
# By process id, since a forked child must not share its parent's pipes or lock. A worker ends when its input closes.
_workers: dict[int, "subprocess.Popen[str]"] = {}
_locks: dict[int, threading.Lock] = {}


def looks_symbolic(gold: str) -> bool:
    return bool(_LATEX_COMMAND.search(gold) or (_MATHS.search(gold) and not _WORD.search(gold)))


def same_expression(answer: str, gold: str, deadline_seconds: float) -> bool:
    """Raises TimeoutError at the deadline, which does not include the time to start a worker."""
    if answer.replace(" ", "") == gold.replace(" ", ""):
        return True
    with _locks.setdefault(os.getpid(), threading.Lock()):
        worker = _workers.pop(os.getpid(), None)  # An interrupted one stays out, with its unread reply.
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


def _serve() -> None:
    """The worker. It answers each input line `[answer, gold, deadline]` with a line `true` or `false`."""
    from math_verify import LatexExtractionConfig, grader, parse, verify
    from sympy import Expr, Float

    def expression(text: str) -> list[object]:
        for pattern, replacement in _KEYBOARD_TO_LATEX.items():
            text = re.sub(pattern, replacement, text)
        return parse(rf"\boxed{{{text}}}", [LatexExtractionConfig()], extraction_mode="first_match", parsing_timeout=0)

    def numerically_equal(gold: Any, answer: Any, *precision: int, loosely: Any = grader.sympy_numeric_eq) -> bool:
        """math-verify's tolerance is absolute, so that any two tiny values pass. This also asks for a ratio of 1."""
        if not loosely(gold, answer, *precision):
            return False
        if not (isinstance(gold, Expr) and isinstance(answer, Expr)) or gold.is_Matrix or gold == answer:
            return True
        gold, answer = gold.doit(), answer.doit()
        if not (gold - answer).has(Float):
            return bool(gold.equals(answer))
        ratio = (answer / gold).simplify()
        return bool((gold - answer).is_zero or (ratio.is_number and ratio.is_finite and abs(ratio - 1) < 1e-4))

    grader.sympy_numeric_eq = numerically_equal  # It is applied to each member of a set, tuple or equation.
    equivalent = partial(verify, timeout_seconds=None)
    logging.disable()  # math-verify warns that its own timeouts are off.
    # With no handler the kernel ends the process, even inside a C call and even if the parent has gone.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGALRM})
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # If the parent has gone, it ends in silence.
    replies, sys.stdout = sys.stdout, sys.stderr
    equivalent(expression("x^2+2x+1"), expression("(x+1)^2"))  # Loads the parser before any deadline runs.

    for line in sys.stdin:
        answer, gold, deadline_seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_REAL, deadline_seconds)
        reply = equivalent(expression(gold), expression(answer))
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    _serve()

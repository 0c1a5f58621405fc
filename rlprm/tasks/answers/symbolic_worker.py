"""A script that answers each input line `[answer, gold, deadline]` with a line `true` or `false`."""

import json
import logging
import re
import signal
import sys
from typing import Any

from math_verify import LatexExtractionConfig, grader, parse, verify
from sympy import Expr, Float

_KEYBOARD_TO_LATEX = [
    (r"\*\*", "^"),
    (r"(?<!\\)(?:sqrt|√)(?:\(([^()]*)\)|(\d+|[a-z]\b))", r"\\sqrt{\1\2}"),
    (r"(?<![\\A-Za-z])(sin|cos|tan|log|ln|exp|pi)\b", r"\\\1"),
    ("π", r"\\pi "),
    ("∞", r"\\infty "),
    ("≤", r"\\le "),
    ("≥", r"\\ge "),
    ("≠", r"\\ne "),
    ("\N{UNION}", r"\\cup "),
    ("\N{DEGREE SIGN}", r"^\\circ "),
    ("[\N{MULTIPLICATION SIGN}\N{MIDDLE DOT}\N{DOT OPERATOR}]", r"\\cdot "),
    ("\N{DIVISION SIGN}", "/"),
    ("[\N{MINUS SIGN}\N{EN DASH}]", "-"),
]


def _expression(text: str) -> list[object]:
    for pattern, replacement in _KEYBOARD_TO_LATEX:
        text = re.sub(pattern, replacement, text)
    return parse(rf"\boxed{{{text}}}", [LatexExtractionConfig()], extraction_mode="first_match", parsing_timeout=0)


def _numerically_equal(gold: Any, answer: Any, *precision: int, loosely: Any = grader.sympy_numeric_eq) -> bool:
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


def _equivalent(answer: str, gold: str) -> bool:
    return verify(_expression(gold), _expression(answer), timeout_seconds=None)


def main() -> None:
    grader.sympy_numeric_eq = _numerically_equal  # It is applied to each member of a set, tuple or equation.
    logging.disable()  # math-verify warns that its own timeouts are off.
    # With no handler the kernel ends the process, even inside a C call and even if the parent has gone.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGALRM})
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # If the parent has gone, it ends in silence.
    replies, sys.stdout = sys.stdout, sys.stderr
    _equivalent("(x+1)^2", "x^2+2x+1")  # Loads the parser before any deadline runs.

    for line in sys.stdin:
        answer, gold, deadline_seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_REAL, deadline_seconds)
        equivalent = _equivalent(answer, gold)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(equivalent), file=replies, flush=True)


if __name__ == "__main__":
    main()

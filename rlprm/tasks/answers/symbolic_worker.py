"""A script that answers each input line `[answer, gold, deadline]` with a line `true` or `false`."""

import json
import logging
import re
import signal
import sys

from math_verify import LatexExtractionConfig, parse, verify

_KEYBOARD_TO_LATEX = [
    (r"\*\*", "^"),
    (r"(?<!\\)(?:sqrt|√)(?:\(([^()]*)\)|(\d+))", r"\\sqrt{\1\2}"),
    (r"(?<![\\A-Za-z])(sin|cos|tan|log|ln|exp|pi)\b", r"\\\1"),
    ("π", r"\\pi "),
    ("\N{MINUS SIGN}", "-"),
]


def _expression(text: str) -> list[object]:
    for pattern, replacement in _KEYBOARD_TO_LATEX:
        text = re.sub(pattern, replacement, text)
    return parse(rf"\boxed{{{text}}}", [LatexExtractionConfig()], extraction_mode="first_match", parsing_timeout=0)


def _equivalent(answer: str, gold: str) -> bool:
    return verify(_expression(gold), _expression(answer), timeout_seconds=None)


def main() -> None:
    logging.disable()  # math-verify warns that its own timeouts are off.
    # With no handler the kernel ends the process, even inside a C call and even if the parent has gone.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGALRM})
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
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

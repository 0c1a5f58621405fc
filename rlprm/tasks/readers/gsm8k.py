"""GSM8K: plain rows whose answer is a worked solution that ends in "#### 42"."""

import re
from dataclasses import replace

from rlprm.types import GoldCall, Problem

_FINAL_LINE = re.compile(r"(?:^|\s)####\s*(\S.*)\Z")
_CALCULATOR_MARK = re.compile(r"<<([^<>]*)>>")
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}\b)")


def unpack_solution(problem: Problem) -> Problem:
    """Splits such an answer into its steps, calculator marks and final value. Other problems are left as they are."""
    solution = problem.reference.answer
    if not isinstance(solution, str) or not (final := _FINAL_LINE.search(solution)):
        return problem
    reference = replace(problem.reference, answer=_THOUSANDS_COMMA.sub("", final[1]))
    if not reference.steps:
        lines = [line for line in solution[: final.start()].split("\n") if _CALCULATOR_MARK.sub("", line).strip()]
        marks = [(mark.rpartition("="), n) for n, line in enumerate(lines) for mark in _CALCULATOR_MARK.findall(line)]
        calls = (GoldCall("calculator", left, right, n) for (left, _, right), n in marks if left and left != right)
        steps = (_CALCULATOR_MARK.sub("", line).strip() for line in lines)
        reference = replace(reference, steps=tuple(steps), calls=reference.calls or tuple(calls))
    return replace(problem, reference=reference)

"""GSM8K: plain rows whose answer is a worked solution that ends in "#### 42"."""

import re
from dataclasses import replace

from rlprm.types import Problem

_FINAL_LINE = re.compile(r"(?:^|\s)####\s*(\S.*)\Z")
_CALCULATOR_MARK = re.compile(r"<<[^<>]*>>")
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}\b)")


def unpack_solution(problem: Problem) -> Problem:
    """Splits such an answer into its steps and final value. Any other problem is returned as it is."""
    solution = problem.reference.answer
    if not isinstance(solution, str) or not (final := _FINAL_LINE.search(solution)):
        return problem
    lines = _CALCULATOR_MARK.sub("", solution[: final.start()]).split("\n")
    steps = problem.reference.steps or tuple(line.strip() for line in lines if line.strip())
    return replace(
        problem, reference=replace(problem.reference, answer=_THOUSANDS_COMMA.sub("", final[1]), steps=steps)
    )

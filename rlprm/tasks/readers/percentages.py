"""Writes the value of a FinQA or ConvFinQA program as a percentage, where a bare number would be misread."""

import re
from decimal import Decimal
from math import isclose

from rlprm.tasks.answers.questions import asked_for
from rlprm.tasks.readers.values import format_number

_NUMBER = re.compile(r"-?\d*\.?\d+")
_PERCENTAGE = re.compile(r"-?(\d*\.?\d+) ?%")
_TIMES_100 = re.compile(r"divide\([^()]*\), multiply\((?:#\d+, (?:const_)?100|(?:const_)?100, #\d+)\)$")
# A quotient, or a difference of two. Dividing by a small count gives a mean, and by a rate an amount.
_RATIO = re.compile(
    r"divide\([^()]*, (?!(?:const_)?(?:[2-9]|10)\))[^(),%]*\)(?:, subtract\(#\d+, (?:#\d+|const_1)\))?$"
)
_LARGEST_RATIO = 20


def with_percent_sign(value: str, program: str, question: str, typed: str = "") -> str:
    """A ratio times 100 gets its sign. Asked for as a percentage, a ratio of 2.04 is 204%, not 2.04%.

    `typed` is an annotator's own answer, which shows when the figures were in percent already.
    """
    if not _NUMBER.fullmatch(value):
        return value
    percentage = _PERCENTAGE.fullmatch(typed.strip())
    if _TIMES_100.search(program) or (percentage and isclose(float(percentage[1]), abs(float(value)), rel_tol=0.1)):
        return f"{value}%"
    if _RATIO.search(program) and 1 <= abs(Decimal(value)) < _LARGEST_RATIO and asked_for(question).percentage:
        return f"{format_number(Decimal(value) * 100)}%"
    return value

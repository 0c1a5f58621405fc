"""FinQA's programs, such as "subtract(640, 500), divide(#0, 500)", as steps."""

import re
from collections.abc import Sequence
from decimal import Decimal
from functools import reduce

from rlprm.tasks.readers.values import format_number
from rlprm.tasks.readers.worksheet import Worksheet, steps_reaching

_SYMBOLS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "exp": "^"}
_OPERATIONS = "|".join([*_SYMBOLS, "greater", "table_sum", "table_average", "table_max", "table_min"])
_BETWEEN_CALLS = re.compile(rf"(?<=\)),\s*(?=(?:{_OPERATIONS})\()")
_CALL = re.compile(rf"({_OPERATIONS})\((.+),([^,]+)\)")  # a row's label may hold commas and brackets
_NUMBER = re.compile(r"(-?(?:\d+\.?\d*|\.\d+))(%?)")
_ANSWER_DECIMALS, _WORKING_DECIMALS = 5, 10


def program_steps(program: str, table: Sequence[Sequence[object]], answer: str) -> tuple[str, ...]:
    """No steps, unless the program runs and gives `answer`."""
    return steps_reaching(answer, _ANSWER_DECIMALS, lambda sheet: _run(program, table, sheet))


def program_value(program: str, table: Sequence[Sequence[object]] = ()) -> str | None:
    """What a program, or a bare number, comes to; None if it cannot be run."""
    try:
        value = _run(program, table, Worksheet(_WORKING_DECIMALS)) if "(" in program else _operand(program, [])
        return value if isinstance(value, str) else format_number(round(value, _ANSWER_DECIMALS))
    except (ArithmeticError, LookupError, ValueError):
        return None


def _run(program: str, table: Sequence[Sequence[object]], sheet: Worksheet) -> Decimal | str:
    results: list[Decimal | str] = []
    for text in _BETWEEN_CALLS.split(program.strip()):
        if not (call := _CALL.fullmatch(text)):
            raise ValueError(f"not an operation: {text}")
        name, first, second = (part.strip() for part in call.groups())
        if name.startswith("table_"):
            results.append(_aggregate(name.removeprefix("table_"), _row_numbers(table, first), sheet))
        elif name == "greater":
            results.append(sheet.compare(_operand(first, results), _operand(second, results)))
        else:
            results.append(sheet.calculate(_operand(first, results), _SYMBOLS[name], _operand(second, results)))
    return results[-1]


def _aggregate(name: str, numbers: Sequence[Decimal], sheet: Worksheet) -> Decimal:
    if name in ("max", "min"):
        return sheet.choose(name, numbers)
    total = reduce(lambda left, right: sheet.calculate(left, "+", right), numbers[1:], numbers[0])
    return total if name == "sum" else sheet.calculate(total, "/", Decimal(len(numbers)))


def _row_numbers(table: Sequence[Sequence[object]], label: str) -> list[Decimal]:
    """As in FinQA's own executor, the last row with the label counts, and each cell is read up to its bracket."""
    cells = {str(row[0]).strip(): row[1:] for row in table if row}[label]
    return [_number(str(cell).partition("(")[0]) for cell in cells]


def _operand(text: str, results: Sequence[Decimal | str]) -> Decimal:
    if text.startswith("#"):
        return Decimal(results[int(text[1:])])
    return _number(text.replace("const_m", "-").removeprefix("const_"))


def _number(text: str) -> Decimal:
    if not (number := _NUMBER.fullmatch(re.sub(r"[$,\s]", "", text))):
        raise ValueError(f"not a number: {text}")
    return Decimal(number[1]) / (100 if number[2] else 1)

"""FinQA's programs and TAT-QA's derivations as gold steps of one operation each, such as "640 - 500 = 140"."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import partial, reduce
from itertools import product

from rlprm.arithmetic import evaluate, format_number, operate, parse_expression, rounded, to_decimal

RawTable = Sequence[Sequence[object]]

_FINQA_DECIMALS, _TATQA_DECIMALS = 5, 2  # of their gold answers
_STEP_DECIMALS, _WORKING_DECIMALS = range(5, 13), 10
_RELATIVE_TOLERANCE = Decimal("1e-9")  # gold values were calculated in floating point
_CANNOT_RUN = (ArithmeticError, LookupError, RecursionError, ValueError)

_SYMBOLS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "exp": "^"}
_OPERATIONS = "|".join([*_SYMBOLS, "greater", "table_sum", "table_average", "table_max", "table_min"])
_BETWEEN_CALLS = re.compile(rf"(?<=\)),\s*(?=(?:{_OPERATIONS})\()")
_CALL = re.compile(rf"({_OPERATIONS})\((.+),([^,]+)\)")  # a row's label may hold commas and brackets
_NUMBER = re.compile(r"-?(?:\d+\.?\d*|\.\d+)%?")

_NOTATION = str.maketrans("[]\u2212\u2013\u00d7", "()--*", "$€£")
_ARITHMETIC = re.compile(r"[-+*/^().%\d ]{1,1000}")
_PERCENTAGE = re.compile(r"([\d.]+) *%")
_BRACKETED_NUMBER = re.compile(r"\( *([\d.]+ *%?) *\)")


class _Worksheet:
    """Calculates and writes down. Later lines use results as they were written, so every line is true on its own."""

    def __init__(self, decimals: int) -> None:
        self.decimals = decimals
        self.lines: list[str] = []

    def calculate(self, left: Decimal, symbol: str, right: Decimal) -> Decimal:
        result = rounded(operate(left, symbol, right), self.decimals)
        self.lines.append(f"{format_number(left)} {symbol} {format_number(right)} = {format_number(result)}")
        return result

    def compare(self, left: Decimal, right: Decimal) -> str:
        verdict = "yes" if left > right else "no"
        self.lines.append(f"{format_number(left)} > {format_number(right)} = {verdict}")
        return verdict

    def aggregate(self, name: str, numbers: Sequence[Decimal]) -> Decimal:
        if name in ("sum", "average"):
            total = reduce(lambda left, right: self.calculate(left, "+", right), numbers[1:], numbers[0])
            return total if name == "sum" else self.calculate(total, "/", Decimal(len(numbers)))
        result = max(numbers) if name == "max" else min(numbers)
        self.lines.append(f"{name}({', '.join(map(format_number, numbers))}) = {format_number(result)}")
        return result


def program_steps(program: str, table: RawTable, answer: str) -> tuple[str, ...]:
    """The steps of a FinQA program such as "subtract(640, 500), divide(#0, 500)"; none unless it gives `answer`."""
    return _steps_reaching(answer, _FINQA_DECIMALS, partial(_run_program, program, table))


def program_value(program: str, table: RawTable = ()) -> str | None:
    """What a program, or a bare number, comes to; None if it cannot be run."""
    with suppress(*_CANNOT_RUN):
        value = _run_program(program, table, _Worksheet(_WORKING_DECIMALS)) if "(" in program else _operand(program, [])
        return value if isinstance(value, str) else format_number(round(value, _FINQA_DECIMALS))
    return None


def derivation_steps(derivation: str, answer: str, *, is_percent: bool) -> tuple[str, ...]:
    """The steps of a TAT-QA derivation such as "($1,640 - $1,500) / $1,500", in the first reading that gives `answer`.

    The notation is ambiguous: "8%" may be 8 or 0.08, "(8)" may be 8 or -8, and a percentage's "* 100" may be left out.
    """
    text = " ".join(re.sub(r"(?<=\d),(?=\d{3})", "", derivation).translate(_NOTATION).split())
    if not _ARITHMETIC.fullmatch(text):
        return ()
    scalings = ("{}", "({}) * 100") if is_percent else ("{}",)
    for scaling, percentage, bracketed in product(scalings, (r"\1", r"\1%"), (r"(\1)", r"(-\1)")):
        expression = scaling.format(_PERCENTAGE.sub(percentage, _BRACKETED_NUMBER.sub(bracketed, text)))
        if steps := _steps_reaching(answer, _TATQA_DECIMALS, partial(_run_expression, expression)):
            return steps
    return ()


def _steps_reaching(gold: str, gold_decimals: int, work: Callable[[_Worksheet], Decimal | str]) -> tuple[str, ...]:
    """The lines of `work`, with the fewest decimals at which it rounds to `gold`; none if it fails or never does."""
    with suppress(*_CANNOT_RUN):
        for sheet in map(_Worksheet, _STEP_DECIMALS):
            if _agrees(work(sheet), gold, gold_decimals):
                return tuple(sheet.lines)
    return ()


def _agrees(result: Decimal | str, gold: str, gold_decimals: int) -> bool:
    if isinstance(result, str):
        return result == gold
    return abs(result - Decimal(gold)) <= max(Decimal(10) ** -gold_decimals / 2, abs(result) * _RELATIVE_TOLERANCE)


def _run_expression(expression: str, sheet: _Worksheet) -> Decimal:
    return evaluate(parse_expression(expression), sheet.calculate)


def _run_program(program: str, table: RawTable, sheet: _Worksheet) -> Decimal | str:
    results: list[Decimal | str] = []
    for text in _BETWEEN_CALLS.split(program.strip()):
        if not (call := _CALL.fullmatch(text)):
            raise ValueError(f"not an operation: {text}")
        name, first, second = (part.strip() for part in call.groups())
        if name.startswith("table_"):
            # As in FinQA's own executor, the last row with the label counts, and each cell is read up to its bracket.
            cells = {str(row[0]).strip(): row[1:] for row in table if row}[first]
            numbers = [_operand(str(cell).partition("(")[0], []) for cell in cells]
            results.append(sheet.aggregate(name.removeprefix("table_"), numbers))
        elif name == "greater":
            results.append(sheet.compare(_operand(first, results), _operand(second, results)))
        else:
            results.append(sheet.calculate(_operand(first, results), _SYMBOLS[name], _operand(second, results)))
    return results[-1]


def _operand(text: str, results: Sequence[Decimal | str]) -> Decimal:
    if text.startswith("#"):
        return Decimal(results[int(text[1:])])
    if not _NUMBER.fullmatch(number := re.sub(r"^const_|[$,\s]", "", text.replace("const_m", "-"))):
        raise ValueError(f"not a number: {text}")
    return to_decimal(number)

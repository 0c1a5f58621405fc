"""Gold derivations written as one operation a line, such as "640 - 500 = 140"."""

import ast
import operator
import re
from collections.abc import Callable, Sequence
from decimal import ROUND_HALF_UP, Decimal
from functools import partial, reduce
from itertools import product

from rlprm.tasks.readers.columns import format_number

_OPERATORS: dict[str, Callable[[Decimal, Decimal], Decimal]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "^": operator.pow,
}
_FEWEST_DECIMALS = 5
_MOST_DECIMALS = 12
_RELATIVE_TOLERANCE = Decimal("1e-9")  # gold values were calculated in floating point


class Worksheet:
    """Calculates and writes down. Later lines use results as they were written, so every line is true on its own."""

    def __init__(self, decimals: int) -> None:
        self.decimals = decimals
        self.lines: list[str] = []

    def calculate(self, left: Decimal, symbol: str, right: Decimal) -> Decimal:
        result = _OPERATORS[symbol](left, right).quantize(Decimal(10) ** -self.decimals, ROUND_HALF_UP)
        self.lines.append(f"{format_number(left)} {symbol} {format_number(right)} = {format_number(result)}")
        return result

    def compare(self, left: Decimal, right: Decimal) -> str:
        verdict = "yes" if left > right else "no"
        self.lines.append(f"{format_number(left)} > {format_number(right)} = {verdict}")
        return verdict

    def choose(self, name: str, numbers: Sequence[Decimal]) -> Decimal:
        result = {"max": max, "min": min}[name](numbers)
        self.lines.append(f"{name}({', '.join(map(format_number, numbers))}) = {format_number(result)}")
        return result


def steps_reaching(gold: str, gold_decimals: int, work: Callable[[Worksheet], Decimal | str]) -> tuple[str, ...]:
    """The lines of `work`, with the fewest decimals at which it rounds to `gold`; none if it fails or never does."""
    for decimals in range(_FEWEST_DECIMALS, _MOST_DECIMALS + 1):
        sheet = Worksheet(decimals)
        try:
            if _agrees(work(sheet), gold, gold_decimals):
                return tuple(sheet.lines)
        except (ArithmeticError, LookupError, RecursionError, ValueError):
            break
    return ()


def _agrees(result: Decimal | str, gold: str, gold_decimals: int) -> bool:
    if isinstance(result, str):
        return result == gold
    tolerance = max(Decimal(10) ** -gold_decimals / 2, abs(result) * _RELATIVE_TOLERANCE)
    return abs(result - Decimal(gold)) <= tolerance


_FINQA_SYMBOLS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "exp": "^"}
_OPERATIONS = "|".join([*_FINQA_SYMBOLS, "greater", "table_sum", "table_average", "table_max", "table_min"])
_BETWEEN_CALLS = re.compile(rf"(?<=\)),\s*(?=(?:{_OPERATIONS})\()")
_CALL = re.compile(rf"({_OPERATIONS})\((.+),([^,]+)\)")  # a row's label may hold commas and brackets
_NUMBER = re.compile(r"(-?(?:\d+\.?\d*|\.\d+))(%?)")
_FINQA_DECIMALS, _WORKING_DECIMALS = 5, 10


def program_steps(program: str, table: Sequence[Sequence[object]], answer: str) -> tuple[str, ...]:
    """No steps, unless the program runs and gives `answer`."""
    return steps_reaching(answer, _FINQA_DECIMALS, lambda sheet: _run(program, table, sheet))


def program_value(program: str, table: Sequence[Sequence[object]] = ()) -> str | None:
    """What a program, or a bare number, comes to; None if it cannot be run."""
    try:
        value = _run(program, table, Worksheet(_WORKING_DECIMALS)) if "(" in program else _operand(program, [])
        return value if isinstance(value, str) else format_number(round(value, _FINQA_DECIMALS))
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
            results.append(sheet.calculate(_operand(first, results), _FINQA_SYMBOLS[name], _operand(second, results)))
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


_SYMBOLS: dict[type[ast.operator], str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "^"}
_NOTATION = str.maketrans({"[": "(", "]": ")", "^": "**", "\u2212": "-", "\u2013": "-", "\u00d7": "*"})
_DECORATION = re.compile(r"[$€£]|(?<=\d),(?=\d{3})")
_ARITHMETIC = re.compile(r"[-+*/().%\d ]{1,1000}")
_PERCENTAGE = re.compile(r"([\d.]+) *%")
_BRACKETED_NUMBER = re.compile(r"\( *([\d.]+ *%?) *\)")
_TATQA_DECIMALS = 2


def derivation_steps(derivation: str, answer: str, *, is_percent: bool) -> tuple[str, ...]:
    """The steps of the first reading that gives `answer`, if any does.

    The notation is ambiguous: "8%" may be 8 or 0.08, "(8)" may be 8 or -8, and a percentage's "* 100" may be left out.
    """
    text = " ".join(_DECORATION.sub("", derivation).translate(_NOTATION).split())
    if not _ARITHMETIC.fullmatch(text):
        return ()
    scalings = (False, True) if is_percent else (False,)
    for times_100, percentage, bracketed in product(scalings, (r"\1", r"\1e-2"), (r"(\1)", r"(-\1)")):
        expression = _PERCENTAGE.sub(percentage, _BRACKETED_NUMBER.sub(bracketed, text))
        try:
            tree = ast.parse(f"({expression}) * 100" if times_100 else expression, mode="eval")
        except (SyntaxError, RecursionError, MemoryError):
            continue
        if steps := steps_reaching(answer, _TATQA_DECIMALS, partial(_evaluate, tree.body)):
            return steps
    return ()


def _evaluate(node: ast.expr, sheet: Worksheet) -> Decimal:
    match node:
        case ast.Constant(value=int() | float() as number):
            return Decimal(str(number))
        case ast.UnaryOp(op=ast.UAdd(), operand=operand):
            return _evaluate(operand, sheet)
        case ast.UnaryOp(op=ast.USub(), operand=ast.BinOp() as operand):
            return sheet.calculate(_evaluate(operand, sheet), "*", Decimal(-1))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluate(operand, sheet)
        case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _SYMBOLS:
            return sheet.calculate(_evaluate(left, sheet), _SYMBOLS[type(operator)], _evaluate(right, sheet))
    raise ValueError(f"not arithmetic: {ast.unparse(node)}")

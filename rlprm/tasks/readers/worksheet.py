"""Gold derivations written as one operation a line, such as "640 - 500 = 140"."""

import operator
from collections.abc import Callable, Sequence
from decimal import ROUND_HALF_UP, Decimal

from rlprm.tasks.readers.values import format_number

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

"""The arithmetic in a line of a worked solution, bare ("812 - 790 = 22") or within prose."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal

from rlprm.tasks.generated.arithmetic import OPERATORS, rounds_to, show

# A minus that follows a number or a word is an operator or a hyphen, not a sign.
_NUMBER = re.compile(r"((?:(?<![\w)%])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+))")
_SIGN = re.compile(r"\s*([-+*/=x\N{MULTIPLICATION SIGN}\N{DIVISION SIGN}])\s*\$?")
_NAME = re.compile(r"[^=]*[^\W\d_]{2}\s*=\s*\$?")  # as in "Late fee = 2 * 3 = 6"; one letter would be algebra
_SYNONYMS = {"x": "*", "\N{MULTIPLICATION SIGN}": "*", "\N{DIVISION SIGN}": "/"}


@dataclass(frozen=True)
class Equation:
    """Positions among a line's numbers. The operands run from `first` up to the result."""

    first: int
    result: int

    @property
    def operands(self) -> range:
        return range(self.first, self.result)


@dataclass(frozen=True)
class Line:
    """Text cut at its numbers, so that they can be changed and all else kept as written."""

    numbers: tuple[str, ...]
    gaps: tuple[str, ...]
    """The text before each number, and after the last."""

    @classmethod
    def parse(cls, text: str) -> "Line":
        parts = _NUMBER.split(text)
        return cls(tuple(parts[1::2]), tuple(parts[::2]))

    def __str__(self) -> str:
        return "".join(gap + number for gap, number in zip(self.gaps, (*self.numbers, ""), strict=True))

    @property
    def values(self) -> list[Decimal]:
        return [Decimal(number.replace(",", "")) for number in self.numbers]

    def sign_before(self, position: int) -> str | None:
        sign = _SIGN.fullmatch(self.gaps[position]) if position else None
        return _SYNONYMS.get(sign[1], sign[1]) if sign else None

    def with_values(self, values: Mapping[int, Decimal]) -> "Line":
        numbers = list(self.numbers)
        for position, value in values.items():
            numbers[position] = f"{Decimal(show(value)):,f}" if "," in numbers[position] else show(value)
        return Line(tuple(numbers), self.gaps)

    def with_sign(self, position: int, symbol: str) -> "Line":
        gap = re.sub(r"[^\s$]", symbol, self.gaps[position])
        return Line(self.numbers, (*self.gaps[:position], gap, *self.gaps[position + 1 :]))

    def evaluate(self, equation: Equation) -> Decimal:
        """The exact value of the left side. Raises ArithmeticError when it has none."""
        values = self.values
        terms = [values[equation.first]]
        for position in equation.operands[1:]:
            symbol = str(self.sign_before(position))
            if symbol in "*/":
                terms[-1] = OPERATORS[symbol](terms[-1], values[position])
            else:
                terms.append(values[position] if symbol == "+" else -values[position])
        return sum(terms, Decimal(0))

    def equations(self) -> list[Equation]:
        """The line's equations, or none unless every one of them is plain and true.

        Brackets, units and algebra would otherwise be misread as plain arithmetic on part of an expression.
        """
        found = [equation for equation in self._runs() if self._holds(equation)]
        is_named = bool(found) and found[0].first == 0 and bool(_NAME.fullmatch(self.gaps[0]))
        return found if len(found) + is_named == "".join(self.gaps).count("=") else []

    def _runs(self) -> Iterator[Equation]:
        first = 0
        for position in range(1, len(self.numbers)):
            sign = self.sign_before(position)
            if sign == "=" and position - first > 1:
                yield Equation(first, position)
            if sign not in OPERATORS:
                first = position

    def _holds(self, equation: Equation) -> bool:
        try:
            return rounds_to(self.evaluate(equation), self.values[equation.result])
        except ArithmeticError:
            return False

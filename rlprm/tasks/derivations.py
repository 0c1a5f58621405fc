"""Mistakes in any gold derivation that holds plain arithmetic, bare or within prose, carried forward to its answer."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from random import Random
from typing import NamedTuple

from rlprm import arithmetic
from rlprm.arithmetic import COMMUTATIVE, SYMBOLS, decimal_places, format_number, rounded, rounds_to
from rlprm.types import Problem

CONSPICUOUS_SHARE = 0.15
"""How often a mistake is kept although its result is negative, inexact or far too large, as a policy's often is."""
_SLIPPING_DIGITS = 3
"""Only this many leading digits slip: a change further down would pass for rounding."""
_NEIGHBOURS = 8
"""How many of the context's figures on each side of the right one may be taken for it."""
_YEARS = range(1950, 2050)
# Wrong results are rounded as the readers and the prose solutions round right ones.
_BARE_DECIMALS = 5
_PROSE_DECIMALS = 2

# A minus that follows a number or a word is an operator or a hyphen, not a sign.
_NUMBER = re.compile(rf"((?:(?<![\w)%])-)?{arithmetic.NUMBER})")
_SIGN = re.compile(r"\s*([-+*/=x\N{MULTIPLICATION SIGN}\N{DIVISION SIGN}])\s*\$?")
_NAME = re.compile(r"[^=]*[^\W\d_]{2}\s*=\s*\$?")  # as in "Late fee = 2 * 3 = 6"; one letter would be algebra
_SYNONYMS = {"x": "*", "\N{MULTIPLICATION SIGN}": "*", "\N{DIVISION SIGN}": "/"}


class Equation(NamedTuple):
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
        return [arithmetic.to_decimal(number) for number in self.numbers]

    def sign_before(self, position: int) -> str | None:
        sign = _SIGN.fullmatch(self.gaps[position]) if position else None
        return _SYNONYMS.get(sign[1], sign[1]) if sign else None

    def with_values(self, values: Mapping[int, Decimal]) -> "Line":
        numbers = list(self.numbers)
        for position, value in values.items():
            digits = format_number(value)
            numbers[position] = f"{Decimal(digits):,f}" if "," in numbers[position] else digits
        return Line(tuple(numbers), self.gaps)

    def with_sign(self, position: int, symbol: str) -> "Line":
        gap = re.sub(r"[^\s$]", symbol, self.gaps[position])
        return Line(self.numbers, (*self.gaps[:position], gap, *self.gaps[position + 1 :]))

    def evaluate(self, equation: Equation) -> Decimal:
        """The exact value of the left side. Raises ArithmeticError when it has none."""
        figures = [f"{value:f}" for value in self.values]
        rest = [f"{self.sign_before(position)} {figures[position]}" for position in equation.operands[1:]]
        return arithmetic.evaluate(arithmetic.parse_expression(" ".join([figures[equation.first], *rest])))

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
            if sign not in SYMBOLS:
                first = position

    def _holds(self, equation: Equation) -> bool:
        try:
            return rounds_to(self.evaluate(equation), self.values[equation.result])
        except (ArithmeticError, RecursionError, ValueError):  # The last two are for a sum of a thousand terms.
            return False


class Derivation:
    def __init__(self, problem: Problem) -> None:
        self.query = problem.query
        self.lines = [Line.parse(step) for step in problem.reference.steps]
        self.equations = [line.equations() for line in self.lines]
        answer = problem.reference.answer
        self.answer = Line.parse(answer if isinstance(answer, str) else "")
        # Each line's last equation, whose result is the one that later lines take up.
        self._sites = [(index, equations[-1]) for index, equations in enumerate(self.equations) if equations]
        self._is_prose = any(character.isalpha() for line in self.lines for gap in line.gaps for character in gap)

    @property
    def is_corruptible(self) -> bool:
        """Whether some mistake can be carried all the way to a wrong answer."""
        return any(
            self._carry_forward(index, wrong)
            for index, equation in reversed(self._sites)
            for wrong in self._wrong_results(self.lines[index], equation)
        )

    def plant_mistake(self, rng: Random) -> tuple[list[str], int, str]:
        """The lines of a solution with one mistake, its index and its type. The derivation must be corruptible."""
        kinds = [
            ("row", self._other_figures),
            ("formula", self._other_operators),
            ("formula", self._swapped_operands),
            ("arithmetic", self._wrong_results),
        ]
        while True:
            # Most wrong programs for real reports take the wrong figures.
            [(error, variants)] = rng.choices(kinds, weights=(4, 2, 2, 1.5))
            index, equation = rng.choice(self._sites)
            right = self.lines[index]
            lines = list(variants(right, equation))
            if rng.random() >= CONSPICUOUS_SHARE:
                lines = [line for line in lines if _is_inconspicuous(line, right, equation)]
            if lines and (solution := self._carry_forward(index, rng.choice(lines))):
                return solution, index, error

    @cached_property
    def _decimals(self) -> int:
        written = (decimal_places(self.lines[index].values[equation.result]) for index, equation in self._sites)
        return max(_PROSE_DECIMALS if self._is_prose else _BARE_DECIMALS, *written)

    @cached_property
    def _figures(self) -> list[Decimal]:
        """The problem's own figures in reading order, unsigned, since reports bracket their negatives."""
        text = Line.parse(f"{self.query.context}\n{self.query.question}")
        numbers = zip(text.numbers, text.values, strict=True)
        return [abs(value) for number, value in numbers if not (number.isdigit() and int(value) in _YEARS)]

    def _other_figures(self, line: Line, equation: Equation) -> Iterator[Line]:
        barred = {abs(line.values[position]) for position in equation.operands}
        if not self._is_prose and line.sign_before(equation.first + 1) in COMMUTATIVE:
            # Taking a later term of a bare sum or product early is only a change of order.
            barred |= {abs(value) for other in self.lines for value in other.values}
        for position in equation.operands:
            value = line.values[position]
            if abs(value) in self._figures:
                found = self._figures.index(abs(value))
                for figure in self._figures[max(0, found - _NEIGHBOURS) : found + _NEIGHBOURS + 1]:
                    if figure not in barred and resembles(figure, abs(value)):
                        yield from self._recomputed(line.with_values({position: figure.copy_sign(value)}), equation)

    def _other_operators(self, line: Line, equation: Equation) -> Iterator[Line]:
        for position in equation.operands[1:]:
            for symbol in SYMBOLS:
                if symbol != line.sign_before(position):
                    yield from self._recomputed(line.with_sign(position, symbol), equation)

    def _swapped_operands(self, line: Line, equation: Equation) -> Iterator[Line]:
        for position in equation.operands[1:]:
            if line.sign_before(position) not in COMMUTATIVE:
                left, right = line.values[position - 1 : position + 1]
                yield from self._recomputed(line.with_values({position - 1: right, position: left}), equation)

    def _wrong_results(self, line: Line, equation: Equation) -> Iterator[Line]:
        result, exact = line.values[equation.result], line.evaluate(equation)
        return (line.with_values({equation.result: slip}) for slip in slips(result, exact))

    def _recomputed(self, line: Line, equation: Equation) -> Iterator[Line]:
        """The line with its result made right for its operands, unless there is no such result."""
        with suppress(ArithmeticError):
            yield line.with_values({equation.result: rounded(line.evaluate(equation), self._decimals)})

    def _carry_forward(self, index: int, wrong: Line) -> list[str] | None:
        """The solution that builds on `wrong`; None if that cannot be written or still gives the gold answer."""
        position = self.equations[index][-1].result
        changes = {self.lines[index].values[position]: wrong.values[position]}
        lines = [*self.lines[:index], wrong]
        for original, equations in zip(self.lines[index + 1 :], self.equations[index + 1 :], strict=True):
            line = self._follow(original, equations, changes)
            if line is None:
                return None
            lines.append(line)
        answer = self._answer_after(changes)
        return None if answer is None else [*map(str, lines), f"Answer: {answer}"]

    def _follow(self, original: Line, equations: list[Equation], changes: dict[Decimal, Decimal]) -> Line | None:
        """The line with changed results put in and its own recomputed, which `changes` then gains."""
        if not equations:
            return None if changes.keys() & original.values else original
        line, results = original, {equation.result: equation for equation in equations}
        for position, value in enumerate(original.values):
            if position not in results:
                line = line.with_values({position: changes[value]}) if value in changes else line
            elif any(line.values[operand] != original.values[operand] for operand in results[position].operands):
                recomputed = next(self._recomputed(line, results[position]), None)
                if recomputed is None:
                    return None
                line, changes[value] = recomputed, recomputed.values[position]
            else:
                changes.pop(value, None)  # Derived afresh, so later mentions mean this one.
        return line

    def _answer_after(self, changes: dict[Decimal, Decimal]) -> Line | None:
        """The gold answer with its number changed, keeping its unit and its rounding."""
        index, equation = self._sites[-1]
        result = self.lines[index].values[equation.result]
        if len(self.answer.numbers) != 1 or result not in changes:
            return None
        [gold] = self.answer.values
        for factor in (1, 100) if "%" in self.answer.gaps[-1] else (1,):
            if rounds_to(result * factor, gold):
                wrong = changes[result] * factor
                if result * factor != gold:
                    wrong = Decimal(f"{wrong:.{decimal_places(gold)}f}")
                return None if wrong == gold else self.answer.with_values({0: wrong})
        return None


def _is_inconspicuous(wrong: Line, right: Line, equation: Equation) -> bool:
    """Whether the result is of the right size, and whole if the right one is. Real changes may have either sign."""
    result, gold = wrong.values[equation.result], right.values[equation.result]
    return resembles(abs(result), abs(gold)) and (gold % 1 != 0 or result % 1 == 0)


def slips(value: Decimal, exact: Decimal | None = None) -> list[Decimal]:
    """Miscalculations that are as round as the value: one leading digit off by one or two.

    If the value was rounded from `exact`, rounding a tie the other way is not among them.
    """
    exact = value if exact is None else exact
    lowest = int(value.normalize().as_tuple().exponent)
    places = range(max(lowest, value.adjusted() + 1 - _SLIPPING_DIGITS), value.adjusted() + 1)
    candidates = (value + Decimal(offset).scaleb(place) for place in places for offset in (-2, -1, 1, 2))
    same_sign = (slip for slip in candidates if slip and slip.is_signed() == value.is_signed())
    return [slip for slip in same_sign if abs(slip - exact) > abs(value - exact)]


def resembles(wrong: Decimal, right: Decimal) -> bool:
    """Whether a wrong result has the sign and roughly the size of the right one, so its looks give nothing away."""
    return wrong * right > 0 and abs(right) / 20 <= abs(wrong) <= abs(right) * 20

"""Mistakes in any gold derivation that holds plain arithmetic, carried forward to its answer."""

from collections.abc import Iterator
from decimal import Decimal
from functools import cached_property
from random import Random

from rlprm.tasks.equations import Equation, Line
from rlprm.tasks.generated.arithmetic import (
    COMMUTATIVE,
    OPERATORS,
    decimal_places,
    resembles,
    rounded,
    rounds_to,
    slips,
)
from rlprm.tasks.generated.mistakes import CONSPICUOUS_SHARE
from rlprm.types import Problem

_NEIGHBOURS = 8
"""How many of the report's figures on each side of the right one may be taken for it."""
_YEARS = range(1950, 2050)
# Wrong results are rounded as the readers and the prose solutions round right ones.
_BARE_DECIMALS = 5
_PROSE_DECIMALS = 2


class Derivation:
    def __init__(self, problem: Problem) -> None:
        self.query = problem.query
        self.lines = [Line.parse(step) for step in problem.reference.steps]
        self.equations = [line.equations() for line in self.lines]
        answer = problem.reference.answer
        self.answer = Line.parse(answer if isinstance(answer, str) else "")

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
    def _sites(self) -> list[tuple[int, Equation]]:
        """Each line's last equation, whose result is the one that later lines take up."""
        return [(index, equations[-1]) for index, equations in enumerate(self.equations) if equations]

    @cached_property
    def _is_prose(self) -> bool:
        return any(character.isalpha() for line in self.lines for gap in line.gaps for character in gap)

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
            for symbol in OPERATORS:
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
        try:
            result = rounded(line.evaluate(equation), self._decimals)
        except ArithmeticError:
            return
        yield line.with_values({equation.result: result})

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

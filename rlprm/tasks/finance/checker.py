"""The exact answer key for a generated problem's steps. It reads gold, so it labels and audits; it is not a PRM."""

import re
from collections.abc import Sequence
from decimal import Decimal

from rlprm.arithmetic import COMMUTATIVE, KEYBOARD_SYMBOLS, decimal_places, rounds_to, to_decimal
from rlprm.tasks.finance.case import Calculation, Case, Formula, Operand, Term
from rlprm.types import Problem

# Lengths are bounded so that a policy's runaway digits stay within Decimal's precision.
_NUMBER = r"-?(?:\d{1,3}(?:,\d{3}){1,4}|\d{1,15})(?:\.\d{1,12})?%?"
_FIGURES = re.compile(rf"({_NUMBER}) ?([-+*/]) ?({_NUMBER})")
# A minus needs its spaces, or "short-term debt" would hold one.
_NAMED_OPERATOR = re.compile(r"([+*/]|(?<= )-(?= ))")
_DATED_NAME = re.compile(r"(.+?) (?:in )?\(?((?:19|20)\d\d)\)?")
_ANSWER = re.compile(r"answer ?:(.*)", re.IGNORECASE)


def check_steps(problem: Problem, steps: Sequence[str]) -> list[str | None]:
    """Each step's error type, or None when it is right given the steps before it.

    Carrying a wrong result forward faithfully is not a new error. A step of several lines gets its first error.
    """
    marker = _Marker(Case.of(problem))
    errors = []
    for step in steps:
        lines = [line for line in step.splitlines() if line.strip()] or [step]
        found = [marker.mark(line) for line in lines]
        errors.append(next(filter(None, found), None))
    return errors


class _Marker:
    """Reads a solution line by line, remembering the results that it has claimed."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.catalogue = case.formula.catalogue
        self.plan = {formula.name: formula for formula in case.formula.steps}
        self.results: dict[str, Decimal] = {}
        self.last_name: str | None = None
        self.answered = False

    def mark(self, line: str) -> str | None:
        line = " ".join(line.translate(KEYBOARD_SYMBOLS).split())
        if self.answered:
            return "logic"
        if answer := _ANSWER.fullmatch(line):
            self.answered = True
            return None if _number(answer[1]) in self._possible_answers() else "logic"
        label, *sides = (part.strip() for part in line.split("="))
        if not sides or (result := _number(sides[-1])) is None:
            return "logic"
        name = self._term(label, result).name
        is_repeat = self.results.get(name) == result
        error = "logic" if is_repeat else self._step_error(name, sides, result)
        self.results[name], self.last_name = result, name  # Later steps may build on it, however it was reached.
        return error

    def _term(self, label: str, value: Decimal) -> Term:
        name, year = label.strip().lower(), None
        if dated := _DATED_NAME.fullmatch(name):
            name, year = dated[1], int(dated[2])
        return Term(self.catalogue.spellings.get(name, name), value, year)

    def _possible_answers(self) -> list[Decimal]:
        """The target's result, or the last one if its step was already faulted for computing something else."""
        names = [self.case.formula.name]
        if self.last_name is not None and self.last_name not in self.plan:
            names.append(self.last_name)
        return [self.results[name] for name in names if name in self.results]

    def _step_error(self, name: str, sides: Sequence[str], result: Decimal) -> str | None:
        """The sides should be the operation in words, the same in figures, and the result."""
        words = _NAMED_OPERATOR.split(sides[0])
        if len(sides) != 3 or len(words) != 3 or not (figures := _FIGURES.fullmatch(sides[1])):
            return "logic"
        if words[1] != figures[2]:
            return "formula"
        if name not in self.plan:
            # While an intermediate is missing, a stray step is a wrong attempt at it; afterwards it is irrelevant.
            missing = any(formula.name not in self.results for formula in self.case.formula.steps[:-1])
            return "formula" if missing else "logic"
        left, right = self._term(words[0], to_decimal(figures[1])), self._term(words[2], to_decimal(figures[3]))
        step = Calculation(name, left, figures[2], right, result)
        decimals = max(self.case.decimals, decimal_places(result))
        adds_up = (step.symbol != "/" or right.value != 0) and rounds_to(step.exact, result, decimals)
        return self._operation_error(step, self.plan[name]) or (None if adds_up else "arithmetic")

    def _operation_error(self, step: Calculation, formula: Formula) -> str | None:
        if step.symbol != formula.symbol:
            return "formula"
        left, right = step.terms
        error, swapped_error = self._terms_error(left, right, formula), self._terms_error(right, left, formula)
        if step.symbol not in COMMUTATIVE:
            return "formula" if error and not swapped_error else error
        # The names and the figures may be commuted independently.
        crossed = left._replace(value=right.value), right._replace(value=left.value)
        crossed_errors = [self._terms_error(a, b, formula) for a, b in (crossed, crossed[::-1])]
        if None in (error, swapped_error, *crossed_errors):
            return None
        return swapped_error if error == "formula" else error

    def _terms_error(self, left: Term, right: Term, formula: Formula) -> str | None:
        if not (self._names(left, formula.left) and self._names(right, formula.right)):
            return "formula"
        is_base = formula.symbol == "/" and formula.right.lag > 0
        return self._figure_error(left, formula.left) or self._figure_error(right, formula.right, is_base)

    def _names(self, term: Term, operand: Operand) -> bool:
        """Whether the term is the right sort of thing for the operand, whatever its figure."""
        if operand.kind == "rule":
            return term.name in self.catalogue.rules or _number(term.name) is not None
        is_stand_in = term.name in self.results and term.name not in self.plan and operand.name not in self.results
        return term.name == operand.name or (operand.kind == "quantity" and is_stand_in)

    def _figure_error(self, term: Term, operand: Operand, is_base: bool = False) -> str | None:
        match operand.kind:
            case "constant":
                return None if term.value == operand.scale[0] else "formula"
            case "rule":
                cites_it = term.name == operand.name or _number(term.name) == term.value
                return None if cites_it and term.value == operand.scale[0] else "rule"
            case "quantity":
                return None if self.results.get(term.name) == term.value else "logic"
            case "item":
                return self._reading_error(term, self.case.asked_year - operand.lag, is_base)

    def _reading_error(self, term: Term, year: int, is_base: bool) -> str | None:
        if term.year not in (None, year):
            years_read = [term.year]
        elif term.value == self.case.figure(term.name, year):
            return None
        else:
            years_read = [other for other in self.case.years if self.case.figure(term.name, other) == term.value]
        if is_base and self.case.asked_year in years_read:
            return "base"
        return "year" if years_read else "row"


def _number(text: str) -> Decimal | None:
    text = text.strip().removesuffix(".")
    return to_decimal(text) if re.fullmatch(_NUMBER, text) else None

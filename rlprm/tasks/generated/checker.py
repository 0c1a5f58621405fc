"""The exact answer key for a generated problem's steps. It reads gold, so it labels and audits; it is not a PRM."""

from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal

from rlprm.tasks.generated.arithmetic import COMMUTATIVE, rounds_to
from rlprm.tasks.generated.case import Case
from rlprm.tasks.generated.catalogue import Operand, Quantity
from rlprm.tasks.generated.steps import FinalAnswer, MalformedStep, Step, Term, parse_line, parse_number
from rlprm.types import Problem

ERROR_TYPES = ("formula", "rule", "row", "year", "base", "logic", "arithmetic")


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
        self.plan = {quantity.name: quantity for quantity in case.formula.steps}
        self.results: dict[str, Decimal] = {}
        self.last_name: str | None = None
        self.answered = False

    def mark(self, text: str) -> str | None:
        line = parse_line(text, self.case.formula.catalogue.spellings)
        if line is None or self.answered:
            return "logic"
        if isinstance(line, FinalAnswer):
            self.answered = True
            return None if line.result in self._possible_answers() else "logic"
        error = self._step_error(line)
        self.results[line.name], self.last_name = line.result, line.name
        return error

    def _possible_answers(self) -> list[Decimal]:
        """The target's result, or the last one if its step was already faulted for computing something else."""
        names = [self.case.formula.target.name]
        if self.last_name is not None and self.last_name not in self.plan:
            names.append(self.last_name)
        return [self.results[name] for name in names if name in self.results]

    def _step_error(self, step: Step | MalformedStep) -> str | None:
        if self.results.get(step.name) == step.result:
            return "logic"
        if isinstance(step, MalformedStep):
            return "formula" if step.mixed_operators else "logic"
        if step.name not in self.plan:
            # While an intermediate is missing, a stray step is a wrong attempt at it; afterwards it is irrelevant.
            missing = any(quantity.name not in self.results for quantity in self.case.formula.steps[:-1])
            return "formula" if missing else "logic"
        return self._operation_error(step, self.plan[step.name]) or self._arithmetic_error(step)

    def _operation_error(self, step: Step, quantity: Quantity) -> str | None:
        if step.symbol != quantity.symbol:
            return "formula"
        left, right = step.terms
        error, swapped_error = self._terms_error(left, right, quantity), self._terms_error(right, left, quantity)
        if step.symbol not in COMMUTATIVE:
            return "formula" if error and not swapped_error else error
        # The names and the figures may be commuted independently.
        crossed = replace(left, value=right.value), replace(right, value=left.value)
        crossed_errors = [self._terms_error(a, b, quantity) for a, b in (crossed, crossed[::-1])]
        if None in (error, swapped_error, *crossed_errors):
            return None
        return swapped_error if error == "formula" else error

    def _terms_error(self, left: Term, right: Term, quantity: Quantity) -> str | None:
        if not (self._names(left, quantity.left) and self._names(right, quantity.right)):
            return "formula"
        is_base = quantity.symbol == "/" and quantity.right.lag > 0
        return self._figure_error(left, quantity.left) or self._figure_error(right, quantity.right, is_base)

    def _names(self, term: Term, operand: Operand) -> bool:
        """Whether the term is the right sort of thing for the operand, whatever its figure."""
        if operand.kind == "rule":
            return term.name in self.case.formula.catalogue.rules or parse_number(term.name) is not None
        is_stand_in = term.name in self.results and term.name not in self.plan and operand.name not in self.results
        return term.name == operand.name or (operand.kind == "quantity" and is_stand_in)

    def _figure_error(self, term: Term, operand: Operand, is_base: bool = False) -> str | None:
        match operand.kind:
            case "constant":
                return None if term.value == operand.scale[0] else "formula"
            case "rule":
                cites_it = term.name == operand.name or parse_number(term.name) == term.value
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

    def _arithmetic_error(self, step: Step) -> str | None:
        if step.symbol == "/" and not step.right.value:
            return "arithmetic"
        return None if rounds_to(step.exact, step.result, self.case.decimals) else "arithmetic"

"""A generated problem's facts, from which its table, its solution and its answer key all follow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from rlprm.errors import UserError
from rlprm.tasks.generated.catalogue import DOMAINS, Formula, Operand, Quantity, load_catalogue
from rlprm.tasks.generated.steps import Step, Term, capitalised
from rlprm.types import Problem


def is_generated(problem: Problem) -> bool:
    return problem.reference.truth.get("task") in DOMAINS


@dataclass(frozen=True)
class Case:
    formula: Formula
    asked_year: int
    years: Sequence[int]
    rows: Mapping[str, Sequence[int]]
    """Each item's figures, in the order of `years`."""
    decimals: int
    """Every step's result is rounded to this many."""

    @classmethod
    def of(cls, problem: Problem) -> "Case":
        if not is_generated(problem):
            raise UserError(f"Problem '{problem.id}' has no exact step truth. Use generated problems.")
        truth = problem.reference.truth
        formula = load_catalogue(truth["task"]).formulas[truth["formula"]]
        rows = dict(zip(truth["items"], truth["figures"], strict=True))
        return cls(formula, truth["asked_year"], truth["years"], rows, truth["decimals"])

    def truth(self) -> dict[str, Any]:
        # Lists and not a mapping by item, so that every problem has the same schema in an Arrow table.
        return {
            "task": self.formula.domain,
            "formula": self.formula.id,
            "asked_year": self.asked_year,
            "years": list(self.years),
            "items": list(self.rows),
            "figures": [list(figures) for figures in self.rows.values()],
            "decimals": self.decimals,
        }

    def table(self) -> str:
        lines = [("Item", *self.years), *((capitalised(item), *figures) for item, figures in self.rows.items())]
        return "\n".join(" | ".join(map(str, cells)) for cells in lines)

    def figure(self, item: str, year: int) -> Decimal:
        return Decimal(self.rows[item][self.years.index(year)])

    def read(self, item: str, year: int) -> Term:
        """A table figure as a step cites it: dated only when the formula spans years."""
        return Term(item, self.figure(item, year), year if self.formula.years > 1 else None)

    def work_out(self, quantity: Quantity, results: Mapping[str, Decimal]) -> Step:
        """The right step for a quantity, given the results so far."""

        def term(operand: Operand) -> Term:
            if operand.kind == "item":
                return self.read(operand.name, self.asked_year - operand.lag)
            return Term(operand.name, results[operand.name] if operand.kind == "quantity" else operand.scale[0])

        return Step.computed(quantity.name, term(quantity.left), quantity.symbol, term(quantity.right), self.decimals)

    def solution(self) -> list[Step]:
        steps: list[Step] = []
        for quantity in self.formula.steps:
            steps.append(self.work_out(quantity, {step.name: step.result for step in steps}))
        return steps

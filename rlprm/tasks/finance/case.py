"""The rows and formulas of data/DOMAIN/formulas.toml, and one problem's facts, from which its solution follows."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple

from rlprm.arithmetic import format_number, operate, rounded
from rlprm.errors import UserError
from rlprm.files.text import BUNDLED
from rlprm.types import Problem

Scale = tuple[Decimal, ...]
"""The values that something may take in a problem with small figures."""


class Item(NamedTuple):
    """A table row."""

    sector: str
    scale: Scale
    size: tuple[float, float]
    """The range of realistic figures, or of their share of the row `share_of`."""
    share_of: str | None
    confusers: list[str]


class Operand(NamedTuple):
    name: str
    kind: Literal["item", "quantity", "rule", "constant"]
    scale: Scale
    """For a rule or a constant, just its value."""
    lag: int = 0
    """How many years before the asked one an item is read."""


@dataclass(frozen=True, eq=False)
class Formula:
    """Defines a quantity by one operation, whose operands may be other quantities."""

    name: str
    left: Operand
    symbol: str
    right: Operand
    scale: Scale
    catalogue: Catalogue = field(repr=False)

    @property
    def id(self) -> str:
        return slug(self.name)

    @property
    def operands(self) -> tuple[Operand, Operand]:
        return self.left, self.right

    @cached_property
    def steps(self) -> tuple[Formula, ...]:
        """The formulas that lead to this one, and then itself."""
        parts = [self.catalogue.quantities[each.name] for each in self.operands if each.kind == "quantity"]
        return *dict.fromkeys(step for part in parts for step in part.steps), self

    @cached_property
    def inputs(self) -> tuple[Operand, ...]:
        """The figures that are read from the table."""
        return tuple(dict.fromkeys(each for step in self.steps for each in step.operands if each.kind == "item"))

    @cached_property
    def is_statement(self) -> bool:
        """Whether it is a long run of subtotals, as in a cash flow statement."""
        return len(self.steps) > 6 and all(step.symbol in "+-" for step in self.steps)

    @cached_property
    def years(self) -> int:
        return 1 + max(operand.lag for operand in self.inputs)


class Catalogue:
    """A domain's `items`, `rules` and `quantities` by name, and by id the `formulas` that a question may ask for."""

    def __init__(self, domain: str) -> None:
        text = (BUNDLED / "data" / domain / "formulas.toml").read_text(encoding="utf-8")
        data = tomllib.loads(text, parse_float=Decimal)
        scales = {name: tuple(map(Decimal, values)) for name, values in data["scales"].items()}
        self.domain, self.wordings, self.amounts = domain, data["wordings"], scales["amount"]
        self.invented = data["invented"]["prefixes"], data["invented"]["nouns"]  # for a mistake that makes up a name
        self.rules = {name: Decimal(value) for name, value in data["rules"].items()}

        self.items: dict[str, Item] = {}
        for sector, rows in data["items"].items():
            for name, row in rows.items():
                low, high = map(float, row["size"])
                scale = scales[row.get("scale", "amount")]
                self.items[name] = Item(sector, scale, (low, high), row.get("of"), row["near"])

        self.quantities: dict[str, Formula] = {}
        self.formulas: dict[str, Formula] = {}
        for name, entry in data["quantities"].items():
            left, symbol, right = re.split(r" ([-+*/]) ", entry["is"])
            scale = scales[entry.get("scale", "amount")]
            self.quantities[name] = Formula(name, self._operand(left), symbol, self._operand(right), scale, self)
            if len(self.quantities[name].steps) > 1 and entry.get("asked", True):
                self.formulas[slug(name)] = self.quantities[name]

        self.spellings = {name.lower(): name for name in (*self.items, *self.rules, *self.quantities)}

    def _operand(self, name: str) -> Operand:
        if name.isdigit():
            return Operand(name, "constant", (Decimal(name),))
        if name in self.rules:
            return Operand(name, "rule", (self.rules[name],))
        if name in self.quantities:
            return Operand(name, "quantity", self.quantities[name].scale)
        item = name.removeprefix("prior ")
        return Operand(item, "item", self.items[item].scale, lag=int(name != item))


load_catalogue = cache(Catalogue)


class Term(NamedTuple):
    """An operand as a step writes it: what it is called, and the figure given for it."""

    name: str
    value: Decimal
    year: int | None = None

    @property
    def label(self) -> str:
        return f"{self.name} {self.year}" if self.year else self.name


@dataclass(frozen=True)
class Calculation:
    """A step, such as `Quick ratio = quick assets / current liabilities = 30 / 10 = 3`."""

    name: str
    left: Term
    symbol: str
    right: Term
    result: Decimal

    @property
    def exact(self) -> Decimal:
        """What the written figures come to, unrounded."""
        return operate(self.left.value, self.symbol, self.right.value)

    @property
    def terms(self) -> tuple[Term, Term]:
        return self.left, self.right

    def __str__(self) -> str:
        names = f"{self.left.label} {self.symbol} {self.right.label}"
        figures = f"{format_number(self.left.value)} {self.symbol} {format_number(self.right.value)}"
        return f"{_capitalised(self.name)} = {names} = {figures} = {format_number(self.result)}"


@dataclass(frozen=True)
class Case:
    """A problem's facts."""

    formula: Formula
    asked_year: int
    years: Sequence[int]
    rows: Mapping[str, Sequence[int]]
    """Each item's figures, in the order of `years`."""
    decimals: int
    """Every step's result is rounded to this many."""

    @classmethod
    def of(cls, problem: Problem) -> Case:
        truth = problem.reference.truth
        if not truth.keys() >= {"task", "formula", "asked_year"}:
            raise UserError(f"Problem '{problem.id}' has no exact step truth. Use generated problems.")
        formula = load_catalogue(truth["task"]).formulas[truth["formula"]]
        rows = dict(zip(truth["items"], truth["figures"], strict=True))
        return cls(formula, truth["asked_year"], truth["years"], rows, truth["decimals"])

    def truth(self) -> dict[str, Any]:
        # Lists and not a mapping by item, so that every problem has the same schema in an Arrow table.
        return {
            "task": self.formula.catalogue.domain,
            "formula": self.formula.id,
            "asked_year": self.asked_year,
            "years": list(self.years),
            "items": list(self.rows),
            "figures": [list(figures) for figures in self.rows.values()],
            "decimals": self.decimals,
        }

    def question(self, wording: int, states_rounding: bool) -> str:
        text = self.formula.catalogue.wordings[wording].format(metric=self.formula.name, year=self.asked_year)
        return f"{text[:-1]}, rounding each step to {self.decimals} decimals{text[-1]}" if states_rounding else text

    def table(self) -> str:
        lines = [("Item", *self.years), *((_capitalised(item), *figures) for item, figures in self.rows.items())]
        return "\n".join(" | ".join(map(str, cells)) for cells in lines)

    def figure(self, item: str, year: int) -> Decimal:
        return Decimal(self.rows[item][self.years.index(year)])

    def read(self, item: str, year: int) -> Term:
        """A table figure as a step cites it: dated only when the formula spans years."""
        return Term(item, self.figure(item, year), year if self.formula.years > 1 else None)

    def calculate(self, name: str, left: Term, symbol: str, right: Term) -> Calculation:
        return Calculation(name, left, symbol, right, rounded(operate(left.value, symbol, right.value), self.decimals))

    def work_out(self, formula: Formula, earlier: Sequence[Calculation]) -> Calculation:
        """The right step for a formula, after the earlier steps."""
        results = {step.name: step.result for step in earlier}

        def term(operand: Operand) -> Term:
            if operand.kind == "item":
                return self.read(operand.name, self.asked_year - operand.lag)
            return Term(operand.name, results[operand.name] if operand.kind == "quantity" else operand.scale[0])

        return self.calculate(formula.name, term(formula.left), formula.symbol, term(formula.right))

    def solution(self) -> list[Calculation]:
        steps: list[Calculation] = []
        for formula in self.formula.steps:
            steps.append(self.work_out(formula, steps))
        return steps


def slug(name: str) -> str:
    """The id of a name's formula and of its knowledge-base entry."""
    return re.sub(r"\W+", "_", name.lower())


def _capitalised(name: str) -> str:
    return name[:1].upper() + name[1:]

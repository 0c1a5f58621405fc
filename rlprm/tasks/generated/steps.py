"""Writing and reading a step: `Quick ratio = quick assets / current liabilities = 30 / 10 = 3`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal

from rlprm.tasks.generated.arithmetic import OPERATORS, rounded, show

# Lengths are bounded so that a policy's runaway digits stay within Decimal's precision.
_NUMBER = r"-?(?:\d{1,3}(?:,\d{3}){1,4}|\d{1,15})(?:\.\d{1,12})?%?"
_FIGURES = re.compile(rf"({_NUMBER}) ?([-+*/]) ?({_NUMBER})")
# A minus needs its spaces, or "short-term debt" would hold one.
_NAMED_OPERATOR = re.compile(r"([+*/]|(?<= )-(?= ))")
_DATED_NAME = re.compile(r"(.+?) (?:in )?\(?((?:19|20)\d\d)\)?")
_ANSWER = re.compile(r"answer ?:(.*)", re.IGNORECASE)
_TYPOGRAPHIC_OPERATORS = str.maketrans("\N{MULTIPLICATION SIGN}\N{DIVISION SIGN}\N{MINUS SIGN}", "*/-")


@dataclass(frozen=True)
class Term:
    """An operand as written: what it is called, and the figure given for it."""

    name: str
    value: Decimal
    year: int | None = None

    @property
    def label(self) -> str:
        return f"{self.name} {self.year}" if self.year else self.name


@dataclass(frozen=True)
class Step:
    name: str
    left: Term
    symbol: str
    right: Term
    result: Decimal

    @classmethod
    def computed(cls, name: str, left: Term, symbol: str, right: Term, decimals: int) -> "Step":
        return cls(name, left, symbol, right, rounded(OPERATORS[symbol](left.value, right.value), decimals))

    @property
    def exact(self) -> Decimal:
        """What the written figures come to, unrounded."""
        return OPERATORS[self.symbol](self.left.value, self.right.value)

    @property
    def terms(self) -> tuple[Term, Term]:
        return self.left, self.right

    def __str__(self) -> str:
        names = f"{self.left.label} {self.symbol} {self.right.label}"
        figures = f"{show(self.left.value)} {self.symbol} {show(self.right.value)}"
        return f"{capitalised(self.name)} = {names} = {figures} = {show(self.result)}"


@dataclass(frozen=True)
class FinalAnswer:
    result: Decimal | None
    """None when what follows "Answer:" is not one number."""

    def __str__(self) -> str:
        return "Answer:" if self.result is None else f"Answer: {show(self.result)}"


@dataclass(frozen=True)
class MalformedStep:
    """A line that gives a name a value without being a well-formed step. Later steps may still build on it."""

    name: str
    result: Decimal
    mixed_operators: bool = False
    """Its only flaw is to name one operation and perform another."""


def capitalised(name: str) -> str:
    return name[:1].upper() + name[1:]


def parse_number(text: str) -> Decimal | None:
    text = text.strip().removesuffix(".")
    if not re.fullmatch(_NUMBER, text):
        return None
    return _number(text)


def parse_line(line: str, spellings: Mapping[str, str]) -> Step | FinalAnswer | MalformedStep | None:
    """What a line of any text says, or None if it neither answers nor gives a name a value."""
    line = " ".join(line.translate(_TYPOGRAPHIC_OPERATORS).split())
    if answer := _ANSWER.fullmatch(line):
        return FinalAnswer(parse_number(answer[1]))

    parts = [part.strip() for part in line.split("=")]
    result = parse_number(parts[-1])
    if len(parts) < 2 or result is None:
        return None
    name, _ = _name_and_year(parts[0], spellings)
    if len(parts) != 4:
        return MalformedStep(name, result)
    names, figures = _NAMED_OPERATOR.split(parts[1]), _FIGURES.fullmatch(parts[2])
    if len(names) != 3 or not figures:
        return MalformedStep(name, result)
    if names[1] != figures[2]:
        return MalformedStep(name, result, mixed_operators=True)
    left, right = _term(names[0], figures[1], spellings), _term(names[2], figures[3], spellings)
    return Step(name, left, figures[2], right, result)


def _number(text: str) -> Decimal:
    value = Decimal(text.replace(",", "").removesuffix("%"))
    return value.scaleb(-2) if text.endswith("%") else value


def _term(label: str, figure: str, spellings: Mapping[str, str]) -> Term:
    name, year = _name_and_year(label, spellings)
    return Term(name, _number(figure), year)


def _name_and_year(label: str, spellings: Mapping[str, str]) -> tuple[str, int | None]:
    name, year = label.strip().lower(), None
    if dated := _DATED_NAME.fullmatch(name):
        name, year = dated[1], int(dated[2])
    return spellings.get(name, name), year

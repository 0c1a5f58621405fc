"""A solution's arithmetic as expressions over the figures that it was given, whichever steps it is spread over."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

from rlprm.arithmetic import format_number, numbers_in, parse_expression, rounds_to, to_decimal
from rlprm.knowledge.figures import Figure
from rlprm.tools.calculator import equations

_CONSTANTS = {*range(13), 100, 1000, 1_000_000}
_LARGEST_TERM = 64  # an expression that reuses results can double with each step
_SYMBOLS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "^"}


@dataclass(frozen=True)
class Operand:
    value: Decimal
    is_percentage: bool
    origin: Literal["cell", "prose", "question", "constant", "nowhere"]
    figure: Figure | None = None


@dataclass(frozen=True)
class Operation:
    name: str
    parts: tuple["Operand | Operation", ...]


Term = Operand | Operation


class Working:
    """Reads a solution a step at a time. Of the `figures` that an operand could be, it takes the first."""

    def __init__(self, question: str, figures: Sequence[Figure]) -> None:
        self._asked, self._figures = set(numbers_in(question)), figures
        self.results: list[tuple[Decimal, Term]] = []

    def read(self, step: str) -> list[tuple[Decimal, Term]]:
        """The result of each of its equations, as written, with all that went into it."""
        before = len(self.results)
        for left, result in equations(step):
            if _size(term := self._term(parse_expression(left))) <= _LARGEST_TERM:
                self.results.append((to_decimal(result), term))
        return self.results[before:]

    def result(self, value: Decimal) -> Term | None:
        """The latest that `value` restates, perhaps rounded."""
        may_be_rounded = len(value.as_tuple().digits) > 1 and value not in _CONSTANTS
        for result, term in reversed(self.results):
            if result == value or (may_be_rounded and rounds_to(result, value)):
                return term
        return None

    def operand(self, value: Decimal, is_percentage: bool = False, is_factor: bool = False) -> Operand:
        """A small factor or divisor is a constant, though a cell may hold it too."""
        figure = next((each for each in self._figures if abs(value) in each.spellings), None)
        if value in _CONSTANTS and is_factor and (figure or value not in self._asked):
            return Operand(value, is_percentage, "constant")
        if figure:
            return Operand(value, is_percentage, "cell" if figure.row else "prose", figure)
        if abs(value) in self._asked:
            return Operand(value, is_percentage, "question")
        return Operand(value, is_percentage, "constant" if value in _CONSTANTS else "nowhere")

    def _term(self, node: ast.expr, is_factor: bool = False, sign: int = 1) -> Term:
        match node:
            case ast.Constant(str(text)):
                value = sign * to_decimal(text.removesuffix("%"))
                return self.result(value) or self.operand(value, text.endswith("%"), is_factor)
            case ast.UnaryOp(symbol, ast.Constant() as number):
                return self._term(number, is_factor, -1 if isinstance(symbol, ast.USub) else 1)
            case ast.BinOp(left, ast.Mult(), ast.Constant("100")):  # though an earlier result may be 100 too
                return Operation("*", (self._term(left), Operand(Decimal(100), False, "constant")))
            case ast.BinOp(left, symbol, right):
                parts = self._term(left), self._term(right, isinstance(symbol, ast.Mult | ast.Div))
                return Operation(_SYMBOLS[type(symbol)], parts)
            case ast.Call(ast.Name(name), [_, *_] as arguments):
                return Operation(name, tuple(map(self._term, arguments)))
        inner = tuple(self._term(each) for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr))
        return Operation(type(node).__name__, inner) if inner else Operand(Decimal(0), False, "nowhere")


def operands_of(term: Term) -> list[Operand]:
    return [term] if isinstance(term, Operand) else [each for part in term.parts for each in operands_of(part)]


def _size(term: Term) -> int:
    return 1 if isinstance(term, Operand) else 1 + sum(map(_size, term.parts))


def without_percent_factor(term: Term) -> Term:
    match term:
        case Operation("*", (inner, Operand(value=100)) | (Operand(value=100), inner)):
            return inner
    return term


def form_of(term: Term) -> str:
    """As in "((x1 - x2) / x2)". Sums and means have one form each, however many figures they take."""
    names: dict[Decimal, str] = {}

    def written(term: Term) -> str:
        match term:
            case Operand(origin="constant"):
                return format_number(term.value)
            case Operand():
                return names.setdefault(term.value, f"x{len(names) + 1}")
            case Operation("/", (Operation() as total, Operand(origin="constant") as count)) if _is_sum(total):
                return "mean" if count.value == len(operands_of(total)) else "miscounted mean"
        return "sum" if _is_sum(term) else f"({f' {term.name} '.join(map(written, term.parts))})"

    return written(term)


def _is_sum(term: Term) -> bool:
    """Of different figures."""
    values = [each.value for each in operands_of(term)]
    is_addition = isinstance(term, Operand) or (term.name == "+" and all(map(_is_sum, term.parts)))
    return is_addition and len(set(values)) == len(values)

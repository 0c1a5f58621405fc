"""A calculator for text that a policy wrote. It parses, and never evaluates as Python."""

import ast
import operator
import re
from collections.abc import Callable
from decimal import ROUND_HALF_UP, Context, Decimal, localcontext
from typing import Any

MAX_CHARACTERS = 400
# A fixed precision and a ceiling on exponents bound the time of each operation, so the length bounds the whole.
_CONTEXT = Context(prec=60, Emax=40, Emin=-40, rounding=ROUND_HALF_UP)
_DECIMALS, _SIGNIFICANT_DIGITS = 5, 4

_NUMBER = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d*)?|\.\d+)"
_FUNCTIONS: dict[str, Callable[..., Decimal]] = {
    "abs": abs,
    "exp": Decimal.exp,
    "ln": Decimal.ln,
    "max": lambda *numbers: max(numbers),
    "min": lambda *numbers: min(numbers),
    "sqrt": Decimal.sqrt,
}
_TOKEN = re.compile(rf"\s*(?:\$?({_NUMBER})\s?(%?)|({'|'.join(_FUNCTIONS)}|\*\*|[-+*/^(),<>]))", re.ASCII)
_SPELLINGS = str.maketrans("\N{MULTIPLICATION SIGN}\N{DIVISION SIGN}\N{MINUS SIGN}[]", "*/-()")
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Gt: operator.gt,
    ast.Lt: operator.lt,
}


def calculator(expression: str) -> str:
    """Works out an arithmetic expression.

    Args:
        expression: Numbers joined by + - * / ^ and brackets.
    """
    tree, numbers = _parse(expression)
    try:
        with localcontext(_CONTEXT):
            if isinstance(tree, ast.Compare) and len(tree.ops) == 1 and type(tree.ops[0]) in _OPERATORS:
                sides = (_value(side, numbers) for side in (tree.left, *tree.comparators))
                return "yes" if _OPERATORS[type(tree.ops[0])](*sides) else "no"
            return _show(_value(tree, numbers))
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    except (ArithmeticError, TypeError):
        raise ValueError("the result is undefined or too large") from None


def is_calculation(expression: str) -> bool:
    """Whether it does anything, as opposed to restating one number or being unreadable."""
    try:
        tree, _ = _parse(expression)
    except ValueError:
        return False
    return any(isinstance(node, ast.BinOp | ast.Call | ast.Compare) for node in ast.walk(tree))


def numbers_in(text: str) -> list[Decimal]:
    """Without their signs, since a minus may be an operator. A percentage also counts as its fraction."""
    found = [(_number(digits, ""), percent) for digits, percent in re.findall(rf"({_NUMBER})\s?(%?)", text, re.ASCII)]
    return [number for number, _ in found] + [number.scaleb(-2) for number, percent in found if percent]


def as_number(text: str) -> Decimal | None:
    return Decimal(text) if re.fullmatch(r"-?(?:\d+\.?\d*|\.\d+)", text.strip(), re.ASCII) else None


def _parse(expression: str) -> tuple[ast.expr, list[Decimal]]:
    """In the tree, each number is replaced by its index in the list, which keeps its digits exact."""
    if len(expression) > MAX_CHARACTERS:
        raise ValueError(f"longer than {MAX_CHARACTERS} characters")
    text = expression.translate(_SPELLINGS).strip()
    if re.search("max|min", text) and re.search(r"\d,\d{3}(?!\d)", text):
        raise ValueError("a comma could be two things; put a space after it")
    numbers: list[Decimal] = []
    words, position = [], 0
    while position < len(text):
        if not (token := _TOKEN.match(text, position)):
            raise ValueError(f"cannot read '{text[position:].strip()[:12]}'")
        digits, percent, symbol = token.groups()
        words.append(symbol.replace("^", "**") if symbol else str(len(numbers)))
        numbers += [] if symbol else [_number(digits, percent)]
        position = token.end()
    try:
        return ast.parse(" ".join(words), mode="eval").body, numbers
    except (SyntaxError, MemoryError):  # the latter is how Python's parser refuses deep nesting
        raise ValueError("not a whole expression") from None


def _number(digits: str, percent: str) -> Decimal:
    return Decimal(digits.replace(",", "") + ("e-2" if percent else ""))


def _value(node: ast.expr, numbers: list[Decimal]) -> Decimal:
    match node:
        case ast.Constant(int(index)):
            return +numbers[index]
        case ast.UnaryOp(sign, operand):
            return _OPERATORS[type(sign)](_value(operand, numbers))
        case ast.BinOp(left, symbol, right):
            return _OPERATORS[type(symbol)](_value(left, numbers), _value(right, numbers))
        case ast.Call(ast.Name(name), [_, *_] as arguments, []):
            return _FUNCTIONS[name](*(_value(argument, numbers) for argument in arguments))
    raise ValueError("not a whole expression")


def _show(value: Decimal) -> str:
    decimals = max(_DECIMALS, _SIGNIFICANT_DIGITS - 1 - value.adjusted())
    return f"{round(value, decimals).normalize():f}" if value else "0"

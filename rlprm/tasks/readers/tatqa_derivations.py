"""TAT-QA's arithmetic derivations, such as "($1,640 - $1,500) / $1,500", as steps."""

import ast
import re
from decimal import Decimal
from functools import partial
from itertools import product

from rlprm.tasks.readers.worksheet import Worksheet, steps_reaching

_SYMBOLS: dict[type[ast.operator], str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "^"}
_NOTATION = str.maketrans({"[": "(", "]": ")", "^": "**", "\u2212": "-", "\u2013": "-", "\u00d7": "*"})
_DECORATION = re.compile(r"[$€£]|(?<=\d),(?=\d{3})")
_ARITHMETIC = re.compile(r"[-+*/().%\d ]{1,1000}")
_PERCENTAGE = re.compile(r"([\d.]+) *%")
_BRACKETED_NUMBER = re.compile(r"\( *([\d.]+ *%?) *\)")
_ANSWER_DECIMALS = 2


def derivation_steps(derivation: str, answer: str, *, is_percent: bool) -> tuple[str, ...]:
    """The steps of the first reading that gives `answer`, if any does.

    The notation is ambiguous: "8%" may be 8 or 0.08, "(8)" may be 8 or -8, and a percentage's "* 100" may be left out.
    """
    text = " ".join(_DECORATION.sub("", derivation).translate(_NOTATION).split())
    if not _ARITHMETIC.fullmatch(text):
        return ()
    scalings = (False, True) if is_percent else (False,)
    for times_100, percentage, bracketed in product(scalings, (r"\1", r"\1e-2"), (r"(\1)", r"(-\1)")):
        expression = _PERCENTAGE.sub(percentage, _BRACKETED_NUMBER.sub(bracketed, text))
        try:
            tree = ast.parse(f"({expression}) * 100" if times_100 else expression, mode="eval")
        except (SyntaxError, RecursionError, MemoryError):
            continue
        if steps := steps_reaching(answer, _ANSWER_DECIMALS, partial(_evaluate, tree.body)):
            return steps
    return ()


def _evaluate(node: ast.expr, sheet: Worksheet) -> Decimal:
    match node:
        case ast.Constant(value=int() | float() as number):
            return Decimal(str(number))
        case ast.UnaryOp(op=ast.UAdd(), operand=operand):
            return _evaluate(operand, sheet)
        case ast.UnaryOp(op=ast.USub(), operand=ast.BinOp() as operand):
            return sheet.calculate(_evaluate(operand, sheet), "*", Decimal(-1))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluate(operand, sheet)
        case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _SYMBOLS:
            return sheet.calculate(_evaluate(left, sheet), _SYMBOLS[type(operator)], _evaluate(right, sheet))
    raise ValueError(f"not arithmetic: {ast.unparse(node)}")

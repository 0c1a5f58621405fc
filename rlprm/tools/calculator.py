"""A calculator for text that a policy wrote, and the calls that a gold derivation makes."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import ROUND_HALF_UP, Context, Decimal, localcontext

from rlprm.arithmetic import decimal_places, evaluate, format_number, parse_expression, rounds_to
from rlprm.tasks.answers.spans import holds_span
from rlprm.types import Call, GoldCall, Reference

MAX_CHARACTERS = 400
# A fixed precision and a ceiling on exponents bound the time of each operation, so the length bounds the whole.
_CONTEXT = Context(prec=60, Emax=40, Emin=-40, rounding=ROUND_HALF_UP)
_DECIMALS, _SIGNIFICANT_DIGITS = 5, 4
_RELATIVE_TOLERANCE = Decimal("1e-4")


def calculator(expression: str) -> str:
    """Works out an arithmetic expression.

    Args:
        expression: Numbers joined by + - * / ^ and brackets.
    """
    if len(expression) > MAX_CHARACTERS:
        raise ValueError(f"longer than {MAX_CHARACTERS} characters")
    try:
        with localcontext(_CONTEXT):
            match tree := parse_expression(expression):
                case ast.Compare(lesser, [ast.Lt()], [greater]) | ast.Compare(greater, [ast.Gt()], [lesser]):
                    return "yes" if evaluate(lesser) < evaluate(greater) else "no"
            value = evaluate(tree)
            return format_number(value and round(value, max(_DECIMALS, _SIGNIFICANT_DIGITS - 1 - value.adjusted())))
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    except (ArithmeticError, TypeError):
        raise ValueError("the result is undefined or too large") from None


def is_calculation(expression: str) -> bool:
    """Whether it does anything, as opposed to restating one number or being unreadable."""
    try:
        nodes = ast.walk(parse_expression(expression)) if len(expression) <= MAX_CHARACTERS else ()
    except ValueError:
        return False
    return any(isinstance(node, ast.BinOp | ast.Call | ast.Compare) for node in nodes)


def as_number(text: str) -> Decimal | None:
    return Decimal(text) if re.fullmatch(r"-?(?:\d+\.?\d*|\.\d+)", text.strip(), re.ASCII) else None


def gold_calls(reference: Reference) -> list[GoldCall]:
    """The calls that the data lists, or else one for each step that ends in true arithmetic."""
    return list(reference.calls or _calculations(reference))


def yields(call: Call, gold: GoldCall) -> bool:
    """Whether a call came to a gold call's value, or its output holds that call's text."""
    if call.tool != gold.tool or call.failure:
        return False
    found, expected = as_number(call.output), as_number(gold.result)
    if found is None or expected is None:
        return holds_span(call.output, gold.result)
    return abs(found - expected) <= _RELATIVE_TOLERANCE * abs(expected)


def _calculations(reference: Reference) -> Iterator[GoldCall]:
    for index, step in enumerate(reference.steps):
        *before, written = (part.strip() for part in step.split("="))
        if before and is_calculation(before[-1]):
            with suppress(ValueError):
                if _is_written_as(result := calculator(before[-1]), written):
                    yield GoldCall("calculator", before[-1], result, index)


def _is_written_as(result: str, written: str) -> bool:
    exact, shown = as_number(result), as_number(written)
    if exact is None or shown is None:
        return result == written
    decimals = min(decimal_places(shown), _DECIMALS)
    return rounds_to(exact, shown, decimals, slack=Decimal("0.01").scaleb(-decimals))  # It is rounded already.

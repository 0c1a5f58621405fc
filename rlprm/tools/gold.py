"""The calls that a gold derivation makes."""

from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal

from rlprm.tasks.answers.spans import holds_span
from rlprm.tools.calculator import as_number, calculator, is_calculation
from rlprm.types import Call, GoldCall, Reference

_SHOWN_DECIMALS = 5
_RELATIVE_TOLERANCE = Decimal("1e-4")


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
                if _rounds_to(result := calculator(before[-1]), written):
                    yield GoldCall("calculator", before[-1], result, index)


def _rounds_to(result: str, written: str) -> bool:
    exact, shown = as_number(result), as_number(written)
    if exact is None or shown is None:
        return result == written
    decimals = min(-int(shown.as_tuple().exponent), _SHOWN_DECIMALS)
    return abs(exact - shown) <= Decimal("0.51").scaleb(-decimals)

"""The calls that a gold derivation makes."""

from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal

from rlprm.tools.calculator import as_number, calculator, is_calculation
from rlprm.types import GoldCall, Reference

_SHOWN_DECIMALS = 5


def gold_calls(reference: Reference) -> list[GoldCall]:
    """The calls that the data lists, or else one for each step that ends in true arithmetic."""
    return list(reference.calls or _calculations(reference))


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

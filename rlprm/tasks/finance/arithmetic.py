"""Decimal arithmetic as it is written in a step."""

import operator
from collections.abc import Callable
from decimal import ROUND_HALF_UP, Decimal

OPERATORS: dict[str, Callable[[Decimal, Decimal], Decimal]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
}
COMMUTATIVE = frozenset("+*")


def calculate(left: Decimal, symbol: str, right: Decimal, decimals: int) -> Decimal:
    """The result, rounded half up. Raises ArithmeticError when there is none."""
    return OPERATORS[symbol](left, right).quantize(Decimal(1).scaleb(-decimals), ROUND_HALF_UP)


def decimal_places(value: Decimal) -> int:
    return max(0, -int(value.as_tuple().exponent))


def show(value: Decimal) -> str:
    """Plain digits, with no exponent, trailing zeros or negative zero."""
    return f"{value.normalize():f}" if value else "0"


def slips(value: Decimal) -> list[Decimal]:
    """Miscalculations that are as round as the value: one significant digit off by one or two."""
    lowest = int(value.normalize().as_tuple().exponent)
    places = range(lowest, value.adjusted() + 1)
    candidates = (value + Decimal(offset).scaleb(place) for place in places for offset in (-2, -1, 1, 2))
    return [slip for slip in candidates if slip and slip.is_signed() == value.is_signed()]


def resembles(wrong: Decimal, right: Decimal) -> bool:
    """Whether a wrong result has the sign and roughly the size of the right one, so its looks give nothing away."""
    return wrong * right > 0 and abs(right) / 20 <= abs(wrong) <= abs(right) * 20

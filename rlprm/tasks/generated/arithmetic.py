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
_SLIPPING_DIGITS = 3
"""Only this many leading digits slip: a change further down would pass for rounding."""


def rounded(value: Decimal, decimals: int) -> Decimal:
    """Half up, as people round. Raises ArithmeticError for a value too long to keep that many decimals."""
    return value.quantize(Decimal(1).scaleb(-decimals), ROUND_HALF_UP)


def decimal_places(value: Decimal) -> int:
    return max(0, -int(value.as_tuple().exponent))


def rounds_to(exact: Decimal, written: Decimal, least_decimals: int = 0) -> bool:
    """Whether `written` is right to as many decimals as it shows, or must show. A tie may go either way."""
    return abs(written - exact) <= Decimal("0.5").scaleb(-max(least_decimals, decimal_places(written)))


def show(value: Decimal) -> str:
    """Plain digits, with no exponent, trailing zeros or negative zero."""
    return f"{value.normalize():f}" if value else "0"


def slips(value: Decimal, exact: Decimal | None = None) -> list[Decimal]:
    """Miscalculations that are as round as the value: one leading digit off by one or two.

    If the value was rounded from `exact`, rounding a tie the other way is not among them.
    """
    exact = value if exact is None else exact
    lowest = int(value.normalize().as_tuple().exponent)
    places = range(max(lowest, value.adjusted() + 1 - _SLIPPING_DIGITS), value.adjusted() + 1)
    candidates = (value + Decimal(offset).scaleb(place) for place in places for offset in (-2, -1, 1, 2))
    same_sign = (slip for slip in candidates if slip and slip.is_signed() == value.is_signed())
    return [slip for slip in same_sign if abs(slip - exact) > abs(value - exact)]


def resembles(wrong: Decimal, right: Decimal) -> bool:
    """Whether a wrong result has the sign and roughly the size of the right one, so its looks give nothing away."""
    return wrong * right > 0 and abs(right) / 20 <= abs(wrong) <= abs(right) * 20

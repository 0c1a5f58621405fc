"""Puts a quantity into another's unit or currency."""

from __future__ import annotations

import re
from dataclasses import replace
from fractions import Fraction
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from rlprm.tasks.answers.quantities import Quantity

if TYPE_CHECKING:
    import pint

_CENTS_IN = {"cent": 1, "USD": 100, "EUR": 100, "AUD": 100, "CAD": 100, "HKD": 100, "SGD": 100}
_TEMPERATURE = re.compile(r"(?:degrees? |° ?)?(?:(C)(?:elsius)?|(F)(?:ahrenheit)?)", re.I)


def in_units_of(gold: Quantity, answer: Quantity) -> Quantity | None:
    """The answer in the gold's unit and currency, or None if it measures something else.

    A side that names neither is taken to share the other's, which the question usually gives.
    """
    if _is_money_against_measure(gold, answer) or _is_money_against_measure(answer, gold):
        return None
    if gold.currency and answer.currency and gold.currency != answer.currency:
        currencies = {gold.currency, answer.currency}
        if "cent" not in currencies or not currencies <= _CENTS_IN.keys():
            return None
        rate = Fraction(_CENTS_IN[answer.currency], _CENTS_IN[gold.currency])
        answer = replace(answer, number=answer.number * rate, last_place=answer.last_place * rate)
    if not gold.unit or not answer.unit or gold.unit == answer.unit:
        return answer

    source, target = _physical_unit(answer.unit), _physical_unit(gold.unit)
    if source is None or target is None:
        return answer if gold.unit.lower().removesuffix("s") == answer.unit.lower().removesuffix("s") else None
    if not source.is_compatible_with(target):
        return None
    # Two conversions, because temperature scales differ in origin as well as in size.
    origin = _convert(Fraction(0), source, target)
    last_place = _convert(answer.last_place * answer.scale, source, target) - origin
    return Quantity(_convert(answer.value, source, target), last_place, unit=gold.unit)


def _is_money_against_measure(money: Quantity, measure: Quantity) -> bool:
    if not money.currency or measure.currency:
        return False
    if measure.unit in ("pound", "pounds"):
        return money.currency != "GBP"
    return measure.scale < 1 or (measure.unit is not None and _physical_unit(measure.unit) is not None)


def _convert(value: Fraction, source: pint.Unit, target: pint.Unit) -> Fraction:
    converted = _registry().convert(float(value), source, target)
    return Fraction(f"{converted:.12g}")  # Drops floating-point noise, so that 0.5 g is exactly 500 mg.


@lru_cache(maxsize=4096)
def _physical_unit(name: str) -> pint.Unit | None:
    if temperature := _TEMPERATURE.fullmatch(name):
        name = "degC" if temperature[1] else "degF"
    name = re.sub(r"(?<=[a-z])([23])", r"^\1", name)
    for spelling in (name, name.lower()):
        try:
            return _registry().parse_units(spelling)
        except Exception:  # pint has no one error for text that is not a unit.
            continue
    return None


@cache
def _registry() -> pint.UnitRegistry:
    import pint

    return pint.UnitRegistry()

"""Reads numbers as people write them, with their sign, scale, currency and unit, and converts between units."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

from rlprm.tasks.answers.wording import FALL, LOSS, RISE

SCALE_WORDS = {"hundred": 2, "thousand": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9, "trillion": 12}
"""Each word's power of ten."""

_SCALES = SCALE_WORDS | {"k": 3, "m": 6, "mm": 6, "mn": 6, "mln": 6, "b": 9, "bn": 9, "bln": 9, "t": 12, "tn": 12}
_CURRENCY_NAMES = {
    "USD": "$ us$ usd dollar dollars",
    "EUR": "€ eur euro euros",
    "GBP": "£ gbp sterling",
    "JPY": "¥ jpy yen",
    "CNY": "cny rmb yuan",
    "INR": "₹ inr rupee rupees",
    "CHF": "chf franc francs",
    "AUD": "a$ aud",
    "CAD": "c$ cad",
    "HKD": "hk$ hkd",
    "SGD": "s$ sgd",
    "cent": "¢ cent cents",
}
_CURRENCIES = {name: code for code, names in _CURRENCY_NAMES.items() for name in names.split()}
_SMALL_NUMBERS = (
    "zero one two three four five six seven eight nine ten "
    "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen twenty"
)
_NUMBER_WORDS = {word: value for value, word in enumerate(_SMALL_NUMBERS.split())}

_CURRENCY = "|".join(map(re.escape, sorted(_CURRENCIES, key=len, reverse=True)))
_NOT_A_UNIT = (
    r"(?:a|an|and|or|to|of|in(?= )|on|at|by|for|from|per|each|the|is|was|are|were|as|over|during|than|times"
    r"|more|less|fewer|smaller|below|after|despite|due|owing|thanks|driven|following"
    r"|total|plus|minus|squared|cubed|pi|up|down|gain|profit|net|respectively"
    rf"|{'|'.join([*_NUMBER_WORDS, *SCALE_WORDS, FALL, RISE, LOSS])}"
    r"|january|february|march|april|may|june|july|august|september|october|november|december)\b"
)
_UNIT_WORD = r"(?:(?:square|cubic|degrees?)\ )?(?:°\ ?)?[a-zµ]{1,20}(?:\^?[23]|[²³])?"
_QUANTITY = re.compile(
    rf"""
    (?<![\w.])
    (?P<lead>(?:(?:[-+(]|minus|negative|{_CURRENCY})\ ?){{0,4}})
    (?:
        (?:(?P<whole>\d{{1,9}})\ )?(?P<numerator>\d{{1,30}})\ ?/\ ?(?P<denominator>[1-9]\d{{0,30}})(?![.,]\d)
      | (?P<digits>(?:[1-9]\d{{0,2}}(?:,\d{{3}}){{1,10}}|\d{{1,40}})(?:\.\d{{1,40}})?|\.\d{{1,40}})
        (?:(?:e|\ ?[x*·]\ ?10\^)(?P<exponent>[-+]?\d{{1,2}}))?
      | (?P<word>{"|".join(_NUMBER_WORDS)})\b
    )(?!\d)
    (?P<closed_early>\ ?\))?
    (?:
        \ ?(?P<percent>%|(?:percentage\ points?|percent|per\ cent|pct|pp)\b)
      | \ ?(?P<basis_points>(?:basis\ points?|bps?)\b)
      | \ ?(?:\(?in\ )?(?P<scale>{"|".join(SCALE_WORDS)}|mn|mln|bn|bln|tn)s?\b
      | \ ?(?:x|times|:\ ?1(?![.,]\d))\b
    )?
    (?:\ ?(?P<currency>{_CURRENCY})(?!\w))?
    (?:(?P<gap>[ -]?)(?!{_NOT_A_UNIT})(?P<unit>{_UNIT_WORD}(?:(?:\ ?/\ ?|\ per\ ){_UNIT_WORD}){{0,3}}|°)(?!\w))?
    (?P<closed_late>\ ?\))?
    """,
    re.I | re.X,
)
_LEADING_CURRENCY = re.compile(_CURRENCY, re.I)
_MINUS = re.compile("-|minus|negative", re.I)
_APPROXIMATELY = re.compile(r"(?:approximately|approx\.?|about|around|roughly|[~≈]) ?", re.I)
_VARIABLE = re.compile(r"[a-fijnp-rt-z]")
_CENTS_IN = {"cent": 1, "USD": 100, "EUR": 100, "AUD": 100, "CAD": 100, "HKD": 100, "SGD": 100}
_TEMPERATURE = re.compile(r"(?:degrees? |° ?)?(?:(C)(?:elsius)?|(F)(?:ahrenheit)?)", re.I)


@dataclass(frozen=True)
class Quantity:
    """A number as written: "$(1.20) million" has number -1.2, last_place 0.01, scale 1000000 and currency USD."""

    number: Fraction
    last_place: Fraction
    """What the last written digit is worth. It is 0 for a fraction, which is exact."""
    scale: Fraction = Fraction(1)
    currency: str | None = None
    unit: str | None = None

    @property
    def value(self) -> Fraction:
        return self.number * self.scale

    @property
    def as_decimal(self) -> Decimal:
        """The number, to the places that it was written with."""
        exact = Decimal(self.number.numerator) / self.number.denominator
        return Decimal(f"{exact:.{len(str(self.last_place.denominator)) - 1}f}") if self.last_place else exact

    @property
    def is_percentage(self) -> bool:
        return self.scale == Fraction(1, 100)


def parse_quantity(text: str) -> Quantity | None:
    """The quantity, if the plain text is one and nothing more."""
    prefix = _APPROXIMATELY.match(text)
    found = _QUANTITY.fullmatch(text[prefix.end() :] if prefix else text)
    if found is None or (not found["gap"] and _VARIABLE.fullmatch(found["unit"] or "") and not _currency(found)):
        return None
    return _read(found)


def find_quantities(text: str) -> list[tuple[Quantity, int, int]]:
    """Each quantity in plain text, with its start and end."""
    return [(_read(found), *found.span()) for found in _QUANTITY.finditer(text)]


def _read(found: re.Match[str]) -> Quantity:
    number, last_place = _magnitude(found)
    in_brackets = "(" in found["lead"] and (found["closed_early"] or found["closed_late"])
    if in_brackets or _MINUS.search(found["lead"]):
        number = -number

    currency, unit, power = _currency(found), found["unit"], 0
    if found["percent"]:
        power, unit = -2, None
    elif found["basis_points"]:
        power, unit = -4, None
    elif found["scale"]:
        power = _SCALES[found["scale"].lower()]
    # "5m" is a length, but "$5m", "5M" and "5k" are amounts.
    elif unit and unit.lower() in _SCALES and (currency or (not found["gap"] and unit in ("k", "K", "M", "B"))):
        power, unit = _SCALES[unit.lower()], None
    return Quantity(number, last_place, Fraction(10) ** power, currency, unit)


def _magnitude(found: re.Match[str]) -> tuple[Fraction, Fraction]:
    if found["word"]:
        return Fraction(_NUMBER_WORDS[found["word"].lower()]), Fraction(1)
    if found["numerator"]:
        return int(found["whole"] or 0) + Fraction(int(found["numerator"]), int(found["denominator"])), Fraction(0)
    whole, _, decimals = found["digits"].replace(",", "").partition(".")
    last_place = Fraction(10) ** (int(found["exponent"] or 0) - len(decimals))
    return int(whole + decimals) * last_place, last_place


def _currency(found: re.Match[str]) -> str | None:
    leading = _LEADING_CURRENCY.search(_MINUS.sub("", found["lead"]))
    # The later name wins, since it qualifies the sign: "$5 CAD".
    name = found["currency"] or (leading[0] if leading else "")
    return _CURRENCIES.get(name.lower())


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


def _convert(value: Fraction, source: Any, target: Any) -> Fraction:
    converted = _registry().convert(float(value), source, target)
    return Fraction(f"{converted:.12g}")  # Drops floating-point noise, so that 0.5 g is exactly 500 mg.


@lru_cache(maxsize=4096)
def _physical_unit(name: str) -> Any:
    if temperature := _TEMPERATURE.fullmatch(name):
        name = "degC" if temperature[1] else "degF"
    name = re.sub(r"(?<=[a-z])([23])", r"^\1", name)
    for spelling in (name, name.lower()):
        with suppress(Exception):  # pint has no one error for text that is not a unit.
            return _registry().parse_units(spelling)
    return None


@cache
def _registry() -> Any:
    import pint  # slow to load, and most answers have no unit

    return pint.UnitRegistry()

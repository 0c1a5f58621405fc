"""Decides whether an answer states the gold number."""

import re
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

from rlprm.tasks.answers.hedging import is_hedged, without_explanation
from rlprm.tasks.answers.quantities import SCALE_WORDS, Quantity, find_quantities, parse_quantity
from rlprm.tasks.answers.settings import CheckerSettings
from rlprm.tasks.answers.units import in_units_of

_YEAR = r"(?:fiscal |year |FY ?){0,2}(?:19|20)\d\d\b(?![.,]?\d| ?%)"
_PERIOD = re.compile(rf"\b(?:(?:from|between) {_YEAR} (?:to|and)|in|for|during|since) {_YEAR}", re.I)
_QUALIFIER = re.compile(
    r"\b(?:than|between|at least|at most|up to|plus|minus|half|twice|double|squared|cubed|root|sqrt|log|ln|pi"
    rf"|{'|'.join(SCALE_WORDS)})\b|\b(?:over|under|above|below) #",
    re.I,
)
# Beside its number, a statement holds only words and ordinary punctuation: no operator, and no second sentence.
_PROSE = re.compile(r"(?:[A-Za-zÀ-ÖØ-öø-ÿ#,:;'\"&()~≈= ]|(?<=[A-Za-z])-(?=[A-Za-z])|/(?=[a-z]{2})|\.(?! [A-Z#]))*+")
_FALL = r"(?:decreas(?:e|ed)|declin(?:e|ed)|drop(?:ped)?|fell|fall|down|reduction|reduced|shrank)"
_FALL_OF_NUMBER = re.compile(
    rf"\b{_FALL} (?:(?:by|of) )?(?:about |approximately |roughly )?#|# (?:{_FALL}|lower)\b", re.I
)
_SEVERAL_EQUATIONS = re.compile(r"^[^=\n]*=(?>.*?(?:[,;.] | and )).*=", re.MULTILINE)

_YEARS_AND_COUNTS_END = 10_000
_SMALL_PERCENTAGE = Fraction(5, 100)


def result_of(statement: str) -> str:
    """Cuts the working from an explicit answer: "9 - 4 = 5, because ..." gives "5"."""
    statement = without_explanation(statement)
    if is_hedged(statement) or _SEVERAL_EQUATIONS.search(statement):
        return statement
    return re.split("(?<![<>!])[=≈]", statement)[-1].strip()


def states_number(answer: str, gold: Quantity, settings: CheckerSettings) -> bool:
    """Whether the answer offers a number, and every number that it offers is the gold."""
    candidates = _candidates(answer)
    return bool(candidates) and all(same_quantity(candidate, gold, settings) for candidate in candidates)


def same_quantity(answer: Quantity, gold: Quantity, settings: CheckerSettings) -> bool:
    converted = in_units_of(gold, answer)
    return converted is not None and any(
        _agree_after_rounding(reading, gold, settings.relative_tolerance)
        for reading in _readings(converted, gold, settings)
    )


def _candidates(answer: str) -> list[Quantity]:
    if is_hedged(answer):
        return []
    if quantity := parse_quantity(answer):
        return [quantity]
    # A year that dates the statement is no candidate, unless there is no other.
    undated = _PERIOD.sub("", answer)
    text = undated if find_quantities(undated) else answer
    found = find_quantities(text)
    prose = text
    for _, start, end in reversed(found):
        prose = f"{prose[:start]}#{prose[end:]}"
    if _QUALIFIER.search(prose) or not _PROSE.fullmatch(prose):
        return []

    candidates = [quantity for quantity, _, _ in found]
    if len(found) == 2 and prose == "# #" and text[found[1][1]] == "(":
        # These brackets hold a restatement, as in "25% (0.25)", and not a negative number.
        restated = parse_quantity(text[found[1][1] :].strip("()"))
        return [candidates[0], restated] if restated else []
    if _FALL_OF_NUMBER.search(prose):
        return [replace(quantity, number=-abs(quantity.number)) for quantity in candidates]
    return candidates


def _readings(answer: Quantity, gold: Quantity, settings: CheckerSettings) -> Iterator[Quantity]:
    """The answer at face value, then in the gold's scale where one side may leave its scale unsaid."""
    yield answer
    if (answer.scale == 1) == (gold.scale == 1):
        return
    # Up to 1, a bare number reads as a fraction, and ignoring the sign would pass a 100-fold error.
    optional_percent_sign = (answer.is_percentage or gold.is_percentage) and 1 < abs(gold.number) < 1000
    optional_scale_word = settings.optional_scale and max(answer.scale, gold.scale) > 1
    if optional_percent_sign or optional_scale_word:
        yield replace(answer, scale=gold.scale)


def _agree_after_rounding(answer: Quantity, gold: Quantity, tolerance: float) -> bool:
    """Whether the less precise number is a correct rounding of the other, and keeps enough of it."""
    error = abs(answer.value - gold.value)
    if error == 0:
        return True
    rounded = max(gold, answer, key=lambda quantity: quantity.last_place * quantity.scale)
    if rounded is gold and gold.last_place == 1:
        return False  # A gold without decimals is exact: 18.1 is not 18.
    if gold.scale == 1 and abs(gold.value) < _YEARS_AND_COUNTS_END and answer.last_place * answer.scale > 1:
        return False  # Otherwise "2.02 thousand" would match every recent year.

    has_two_digits = abs(rounded.number) >= 10 * rounded.last_place
    is_correct_rounding = 2 * error <= rounded.last_place * rounded.scale
    # The floor lets 1.3% stand for 1.266%, as it does in any report.
    size = max(abs(gold.value), _SMALL_PERCENTAGE if rounded is answer and answer.is_percentage else 0)
    return has_two_digits and is_correct_rounding and error <= tolerance * size

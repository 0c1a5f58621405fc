"""Decides whether an answer states the gold number."""

import re
from dataclasses import replace
from fractions import Fraction

from pydantic import Field

from rlprm.settings import Settings
from rlprm.tasks.answers.extraction import is_hedged, without_explanation
from rlprm.tasks.answers.quantities import SCALE_WORDS, Quantity, find_quantities, in_units_of, parse_quantity
from rlprm.tasks.answers.wording import Asked, has_direction, sign_in

_YEAR = (
    r"(?:(?:fiscal |year |[QH][1-4] |(?-i:[A-Z][a-z]{2,8}) \d\d?, |FY ?){0,2}(?:19|20)\d\d|FY ?\d\d)"
    r"\b(?![.,]?\d| ?%)"
)
_PERIOD = re.compile(
    rf"\b(?:(?:from|between) {_YEAR} (?:to|and)|in|for|during|since|from|as of|vs\.?|compared (?:to|with)) {_YEAR}"
    rf"|\bthe {_YEAR}(?= [a-z]+ .*\b(?:is|was|were)\b)| \({_YEAR}\)|^{_YEAR}:",
    re.I,
)
_AMOUNT = rf"\S*\d\S*(?: (?:{'|'.join(SCALE_WORDS)}),?)?"
# "Fell 5% to $608" gives a level, but "fell 5% to 6%" may be a range.
_ENDS_OF_A_CHANGE = re.compile(rf"\bfrom {_AMOUNT} to {_AMOUNT}|(?<=%) to (?=[$€£]){_AMOUNT}")
_RESTATED = re.compile(r"(.+?)(?:,? (?:or|i\.e\.,?) (.+)| \((?:or )?(.+)\))")
_ABOUT_THE_WORK = re.compile(
    r"^(?:so,? )?(?:let|(?:we|I) need (?:to|the)|work|use|give|write|round|keep|multiply|divide|see|solve|end|find)\b"
    r"|\b(?:one|two|[12]) (?:(?:step|line|number|operation|calculation)s?|by one|per|at a time)\b",
    re.I,
)
_INSTRUCTION = re.compile(r"\b(?:one|1) (?:step|line) (?:(?:per|a|(?:on|for) each) (?:line|step)|at a time)\b", re.I)
_PRECISION = re.compile(
    r"(?:^|,? (?:- )?)(?:(?:when )?rounded |correct )?to "
    r"(?:\w+ (?:decimals?(?: places?| points?)?|d\.?p\b\.?|significant \w+)|the nearest \w+(?: number)?)",
    re.I,
)
_QUALIFIER = re.compile(
    r"\b(?:between|at least|at most|up to|plus|minus|half|twice|double|squared|cubed|root|sqrt|log|ln|pi"
    rf"|{'|'.join(SCALE_WORDS)})\b|\b(?:than|over|under|above|below) (?:about )?#",
    re.I,
)
# Beside its number, a statement holds only words and ordinary punctuation: no operator, and no second sentence.
_ADDED_TO_AN_UNKNOWN = re.compile(r"(?<!\S)[b-z] ?[-+] ?\d")  # whose operator would pass for a sign
_PROSE = re.compile(
    r"(?:[A-Za-zÀ-ÖØ-öø-ÿ#,:;'\"&()\[\]~≈= ]|(?<=[A-Za-z#])-(?=[A-Za-z])|/(?=[a-z]{2})|\.(?! [A-Z#]))*+"
)
# A small count is asserted only by such words. "Work one step per line" asserts nothing.
_ASSERTED = re.compile(
    r"(?:\b(?:is|are|was|were|be|equals?|ha[sd]|have|needs?|gets?|takes?|by|to|of|at)|[=≈]|^\W*)"
    r" ?(?:about |approximately |roughly |exactly |only )?#(?! of\b)|^(?:therefore|thus|hence|so,)",
    re.I,
)
_SEVERAL_EQUATIONS = re.compile(r"^[^=\n]*=(?>.*?(?:[,;.] | and )).*=", re.MULTILINE)

_YEARS_AND_COUNTS_END = 10_000
_SMALL_PERCENTAGE = Fraction(5, 100)
_TWO_DECIMALS = Fraction(1, 100)


class CheckerSettings(Settings):
    relative_tolerance: float = Field(default=0.01, ge=0, lt=1)
    """The most that correct rounding may move a number, as a share of the gold. 0 demands the exact value."""
    optional_scale: bool = False
    """Ignore a scale word that only one side has, for golds like FinQA's, where 94 can mean $94 million."""
    deadline_seconds: float = Field(default=5.0, gt=0, le=3600)
    """How long one symbolic comparison may take before it counts as wrong and timed out."""


def result_of(statement: str) -> str:
    """Cuts the working from an explicit answer: "9 - 4 = 5, because ..." gives "5"."""
    statement = without_explanation(statement)
    if is_hedged(statement) or _SEVERAL_EQUATIONS.search(statement):
        return statement
    *working, result = re.split("(?<![<>!])[=≈]", statement)
    label = working[0] if working and has_direction(working[0]) and not re.search(r"\d", working[0]) else ""
    return (label + result).strip()


def states_number(answer: str, gold: Quantity, asked: Asked, settings: CheckerSettings, *, marked: bool) -> bool:
    """Whether the answer offers a number, and every number that it offers is the gold."""
    candidates = [in_units_of(gold, candidate) for candidate in _candidates(answer, asked, marked)]
    return bool(candidates) and all(each and _same_number(each, gold, asked, settings) for each in candidates)


def _candidates(answer: str, asked: Asked, marked: bool) -> list[Quantity]:
    if not marked and _ABOUT_THE_WORK.search(answer):
        return []
    if _INSTRUCTION.search(answer) and not find_quantities(_INSTRUCTION.sub("", answer)):
        return []  # An echo, even after "Answer:".
    if quantity := parse_quantity(answer):
        return [quantity]
    # "25% (0.25)" and "0.25 or 25%" say one thing twice, and "5 or 6" fails for one of its numbers.
    if restated := _RESTATED.fullmatch(answer):
        first, second = parse_quantity(restated[1]), parse_quantity(restated[2] or restated[3])
        if first and second and not re.fullmatch(_YEAR, restated[3] or ""):
            return [first, second]
    if is_hedged(answer) or _ADDED_TO_AN_UNKNOWN.search(answer):
        return []
    # A year that dates the statement is no candidate, nor are the ends of a change, unless there is no other.
    text = _PRECISION.sub("", answer)
    undated = " ".join(_PERIOD.sub("", text).split())
    if " by " in text or has_direction(text):
        undated = " ".join(_ENDS_OF_A_CHANGE.sub("", undated).split())
    text = undated if find_quantities(undated) else text
    found = find_quantities(text)
    in_digits = [(quantity, start, end) for quantity, start, end in found if re.search(r"\d", text[start:end])]
    prose = text
    for _, start, end in reversed(found):
        prose = f"{prose[:start]}#{prose[end:]}"
    if _QUALIFIER.search(prose) or not _PROSE.fullmatch(prose):
        return []

    candidates = [quantity for quantity, _, _ in found]
    if all(map(_is_small_count, candidates)) and not ((marked and in_digits) or _ASSERTED.search(prose)):
        return []
    sign = sign_in(prose, of_fall=asked.fall, of_loss=asked.loss)
    return [replace(each, number=sign * each.number) if each.number > 0 else each for each in candidates]


def _is_small_count(quantity: Quantity) -> bool:
    return quantity.last_place == quantity.scale == 1 and not quantity.currency and 0 <= quantity.number <= 20


def _same_number(answer: Quantity, gold: Quantity, asked: Asked, settings: CheckerSettings) -> bool:
    """At face value, or in the gold's scale where one side may leave its scale unsaid."""
    agrees_unscaled = _agree_after_rounding(replace(answer, scale=gold.scale), gold, settings.relative_tolerance)
    if answer.is_percentage and _omits_percent_sign(gold, asked):
        return agrees_unscaled
    # Up to 1, a bare number reads as a fraction, and ignoring the sign would pass a 100-fold error.
    omits_percent = gold.is_percentage and answer.scale == 1 and abs(gold.number) > 1
    omits_scale = omits_percent or (settings.optional_scale and min(answer.scale, gold.scale) == 1)
    return (omits_scale and agrees_unscaled) or _agree_after_rounding(answer, gold, settings.relative_tolerance)


def _omits_percent_sign(gold: Quantity, asked: Asked) -> bool:
    """Whether a bare 50 means 50%, and so not 5000%. Without a question, only the likes of 2.04 are ratios."""
    is_percentage = gold.last_place == 1 or abs(gold.number) >= 10 if asked.percentage is None else asked.percentage
    return is_percentage and gold.scale == 1 and abs(gold.number) >= 1


def _agree_after_rounding(answer: Quantity, gold: Quantity, tolerance: float) -> bool:
    """Whether the less precise number is a correct rounding of the other, and keeps enough of it."""
    error = abs(answer.value - gold.value)
    if error == 0:
        return True
    rounded = max(gold, answer, key=lambda quantity: quantity.last_place * quantity.scale)
    if rounded is gold and gold.last_place == 1:
        return False  # A whole number is exact.
    if gold.scale == 1 and abs(gold.value) < _YEARS_AND_COUNTS_END and answer.last_place * answer.scale > 1:
        return False  # Otherwise "2.02 thousand" would match every recent year.

    has_two_digits = abs(rounded.number) >= 10 * rounded.last_place
    is_correct_rounding = 2 * error <= rounded.last_place * rounded.scale
    # The floor lets 1.3% stand for 1.266%, as it does in any report.
    size = max(abs(gold.value), _SMALL_PERCENTAGE if rounded is answer and answer.is_percentage else 0)
    # Ratios are often given to two decimals, however small they are: 0.14 stands for 0.1446.
    is_close = error <= tolerance * size or (tolerance > 0 and rounded is gold and gold.last_place <= _TWO_DECIMALS)
    return has_two_digits and is_correct_rounding and is_close

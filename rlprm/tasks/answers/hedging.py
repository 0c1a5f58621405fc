"""Tells an answer from its explanation, and from words that stop it from being a commitment."""

import re

from rlprm.tasks.answers.directions import has_direction
from rlprm.tasks.answers.quantities import SCALE_WORDS, parse_quantity

_DOUBT = r"or|either|maybe|perhaps|possibly|alternatively|unless"
_DENIAL = r"not|never|neither|nor|cannot|except|wrong|incorrect"
_HEDGE = re.compile(rf"\b(?:{_DOUBT}|{_DENIAL})\b|n't\b|\?", re.I)
_OPENING = r"(?:^|[.,;!] |\()[*_ ]*"
ALTERNATIVE = re.compile(
    rf"(?i:{_OPENING}(?:or|maybe|perhaps|possibly|alternatively|otherwise|another (?:possib\w+|answer))\b)"
    r"|\b(?:could|might|may) (?:also be\b|be(?! [a-z])\b|be (?:option|wrong)\b)",
    re.M,
)
"""Offers another answer beside the one before."""
CORRECTION = re.compile(
    rf"{_OPENING}(?:but |oh,? )?(?:wait|actually|correction|sorry|oops|no,|hmm+|on second thoughts?|I mean"
    r"|(?<!but )that(?:'s| is| was) (?:wrong|incorrect|a mistake))(?!\w)",
    re.I | re.M,
)
"""Takes back the answer before."""
_EXPLANATION = re.compile(
    r"[.!] (?=[A-Z].*[a-z])|,? (?:because|since)\b|, (?:as|which)\b|; (?:this|that|it|option)\b|, not (?=[A-Z\d])"
)
# Brackets that hold prose or a sum. "(6)" and "(B)" are rival answers instead.
_REMARK = re.compile(r" \((?=[^()]*[a-z][a-z.]|[^()]*[\d)] ?[-+*/x] ?[\d($])((?:[^()]|\([^()]*\))*)\)")
_CHANGES_MEANING = re.compile(rf"\b(?:if|also|negative)\b|^(?:in )?(?:{'|'.join(SCALE_WORDS)})", re.I)


def is_hedged(text: str) -> bool:
    return _HEDGE.search(text) is not None


def has_second_thought(text: str) -> bool:
    return bool(ALTERNATIVE.search(text) or CORRECTION.search(text))


def without_explanation(answer: str) -> str:
    """Turns "5, because ..." and "5 (see row 2)" into "5". What qualifies the answer or reopens it is kept."""
    answer = _REMARK.sub(lambda remark: remark[0] if _qualifies(remark[1]) else "", answer)
    start = _EXPLANATION.search(answer)
    if start is None or has_second_thought(rest := answer[start.start() :]) or _only_gives_direction(rest):
        return answer
    return answer[: start.start()]


def _qualifies(remark: str) -> bool:
    remark = re.sub(r"^not (?!sure|certain|really)(?=[a-z]{3})", "", remark)  # "(not annualised)" is no doubt
    if is_hedged(remark) or has_second_thought(remark) or parse_quantity(remark):
        return True
    return bool(_CHANGES_MEANING.search(remark)) or _only_gives_direction(remark)


def _only_gives_direction(remark: str) -> bool:
    """As in "which is a net loss"."""
    return re.fullmatch(r"(?:\W*\w+ (?:is|was|represents) )?(?:an? )?(?:net )?\w+", remark) is not None and (
        has_direction(remark)
    )
